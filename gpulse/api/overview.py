from datetime import timedelta
from typing import Literal

from django.http import HttpRequest
from django.shortcuts import get_object_or_404
from django.utils import timezone
from ninja import Query, Router
from pydantic import BaseModel, Field

from endpoints.models import Endpoint
from endpoints.state.uptime import Uptime, uptimes
from gpulse.common.durations import Duration
from gpulse.common.names import TextLine
from gpulse.core.api.pagination import Page, Pagination
from gpulse.core.timeseries.query import TimeRange
from gpulse.dashboard.health import EndpointHealth, HealthLevel, NodeHealth
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.query_params import FleetParams
from gpulse.dashboard.search import Searchable, SearchHit
from gpulse.dashboard.views.search import SearchQuery

router = Router(tags=["overview"])


class UptimeQuery(TimeRange):
    range: Duration = Field(timedelta(days=1), ge=timedelta(minutes=1))
    endpoint: TextLine | None = None


class UptimeOut(BaseModel):
    endpoint: str
    uptime_percent: float | None  # of the time that it was up or down
    up_seconds: float
    down_seconds: float
    starting_seconds: float
    unknown_seconds: float


class HealthOut(BaseModel):
    kind: Literal["endpoint", "node"]
    name: str
    health: HealthLevel
    reason: str | None
    gpus: dict[str, HealthLevel] | None  # of a node, by UUID


def _describe_uptime(name: str, uptime: Uptime) -> UptimeOut:
    seconds = {
        f"{kind}_seconds": getattr(uptime, kind).total_seconds() for kind in ("up", "down", "starting", "unknown")
    }
    return UptimeOut(endpoint=name, uptime_percent=uptime.percent, **seconds)


def _describe_health(one: EndpointHealth | NodeHealth) -> HealthOut:
    if isinstance(one, EndpointHealth):
        row = one.view.row
        return HealthOut(kind="endpoint", name=row.name, health=one.health, reason=row.state_reason or None, gpus=None)
    gpus = {card.uuid: card.health for card in one.gpus}
    return HealthOut(kind="node", name=one.name, health=one.health, reason=one.reason or None, gpus=gpus)


@router.get("/search", response=Page[SearchHit])
def search(request: HttpRequest, window: Query[Pagination], wanted: Query[SearchQuery]) -> Page[SearchHit]:
    """Nodes, endpoints, models, GPUs, users, pods, containers, Slurm jobs and processes, the closest first."""
    return window.of(wanted.narrowed(wanted.of_any_kind()), Searchable.as_hit)


@router.get("/uptime", response=Page[UptimeOut])
def list_uptimes(request: HttpRequest, window: Query[Pagination], wanted: Query[UptimeQuery]) -> Page[UptimeOut]:
    """Time in which gpulse did not know an endpoint's state counts neither as up nor as down."""
    only = get_object_or_404(Endpoint, name=wanted.endpoint) if wanted.endpoint else None
    start, end = wanted.past_span(timezone.now())
    found = uptimes(end, end - start, only)
    rows = [only] if only else list(Endpoint.objects.only("name"))
    return window.of(rows, lambda row: _describe_uptime(row.name, found[row.pk]))


@router.get("/overview", response=Page[HealthOut])
def list_health(request: HttpRequest, window: Query[Pagination], wanted: Query[FleetParams]) -> Page[HealthOut]:
    """The health of each endpoint, node and GPU as the overview shows it, the worst first."""
    standings = Presenter(timezone.now()).standings
    everything: list[EndpointHealth | NodeHealth] = [*standings.endpoints(wanted.labels)]
    everything += standings.nodes(wanted.labels)
    matching = [one for one in everything if one.health.fits(wanted.state)]
    return window.of(sorted(matching, key=lambda one: one.health.rank), _describe_health)
