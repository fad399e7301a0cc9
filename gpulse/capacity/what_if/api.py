from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Query, Router

from endpoints.snapshot import load_picture
from gpulse.capacity.demand.sheets import cells
from gpulse.capacity.what_if.answer import NodeLoss, Outcome, Scenario, WhatIf
from gpulse.capacity.what_if.fleet import Fleet
from gpulse.core.api.csv_response import csv_response
from gpulse.core.api.pagination import Page, Window

router = Router(tags=["what if"])
_COLUMNS = [*Outcome.model_fields]


def _fleet() -> Fleet:
    return Fleet(load_picture(timezone.now()))


@router.get("/what-if", response=WhatIf)
def what_if(request: HttpRequest, window: Query[Window], scenario: Query[Scenario]) -> WhatIf:
    answer = _fleet().what_if(scenario)
    return answer.model_copy(update={"items": window.of(answer.items, lambda one: one).items})


@router.get("/what-if.csv", url_name="what-if-csv")
def what_if_csv(request: HttpRequest, scenario: Query[Scenario]) -> HttpResponse:
    answer, asked = _fleet().what_if(scenario), [*Scenario.model_fields]
    rows = ([*cells(scenario, asked), *cells(one, _COLUMNS), " | ".join(answer.assumptions)] for one in answer.items)
    return csv_response("what-if", [*asked, *_COLUMNS, "assumptions"], rows)


@router.get("/node-losses", response=Page[NodeLoss])
def node_losses(request: HttpRequest, window: Query[Window], scenario: Query[Scenario]) -> Page[NodeLoss]:
    return window.of(_fleet().node_losses(scenario), lambda one: one)


@router.get("/node-losses.csv", url_name="node-losses-csv")
def node_losses_csv(request: HttpRequest, scenario: Query[Scenario]) -> HttpResponse:
    """A row for each endpoint on each node."""
    asked = cells(scenario, ["growth", "headroom_percent"])
    losses = _fleet().node_losses(scenario)
    rows = ([loss.node, *asked, *cells(one, _COLUMNS)] for loss in losses for one in loss.endpoints)
    return csv_response("node-losses", [*Scenario.model_fields, *_COLUMNS], rows)
