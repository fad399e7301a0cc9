"""Shapes one Picture of the fleet for templates. Every page that is rendered from it shares the work."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from agent import report as schema
from alerts.models import Incident, Severity
from dashboard.board.standing import Standings
from dashboard.memory_bar import Bar, Segment, by_holder, segments
from endpoints.ledgers import EngineMemory, FleetMemory
from endpoints.observation import Probe
from endpoints.picture import EndpointView, Picture, ReplicaView, load_picture
from endpoints.probing import why_no_generation
from endpoints.status import LOST
from fleet.models import Engine, Gpu, Node
from fleet.naming import ENGINE_NAMES
from fleet.pools import pools_of

_BY_URGENCY = [Severity.CRITICAL, Severity.WARNING, Severity.INFO]
_PROBES_IN_A_ROW = 20
_STATUS_WORDS = {"lost": "lost", "hung": "not answering", "unreadable": "unreadable"}


@dataclass(frozen=True)
class Tile:
    gpu: Gpu
    reading: schema.Gpu | None
    is_live: bool
    segments: list[Segment]
    incident: Incident | None
    fleet: "Presenter"

    @property
    def bars(self) -> list[Bar]:
        """The ledger of the card, or of each MIG slice."""
        found = [Bar(segments(self.fleet.memory.lines_of(pool)), pool.slice_name) for pool in pools_of(self.gpu)]
        return found or [Bar(self.segments)]

    @property
    def engines(self) -> list[EngineMemory]:
        return self.fleet.memory.engines_on(self.gpu)

    @property
    def fault(self) -> str | None:
        return "missing" if self.reading is None else _STATUS_WORDS.get(self.reading.status)

    @property
    def active_links(self) -> int:
        return sum(link.active for link in self.reading.nvlinks or []) if self.reading else 0

    @property
    def tenants(self) -> str:
        return ", ".join(part.line.label for part in self.segments if part.line.kind in ("engine", "other-process"))


@dataclass(frozen=True)
class NodeCard:
    node: Node
    is_live: bool
    tiles: list[Tile]


@dataclass(frozen=True)
class ReplicaCard:
    view: ReplicaView
    tiles: list[Tile]
    why_no_generation: str | None
    memory: EngineMemory | None


@dataclass(frozen=True)
class EndpointRow:
    view: EndpointView
    shown: ReplicaView | None  # the replica whose probes stand for the endpoint: one in trouble, if any is
    model: str
    ttft_ms: float | None
    itl_ms: float | None
    running: float | None
    waiting: float | None
    kv_percent: float | None
    gpu_counts: list[tuple[str, int]]

    @property
    def recent_probes(self) -> list[Probe]:
        return self.shown.observation.probes[-_PROBES_IN_A_ROW:] if self.shown else []

    @property
    def checked_at(self) -> datetime | None:
        return self.view.row.platform.tried_at or (self.shown.observation.checked_at if self.shown else None)


class Presenter:
    def __init__(self, now: datetime) -> None:
        self.now = now

    @cached_property
    def picture(self) -> Picture:
        return load_picture(self.now)

    @cached_property
    def memory(self) -> FleetMemory:
        return FleetMemory(self.picture)

    @cached_property
    def open_incidents(self) -> list[Incident]:
        incidents = Incident.objects.filter(resolved_at=None).defer("log_lines", "charts")
        return sorted(incidents, key=lambda incident: _BY_URGENCY.index(Severity(incident.severity)))

    @cached_property
    def standings(self) -> Standings:
        return Standings(self.picture, self.open_incidents)

    @cached_property
    def _incident_by_gpu(self) -> dict[str | None, Incident]:
        return {incident.gpu: incident for incident in reversed(self.open_incidents)}

    @cached_property
    def replicas_by_engine(self) -> dict[int, ReplicaView]:
        return self.picture.replicas_by_engine()

    @cached_property
    def _engine_names(self) -> dict[int, dict[str, str]]:
        names: dict[int, dict[str, str]] = defaultdict(dict)
        for engine in self.picture.engines:
            if engine.ended_at is None:
                names[engine.node_id][engine.launch_id] = self.engine_name(engine)
        return names

    def engine_name(self, engine: Engine) -> str:
        replica = self.replicas_by_engine.get(engine.pk)
        kind = engine.details.kind
        return replica.endpoint.row.name if replica else engine.details.model or ENGINE_NAMES.get(kind, kind)

    def tile(self, gpu: Gpu) -> Tile:
        reading = gpu.reading
        parts = segments(by_holder(reading, self._engine_names[gpu.node_id])) if reading else []
        return Tile(gpu, reading, gpu.node.is_live(self.now), parts, self._incident_by_gpu.get(gpu.uuid), self)

    def node_card(self, node: Node) -> NodeCard:
        return NodeCard(node, node.is_live(self.now), [self.tile(gpu) for gpu in node.gpus.all()])

    def replica_card(self, replica: ReplicaView) -> ReplicaCard:
        reason = why_no_generation(replica.row)
        memory = next((engine for engine in self.memory.engines if engine.occupant.replica is replica), None)
        return ReplicaCard(replica, [self.tile(gpu) for gpu in replica.gpus], reason, memory)

    def endpoint_row(self, view: EndpointView) -> EndpointRow:
        readings = [replica.observation.current_metrics for replica in view.replicas]
        usages = [100 * metrics.kv_usage for metrics in readings if metrics and metrics.kv_usage is not None]
        gpu_counts: dict[str, int] = defaultdict(int)
        for gpu in view.gpus:
            gpu_counts[gpu.node.name] += 1
        return EndpointRow(
            view=view,
            shown=max(view.probed, key=lambda replica: replica.row.state in LOST, default=None),
            model=view.row.spec.model or next(iter(view.models), ""),
            ttft_ms=view.latency("ttft_ms"),
            itl_ms=view.latency("itl_ms"),
            running=view.total("running"),
            waiting=view.total("waiting"),
            kv_percent=max(usages, default=None),
            gpu_counts=list(gpu_counts.items()),
        )
