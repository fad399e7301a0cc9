"""API routes for endpoints, their generation probes, and the engines that agents have discovered."""

from datetime import datetime
from types import SimpleNamespace
from typing import Any

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.utils import timezone
from ninja import Query, Router, Status
from pydantic import BaseModel, Field

from endpoints.discovery import retirement
from endpoints.discovery.unwatched import Discovery, discoveries
from endpoints.latency.summary import endpoint_latency, replica_latency
from endpoints.losses import accept_loss
from endpoints.models import Endpoint, State
from endpoints.observations.observation import ProbeResult
from endpoints.serverless.view import ServerlessView
from endpoints.service import create_endpoint, update_endpoint, watch_discovery
from endpoints.snapshot import EndpointView, ReplicaView
from endpoints.snapshot_loader import load_snapshot, retired_view
from endpoints.spec import EndpointSpec
from gpulse.clients.generation_probe import Generation
from gpulse.clients.metrics import HistogramName
from gpulse.clients.platforms.base import QueueCounts
from gpulse.clients.platforms.runpod.details import RunPodWorker, WorkerLog
from gpulse.clients.serving_roles import ServingRole
from gpulse.common.names import TextLine
from gpulse.core.api.label_filter import LabelQuery
from gpulse.core.api.pagination import Page, Pagination
from gpulse.core.api.record_csv import fields_of, records_csv
from gpulse.core.middleware.auth_middleware import require
from gpulse.core.models import Role
from gpulse.protocol.latency import LATENCY_TITLES, PERCENTS, Latency

router = Router(tags=["endpoints"])


class ReplicaOut(BaseModel):
    name: str  # its URL, or its name on its platform
    url: str | None
    role: ServingRole | None = Field(description="Set if prefill and decode run apart")
    state: State
    reason: str | None
    version: str | None
    node: str | None
    gpus: list[str]
    checked_at: datetime | None
    restarts: int | None
    image: str | None
    launch: str | None
    ranks: list[str]
    running: float | None
    waiting: float | None
    kv_usage_percent: float | None
    tokens_per_second: float | None
    latency: Latency = Field(description="Of the last five minutes")
    dropped_histograms: dict[HistogramName, str] = Field(description="Why each was left out of the last reading")


class ServerlessOut(BaseModel):
    queue: QueueCounts  # the platform's own counts
    spent_today_usd: float | None  # this and the next field are estimated from `price_per_hour`
    spent_waiting_usd: float | None
    probe_charges_today_usd: float
    workers: list[RunPodWorker]
    logs: list[WorkerLog]


class EndpointOut(BaseModel):
    name: str
    url: str | None
    engine: str | None
    state: State
    reason: str | None
    state_since: datetime
    models: list[str]
    gpus: list[str]
    latency: Latency = Field(description="Of the last five minutes, over all replicas")
    ttft_ms: float | None = Field(description="Of the last generation probe")
    itl_ms: float | None = Field(description="Of the last generation probe")
    total_ms: float | None = Field(description="Of the last generation probe")
    waiting: float | None
    running: float | None
    labels: dict[str, str]
    platform: str | None
    notes: list[str]
    platform_read_at: datetime | None
    serverless: ServerlessOut | None
    gateway: ReplicaOut | None
    replicas: list[ReplicaOut]
    has_api_key: bool
    has_platform_key: bool
    header_names: list[str]
    is_discovered: bool
    retired_at: datetime | None
    settings: dict[str, Any]


class ProbeOut(Generation):
    at: datetime
    endpoint: str
    replica: str


class EndpointFilter(LabelQuery):
    state: State | None = None
    node: TextLine | None = None

    def endpoints(self) -> list[EndpointView]:
        return [
            view
            for view in load_snapshot(timezone.now()).endpoints
            if self.fits(view.row.spec.labels)
            and self.state in (None, view.row.state)
            and (self.node is None or self.node in _node_names(view))
        ]


def _node_names(view: EndpointView) -> list[str]:
    nodes = [*(replica.node for replica in view.replicas), *(gpu.node for gpu in view.gpus)]
    return [node.name for node in nodes if node]


