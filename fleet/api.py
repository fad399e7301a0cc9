from datetime import datetime
from typing import Any

from django.http import HttpRequest
from django.shortcuts import get_object_or_404
from django.utils import timezone
from ninja import Query, Router, Status
from pydantic import BaseModel

from agent import report as schema
from core.gate import require
from core.history.query import History, Range
from core.models import Role
from core.paging import Page, Window
from fleet import exporters
from fleet.exporter_reports import reading_of
from fleet.exporters import ExporterSpec
from fleet.history import history_of, marks_of
from fleet.models import Event, Gpu, Node
from fleet.queries import all_gpus, current_nodes

router = Router(tags=["fleet"])


class NodeOut(BaseModel):
    name: str
    driver_version: str | None
    cuda_version: str | None
    driver_status: str | None
    last_seen: datetime | None
    live: bool
    retired: bool  # it is then left out of lists
    labels: dict[str, str]
    transport: str | None
    agent_version: str | None
    simulated: bool
    host: schema.Host | None
    engines: list[schema.Engine]
    contested_gpus: dict[str, str]
    dcgm: str | None  # the exporter that it is read from
    dcgm_problem: str | None


class ExporterOut(BaseModel):
    hostname: str | None
    driver_version: str | None
    gpus: list[schema.Gpu]


class GpuOut(schema.Gpu):
    """The newest reading. `status` is `missing` for a card that its node no longer lists."""

    node: str
    read_at: datetime | None
    status: str  # type: ignore[assignment]


class EventOut(BaseModel):
    node: str
    kind: str
    at: datetime
    details: dict[str, Any]


def describe_node(node: Node) -> NodeOut:
    report = node.report
    return NodeOut(
        name=node.name,
        driver_version=report.driver.version if report else None,
        cuda_version=report.driver.cuda_version if report else None,
        driver_status=report.driver.status if report else None,
        last_seen=node.last_seen,
        live=node.is_live(timezone.now()),
        retired=node.is_retired,
        labels=node.labels,
        transport=node.transport or None,
        agent_version=report.agent_version if report else None,
        simulated=bool(report and report.simulated),
        host=report.host if report else None,
        engines=report.engines if report else [],
        contested_gpus=node.contested_gpus,
        dcgm=node.exporter_url or None,
        dcgm_problem=node.scrape_detail or None,
    )


def describe_gpu(gpu: Gpu) -> GpuOut:
    fields: dict[str, Any] = dict(gpu.reading) if gpu.reading else {"status": "missing"}
    fields |= {"uuid": gpu.uuid, "index": gpu.index, "name": gpu.name or None}
    return GpuOut(node=gpu.node.name, read_at=gpu.node.last_seen, **fields)


def describe_event(event: Event) -> EventOut:
    return EventOut(node=event.node.name, kind=event.kind, at=event.at, details=event.details.model_dump())


@router.get("/nodes", response=Page[NodeOut])
def list_nodes(request: HttpRequest, window: Query[Window]) -> Page[NodeOut]:
    return window.of(current_nodes(), describe_node)


@router.post("/nodes", response={201: NodeOut})
def add_node(request: HttpRequest, spec: ExporterSpec) -> Status[NodeOut]:
    require(request, Role.ADMIN)
    return Status(201, describe_node(exporters.add(spec)))


@router.post("/test-exporter", response=ExporterOut)
def try_exporter(request: HttpRequest, spec: ExporterSpec) -> ExporterOut:
    require(request, Role.ADMIN)
    page = exporters.read_now(spec)
    gpus = [reading_of(card) for card in page.cards]
    return ExporterOut(hostname=page.hostname, driver_version=page.driver_version, gpus=gpus)


@router.get("/nodes/{name}", response=NodeOut)
def get_node(request: HttpRequest, name: str) -> NodeOut:
    return describe_node(get_object_or_404(Node, name=name))


@router.put("/nodes/{name}", response=NodeOut)
def change_node(request: HttpRequest, name: str, spec: ExporterSpec) -> NodeOut:
    require(request, Role.ADMIN)
    node = get_object_or_404(Node, name=name)
    exporters.save(node, spec)
    return describe_node(node)


@router.delete("/nodes/{name}", response={204: None})
def remove_node(request: HttpRequest, name: str) -> Status[None]:
    require(request, Role.ADMIN)
    get_object_or_404(Node, name=name).delete()
    return Status(204, None)


@router.get("/history/nodes/{name}", response=History, url_name="node-history")
def node_history(request: HttpRequest, name: str, query: Query[Range]) -> History:
    node, (start, end) = get_object_or_404(Node, name=name), query.span(timezone.now())
    return history_of(node, start, end).model_copy(update={"marks": marks_of(node, start, end)})


@router.get("/gpus", response=Page[GpuOut])
def list_gpus(request: HttpRequest, window: Query[Window]) -> Page[GpuOut]:
    return window.of(all_gpus(), describe_gpu)


@router.get("/events", response=Page[EventOut])
def list_events(request: HttpRequest, window: Query[Window]) -> Page[EventOut]:
    return window.of_rows(Event.objects.select_related("node"), describe_event)
