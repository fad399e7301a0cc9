"""API routes for what-if scenarios and node losses."""

from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Query, Router

from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity.forecast.csv_export import csv_cells
from gpulse.capacity.what_if.planner import WhatIfPlanner
from gpulse.capacity.what_if.schemas import EndpointImpact, NodeLosses, WhatIf, WhatIfScenario
from gpulse.core.api.csv_response import csv_response
from gpulse.core.api.pagination import Pagination

router = Router(tags=["what if"])
_COLUMNS = [*EndpointImpact.model_fields]


def _planner() -> WhatIfPlanner:
    return WhatIfPlanner(load_snapshot(timezone.now()))


@router.get("/what-if", response=WhatIf)
def what_if(request: HttpRequest, window: Query[Pagination], scenario: Query[WhatIfScenario]) -> WhatIf:
    return _planner().what_if(scenario, slice(window.offset, window.offset + window.limit))


@router.get("/what-if.csv", url_name="what-if-csv")
def what_if_csv(request: HttpRequest, scenario: Query[WhatIfScenario]) -> HttpResponse:
    result, parameters = _planner().what_if(scenario), [*WhatIfScenario.model_fields]
    rows = (
        [
            *csv_cells(scenario, parameters),
            *csv_cells(impact, _COLUMNS),
            " | ".join(result.assumptions),
            result.history_until,
        ]
        for impact in result.items
    )
    return csv_response("what-if", [*parameters, *_COLUMNS, "assumptions", "history_until"], rows)


@router.get("/node-losses", response=NodeLosses)
def node_losses(request: HttpRequest, window: Query[Pagination], scenario: Query[WhatIfScenario]) -> NodeLosses:
    return _planner().node_losses(scenario, slice(window.offset, window.offset + window.limit))


@router.get("/node-losses.csv", url_name="node-losses-csv")
def node_losses_csv(request: HttpRequest, scenario: Query[WhatIfScenario]) -> HttpResponse:
    """Download one row for each endpoint on each node."""
    parameters = csv_cells(scenario, ["growth", "headroom_percent"])
    losses = _planner().node_losses(scenario)
    rows = (
        [loss.node, *parameters, *csv_cells(impact, _COLUMNS), losses.history_until]
        for loss in losses.items
        for impact in loss.endpoints
    )
    return csv_response("node-losses", [*WhatIfScenario.model_fields, *_COLUMNS, "history_until"], rows)
