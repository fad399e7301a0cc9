"""The API routes that find where a launch, or one more replica of an endpoint, would fit."""

from typing import Annotated, Any

from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Query, Router
from pydantic import BaseModel, ConfigDict, Field

from endpoints.api.memory import FIT_ERRORS, shape_of
from endpoints.snapshot import FleetSnapshot, load_snapshot
from endpoints.spec import BuildSpec
from gpulse.capacity.allocation.api import IdleAfter
from gpulse.capacity.allocation.classify import IDLE_AFTER
from gpulse.capacity.placement.request import PlacementRequest
from gpulse.capacity.placement.request_builders import request_for_launch
from gpulse.capacity.placement.schemas import Placement
from gpulse.capacity.placement.search import PlacementSearch
from gpulse.common.errors import InputError
from gpulse.common.names import TextLine
from gpulse.core.api.csv_response import Cell, csv_response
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


def find_placement(question: PlacementIn, picture: FleetSnapshot) -> Placement:
    if question.endpoint is None:
        try:
            wish = _request_for(question)
            return PlacementSearch(picture, question.idle_after).place(wish)
        except FIT_ERRORS as error:
            raise InputError(str(error)) from None
    if question.model or question.launch.strip() or question.engine_version:
        raise InputError("give either an endpoint, or a model and its settings")
    if (view := next((view for view in picture.endpoints if view.row.name == question.endpoint), None)) is None:
        raise InputError(f"there is no endpoint called {question.endpoint[:60]}")
    return PlacementSearch(picture, question.idle_after).more_replicas(view)


def _request_for(question: PlacementIn) -> PlacementRequest:
    written = read_settings(question.launch) if question.launch.strip() else ParsedLaunch(Launch())
    version = checked_version(question.engine_version or question.build.vllm) or written.version
    shape = shape_of(question.model, question.weight_bytes, written.launch)
    wish = request_for_launch(shape, written.launch, version, question.build.build(), written.notes)
    if isinstance(question.model, str) and "{" not in question.model:
        wish.subject = question.model.strip()
    return wish


def placement_csv(placement: Placement) -> HttpResponse:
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
    return placement_csv(place_launch(request, question))


@router.get("/placement.csv")
def place_replica_csv(request: HttpRequest, like: Query[ReplicaPlacementQuery]) -> HttpResponse:
    return placement_csv(place_replica(request, like))
