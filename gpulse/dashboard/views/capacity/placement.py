"""The Placement page, which shows where a launch, or one more replica, would fit."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.views.decorators.cache import never_cache

from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity.placement.api import (
    find_placement,
    placement_csv,
)
from gpulse.capacity.placement.schemas import NodePlacement, Placement
from gpulse.capacity.placement.search import PlacementSearch
from gpulse.common.errors import InputError
from gpulse.dashboard.forms.capacity import PlacementForm
from gpulse.dashboard.views.capacity.bars import BarSegment, stacked
from gpulse.dashboard.views.capacity.pages import SHORT_PAGE_SIZE, table_page

_ENDPOINTS_PER_PAGE = 20  # each takes a search of the whole fleet


def _bar(placement: NodePlacement | Placement, whole: int) -> list[BarSegment]:
    parts = (
        ("free", "Starts", placement.starts or 0),
        ("unknown", "Uncertain", placement.uncertain or 0),
        ("idle", "If idle GPUs are released", placement.if_released or 0),
    )
    return stacked(parts, whole)


def _with_bars(
    placements: list[NodePlacement] | list[Placement],
) -> list[tuple[NodePlacement | Placement, list[BarSegment]]]:
    whole = max(
        (
            (placement.starts or 0) + (placement.uncertain or 0) + (placement.if_released or 0)
            for placement in placements
        ),
        default=0,
    )
    return [(placement, _bar(placement, whole)) for placement in placements]


@never_cache
def page(request: HttpRequest) -> HttpResponse:
    snapshot = load_snapshot(timezone.now())
    query = {name: request.GET.get(name) for name in ("endpoint", "max_model_len")}
    form = PlacementForm(
        request.POST if request.method == "POST" else query if query["endpoint"] else None, label_suffix=""
    )
    context: dict[str, Any] = {"title": "Placement", "form": form, "has_nodes": bool(snapshot.nodes)}
    if form.is_valid() and (placement_in := form.spec()):
        try:
            result = find_placement(placement_in, snapshot)
        except InputError as error:
            context["error"] = error
        else:
            if "csv" in request.POST:
                return placement_csv(result)
            place_page, node_page = (
                table_page(request, len(result.places), size=SHORT_PAGE_SIZE),
                table_page(request, len(result.nodes), "nodes", SHORT_PAGE_SIZE),
            )
            context |= {
                "result": result,
                "endpoint": placement_in.endpoint,
                "context_length": placement_in.max_model_len,
                "places": result.places[place_page.rows],
                "place_page": place_page,
                "nodes": _with_bars(result.nodes[node_page.rows]),
                "node_page": node_page,
            }
    if not form.is_bound:
        search, table = (
            PlacementSearch(snapshot),
            table_page(request, len(snapshot.endpoints), size=_ENDPOINTS_PER_PAGE),
        )
        counts = [search.count_more_replicas(view) for view in snapshot.endpoints[table.rows]]
        context |= {"endpoints": _with_bars(counts), "endpoint_page": table}
    status = 400 if form.is_bound and "result" not in context else 200
    return render(request, "capacity/placement.html", context, status=status)