class DiscoveryOut(BaseModel):
    id: int
    name: str
    url: str | None
    node: str
    engine: str
    version: str | None
    model: str | None
    gpus: list[str]


def _describe_replica(replica: ReplicaView, now: datetime) -> ReplicaOut:
    observation, instance = replica.observation, replica.instance
    metrics = observation.current_metrics
    return ReplicaOut(
        name=instance.key if instance else replica.row.url,
        url=replica.row.url or None,
        role=replica.role,
        state=State(replica.row.state),
        reason=replica.row.state_reason or None,
        version=observation.identity.version if observation.identity else instance.version if instance else None,
        node=replica.node.name if replica.node else instance.members[0].node if instance and instance.members else None,
        gpus=[gpu.uuid for gpu in replica.gpus],
        checked_at=observation.checked_at,
        restarts=instance.restarts if instance else None,
        image=instance.image if instance else None,
        launch=instance.launch if instance else None,
        ranks=[member.name for member in instance.members] if instance else [],
        running=metrics.total("running") if metrics else None,
        waiting=metrics.total("waiting") if metrics else None,
        kv_usage_percent=100 * metrics.kv_usage if metrics and metrics.kv_usage is not None else None,
        tokens_per_second=observation.tokens_per_second if metrics else None,
        latency=replica_latency(replica, now),
        dropped_histograms=metrics.dropped_histograms if metrics else {},
    )


def _describe_serverless(serverless: ServerlessView) -> ServerlessOut:
    return ServerlessOut(
        queue=serverless.queue,
        spent_today_usd=serverless.spent_today,
        spent_waiting_usd=serverless.spent_waiting,
        probe_charges_today_usd=serverless.charged_today,
        workers=serverless.details.workers,
        logs=serverless.details.logs,
    )


def _describe(view: EndpointView) -> EndpointOut:
    row, credentials, snapshot = view.row, view.row.credentials, view.row.platform.snapshot
    now = timezone.now()
    return EndpointOut(
        name=row.name,
        url=row.spec.url,
        engine=view.engine,
        state=State(row.state),
        reason=row.state_reason or None,
        state_since=row.state_since,
        models=view.models,
        gpus=[gpu.uuid for gpu in view.gpus],
        latency=endpoint_latency(view, now),
        ttft_ms=view.latency("ttft_ms"),
        itl_ms=view.latency("itl_ms"),
        total_ms=view.latency("total_ms"),
        waiting=view.total("waiting"),
        running=view.total("running"),
        labels=row.spec.labels,
        replicas=[_describe_replica(replica, now) for replica in view.replicas],
        platform=row.spec.platform_name,
        notes=snapshot.notes if snapshot else [],
        platform_read_at=row.platform.read_at,
        serverless=_describe_serverless(view.serverless) if view.serverless else None,
        gateway=_describe_replica(view.gateway, now) if view.gateway else None,
        has_api_key=bool(credentials.api_key),
        has_platform_key=bool(credentials.platform),
        header_names=list(credentials.headers),
        is_discovered=bool(row.discovery_key),
        retired_at=row.retired_at,
        settings={"name": row.name, **row.settings},
    )


def _describe_discovery(discovery: Discovery) -> DiscoveryOut:
    details = discovery.engine.details
    return DiscoveryOut(
        id=discovery.engine.pk,
        name=discovery.name,
        url=discovery.url,
        node=discovery.engine.node.name,
        engine=details.kind,
        version=details.version,
        model=details.model,
        gpus=discovery.engine.gpu_uuids,
    )


def _describe_probe(probe: ProbeResult, replica: ReplicaView) -> ProbeOut:
    return ProbeOut(at=probe.at, endpoint=replica.endpoint.row.name, replica=replica.row.key, **dict(probe.result))


def view_by_name(name: str) -> EndpointView:
    for view in load_snapshot(timezone.now()).endpoints:
        if view.row.name == name:
            return view
    if retired := retired_view(name):
        return retired
    raise Http404


def _describe_by_name(name: str) -> EndpointOut:
    return _describe(view_by_name(name))


