"""The page and the API routes that ask where a launch, or one more replica, fits."""

from typing import Annotated, Any

from django import forms
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.views.decorators.cache import never_cache
from ninja import Query, Router
from pydantic import BaseModel, ConfigDict, Field

from endpoints.snapshot import FleetSnapshot, load_snapshot
from endpoints.spec import BuildSpec
from gpulse.capacity.allocation.api import IdleAfter
from gpulse.capacity.allocation.classify import IDLE_AFTER
from gpulse.capacity.placement.request import PlacementRequest
from gpulse.capacity.placement.request_builders import request_for_launch
from gpulse.capacity.placement.schemas import NodePlacement, Placement
from gpulse.capacity.placement.search import PlacementSearch
from gpulse.common.errors import InputError
from gpulse.common.names import TextLine
from gpulse.core.api.csv_response import Cell, csv_response
from gpulse.dashboard.forms.base import SpecForm, text_field
from gpulse.dashboard.views.fit import FIT_ERRORS, FitForm, shape_of
from gpulse.dashboard.views.supply.bars import BarSegment, stacked
from gpulse.diagnosis.launch import Launch
from gpulse.diagnosis.launch_files import ParsedLaunch, read_settings
from gpulse.diagnosis.memory.fit_request import checked_version

router = Router(tags=["capacity"])


class ReplicaPlacementQuery(BaseModel):
    endpoint: TextLine
    idle_after: IdleAfter = IDLE_AFTER


class PlacementIn(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    endpoint: TextLine | None = Field(None, description="More replicas like this endpoint's, in place of a model.")
    model: str | dict[str, Any] | None = Field(None, description="A Hugging Face id, or the config.json itself.")
    weight_bytes: Annotated[int, Field(gt=0, lt=2**50)] | None = None
    engine_version: str | None = None
    launch: str = Field("", description="As for /fit.")
    build: BuildSpec = BuildSpec()
    idle_after: IdleAfter = IDLE_AFTER


class PlacementForm(SpecForm):
    model = FitForm.base_fields["model"]
    launch = FitForm.base_fields["launch"]
    engine_version = FitForm.base_fields["engine_version"]
    build__cuda = text_field("CUDA of the build", "To rule out old drivers.", "12.8")
    endpoint = forms.CharField(label="The endpoint", required=False)

    def question(self) -> PlacementIn | None:
        given = {name: value for name, value in self.cleaned_data.items() if value}
        return self.validated(PlacementIn, {"build": {"cuda": given.pop("build__cuda", None)}, **given})


def find_placement(question: PlacementIn, picture: FleetSnapshot) -> Placement:
    if question.endpoint is None:
        try:
            wish = _wish(question)
            return PlacementSearch(picture, question.idle_after).place(wish)
        except FIT_ERRORS as error:
            raise InputError(str(error)) from None
    if question.model or question.launch.strip() or question.engine_version:
        raise InputError("give either an endpoint, or a model and its settings")
    if (view := next((view for view in picture.endpoints if view.row.name == question.endpoint), None)) is None:
        raise InputError(f"there is no endpoint called {question.endpoint[:60]}")
    return PlacementSearch(picture, question.idle_after).more_replicas(view)


def _wish(question: PlacementIn) -> PlacementRequest:
    written = read_settings(question.launch) if question.launch.strip() else ParsedLaunch(Launch())
    version = checked_version(question.engine_version or question.build.vllm) or written.version
    shape = shape_of(question.model, question.weight_bytes, written.launch)
    wish = request_for_launch(shape, written.launch, version, question.build.build(), written.notes)
    if isinstance(question.model, str) and "{" not in question.model:
        wish.subject = question.model.strip()
    return wish


def _as_csv(placement: Placement) -> HttpResponse:
    """A row for each place, and one for each reason why other cards are none."""
    rows: list[list[Cell]] = [
        [one.node, one.verdict, one.gpu_type, " ".join(one.gpus), one.kv_tokens, "; ".join(one.shares_with), one.reason]
        for one in placement.places
    ]
    rows += [[one.node, "no-place", None, None, None, None, why] for one in placement.nodes for why in one.why_not]
    return csv_response(
        "placement", ("node", "verdict", "gpu_type", "gpus", "kv_tokens", "shares_with", "reason"), rows
    )


@router.post("/placement", response=Placement)
def place_launch(request: HttpRequest, question: PlacementIn) -> Placement:
    return find_placement(question, load_snapshot(timezone.now()))


@router.get("/placement", response=Placement)
def place_replica(request: HttpRequest, like: Query[ReplicaPlacementQuery]) -> Placement:
    return place_launch(request, PlacementIn(**dict(like)))


@router.post("/placement.csv")
def place_launch_csv(request: HttpRequest, question: PlacementIn) -> HttpResponse:
    return _as_csv(place_launch(request, question))


@router.get("/placement.csv")
def place_replica_csv(request: HttpRequest, like: Query[ReplicaPlacementQuery]) -> HttpResponse:
    return _as_csv(place_replica(request, like))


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
                return _as_csv(found)
            context |= {"answer": found, "nodes": _with_bars(found.nodes), "endpoint": question.endpoint}
    if not form.is_bound:
        room = PlacementSearch(picture)
        context["endpoints"] = _with_bars([room.more_replicas(view) for view in picture.endpoints])
    status = 400 if form.is_bound and "answer" not in context else 200
    return render(request, "supply/placement.html", context, status=status)
