"""The page and the API routes that ask where a launch, or one more replica, fits."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.views.decorators.cache import never_cache

from endpoints.snapshot import load_snapshot
from gpulse.capacity.placement.api import (
    find_placement,
    placement_csv,
)
from gpulse.capacity.placement.schemas import NodePlacement, Placement
from gpulse.capacity.placement.search import PlacementSearch
from gpulse.common.errors import InputError
from gpulse.dashboard.forms.capacity import PlacementForm
from gpulse.dashboard.views.capacity.bars import BarSegment, stacked


def _bar(room: NodePlacement | Placement, whole: int) -> list[BarSegment]:
    parts = (
        ("free", "Starts", room.starts or 0),
        ("unknown", "Uncertain", room.uncertain or 0),
        ("idle", "If idle holders let go", room.if_released or 0),
    )
    return stacked(parts, whole)


def _with_bars(
    rooms: list[NodePlacement] | list[Placement],
) -> list[tuple[NodePlacement | Placement, list[BarSegment]]]:
    whole = max(((one.starts or 0) + (one.uncertain or 0) + (one.if_released or 0) for one in rooms), default=0)
    return [(one, _bar(one, whole)) for one in rooms]


@never_cache
def page(request: HttpRequest) -> HttpResponse:
    picture = load_snapshot(timezone.now())
    like = {"endpoint": request.GET["endpoint"]} if request.GET.get("endpoint") else None
    form = PlacementForm(request.POST if request.method == "POST" else like, label_suffix="")
    context: dict[str, Any] = {"title": "Placement", "form": form, "has_nodes": bool(picture.nodes)}
    if form.is_valid() and (question := form.question()):
        try:
            found = find_placement(question, picture)
        except InputError as error:
            context["error"] = error
        else:
            if "csv" in request.POST:
                return placement_csv(found)
            context |= {"answer": found, "nodes": _with_bars(found.nodes), "endpoint": question.endpoint}
    if not form.is_bound:
        room = PlacementSearch(picture)
        context["endpoints"] = _with_bars([room.more_replicas(view) for view in picture.endpoints])
    status = 400 if form.is_bound and "answer" not in context else 200
    return render(request, "supply/placement.html", context, status=status)