@router.get("/endpoints", response=Page[EndpointOut])
def list_endpoints(request: HttpRequest, window: Query[Pagination], wanted: Query[EndpointFilter]) -> Page[EndpointOut]:
    return window.of(wanted.endpoints(), _describe)


@router.get("/endpoints.csv", url_name="endpoints-csv")
def endpoints_as_csv(request: HttpRequest, wanted: Query[EndpointFilter]) -> HttpResponse:
    fields = fields_of(
        EndpointOut, without=("gateway", "latency", "replicas", "serverless", "settings", "is_discovered", "retired_at")
    )
    records = (
        SimpleNamespace(**dict(endpoint), **_latency_columns(endpoint.latency))
        for endpoint in map(_describe, wanted.endpoints())
    )
    return records_csv("endpoints", [*fields, *_latency_columns(Latency())], records)


def _latency_columns(latency: Latency) -> dict[str, object]:
    columns: dict[str, object] = {}
    for name in LATENCY_TITLES:
        columns |= {f"{name}_{percentile}_ms": latency.value_ms(name, percentile) for percentile in PERCENTS}
        columns[f"{name}_source"] = latency.basis_of(name).source
    return columns


@router.get("/probes", response=Page[ProbeOut])
def list_probes(request: HttpRequest, window: Query[Pagination], endpoint: TextLine | None = None) -> Page[ProbeOut]:
    """List the last 30 generation probes of each replica, newest first."""
    views = [view_by_name(endpoint)] if endpoint else load_snapshot(timezone.now()).endpoints
    probes = [
        (probe, replica)
        for view in views
        for replica in filter(None, [view.gateway, *view.replicas])
        for probe in replica.observation.probes
    ]
    return window.of(sorted(probes, key=lambda pair: pair[0].at, reverse=True), lambda pair: _describe_probe(*pair))


@router.post("/endpoints", response={201: EndpointOut})
def add_endpoint(request: HttpRequest, spec: EndpointSpec) -> Status[EndpointOut]:
    require(request, Role.OPERATOR)
    return Status(201, _describe_by_name(create_endpoint(spec).name))


@router.get("/endpoints/{path:name}", response=EndpointOut)
def get_endpoint(request: HttpRequest, name: str) -> EndpointOut:
    return _describe_by_name(name)


@router.put("/endpoints/{path:name}", response=EndpointOut)
def replace_endpoint(request: HttpRequest, name: str, spec: EndpointSpec) -> EndpointOut:
    """Replace an endpoint's settings. A discovered endpoint then counts as written by hand."""
    require(request, Role.OPERATOR)
    update_endpoint(get_object_or_404(Endpoint, name=name), spec)
    return _describe_by_name(spec.name)


@router.delete("/endpoints/{path:name}", response={204: None})
def remove_endpoint(request: HttpRequest, name: str) -> Status[None]:
    """Remove an endpoint with its history. A discovered one retires instead, and its rule then leaves it alone."""
    require(request, Role.OPERATOR)
    retirement.remove_endpoint(get_object_or_404(Endpoint.with_retired, name=name))
    return Status(204, None)


@router.post("/accept-loss/{path:name}", response={204: None})
def accept_endpoint_loss(request: HttpRequest, name: str) -> Status[None]:
    """Stop expecting an endpoint's workload, model or prefill role whose pods are gone."""
    require(request, Role.OPERATOR)
    accept_loss(get_object_or_404(Endpoint, name=name))
    return Status(204, None)


@router.get("/discoveries", response=Page[DiscoveryOut])
def list_discoveries(request: HttpRequest, window: Query[Pagination]) -> Page[DiscoveryOut]:
    return window.of(discoveries(load_snapshot(timezone.now())), _describe_discovery)


@router.post("/discoveries/{int:id}/watch", response={201: EndpointOut})
def watch(request: HttpRequest, id: int) -> Status[EndpointOut]:
    """Add a discovered engine as an endpoint. Returns 404 if it has stopped, is already watched, or has no `url`."""
    require(request, Role.OPERATOR)
    if (endpoint := watch_discovery(id)) is None:
        raise Http404
    return Status(201, _describe_by_name(endpoint.name))
