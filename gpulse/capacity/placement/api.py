"""The API routes that find where a launch, or one more replica of an endpoint, would fit."""

from typing import Annotated, Any

from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Query, Router
from pydantic import BaseModel, ConfigDict, Field

from endpoints.api.memory import FIT_ERRORS, shape_of
from endpoints.snapshot import FleetSnapshot
from endpoints.snapshot_loader import load_snapshot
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
ContextLength = Annotated[int | None, Field(ge=1, le=2**30, description="Replaces the launch's context length.")]


class ReplicaPlacementQuery(BaseModel):
    endpoint: TextLine
    max_model_len: ContextLength = None
    idle_after: IdleAfter = IDLE_AFTER


class PlacementIn(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    endpoint: TextLine | None = Field(None, description="More replicas like this endpoint's, in place of a model.")
    model: str | dict[str, Any] | None = Field(None, description="A Hugging Face id, or the config.json itself.")
    weight_bytes: Annotated[int, Field(gt=0, lt=2**50)] | None = None
    engine_version: str | None = None
    launch: str = Field("", description="As for /fit.")
    max_model_len: ContextLength = None
    build: BuildSpec = BuildSpec()
    idle_after: IdleAfter = IDLE_AFTER


def find_placement(placement_in: PlacementIn, snapshot: FleetSnapshot) -> Placement:
    if placement_in.endpoint is None:
        try:
            request = _request_for(placement_in)
            return PlacementSearch(snapshot, placement_in.idle_after).place(request)
        except FIT_ERRORS as error:
            raise InputError(str(error)) from None
    if placement_in.model or placement_in.launch.strip() or placement_in.engine_version:
        raise InputError("give either an endpoint, or a model and its settings")
    if (view := next((view for view in snapshot.endpoints if view.row.name == placement_in.endpoint), None)) is None:
        raise InputError(f"there is no endpoint called {placement_in.endpoint[:60]}")
    return PlacementSearch(snapshot, placement_in.idle_after).more_replicas(view, placement_in.max_model_len)


def _request_for(placement_in: PlacementIn) -> PlacementRequest:
    parsed = read_settings(placement_in.launch) if placement_in.launch.strip() else ParsedLaunch(Launch())
    version = checked_version(placement_in.engine_version or placement_in.build.vllm) or parsed.version
    shape = shape_of(placement_in.model, placement_in.weight_bytes, parsed.launch)
    request = request_for_launch(shape, parsed.launch, version, placement_in.build.build(), parsed.notes)
    if isinstance(placement_in.model, str) and "{" not in placement_in.model:
        request.subject = placement_in.model.strip()
    return request.with_context(placement_in.max_model_len) if placement_in.max_model_len else request


def placement_csv(placement: Placement) -> HttpResponse:
    """Return a CSV with a row for each place, each reason why a node's other GPUs do not qualify, and each offer."""
    rows: list[list[Cell]] = [
        [
            place.node,
            place.verdict,
            place.gpu_type,
            " ".join(place.gpus),
            place.kv_tokens,
            "; ".join(place.shares_with),
            place.reason,
        ]
        for place in placement.places
    ]
    rows += [
        [node.node, "no-place", None, None, None, None, reason] for node in placement.nodes for reason in node.why_not
    ]
    rows += [
        [None, "offer", None, None, None, None, f"With {offer.change}, {offer.starts} would start."]
        for offer in placement.offers
    ]
    return csv_response(
        "placement", ("node", "verdict", "gpu_type", "gpus", "kv_tokens", "shares_with", "reason"), rows
    )


@router.post("/placement", response=Placement)
def place_launch(request: HttpRequest, placement_in: PlacementIn) -> Placement:
    """Find where a model with the given launch settings, or one more replica of an endpoint, would fit."""
    return find_placement(placement_in, load_snapshot(timezone.now()))


@router.get("/placement", response=Placement)
def place_replica(request: HttpRequest, query: Query[ReplicaPlacementQuery]) -> Placement:
    """Find where more replicas of an endpoint would fit."""
    return place_launch(request, PlacementIn(**dict(query)))


@router.post("/placement.csv")
def place_launch_csv(request: HttpRequest, placement_in: PlacementIn) -> HttpResponse:
    return placement_csv(place_launch(request, placement_in))


@router.get("/placement.csv")
def place_replica_csv(request: HttpRequest, query: Query[ReplicaPlacementQuery]) -> HttpResponse:
    return placement_csv(place_replica(request, query))
