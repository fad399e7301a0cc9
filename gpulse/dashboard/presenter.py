"""Prepares one snapshot of the fleet for the templates."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from endpoints.discovery.unwatched import Discovery, discoveries
from endpoints.latency.summary import endpoint_latency, replica_latency
from endpoints.memory.breakdowns import EngineMemory, FleetMemory
from endpoints.memory.gpu_occupancy import replica_subject
from endpoints.observations.observation import ProbeResult
from endpoints.probe_policy import why_no_generation
from endpoints.snapshot import EndpointView, FleetSnapshot, ReplicaView
from endpoints.snapshot_loader import load_snapshot
from endpoints.state.status import OUTAGE_STATES
from endpoints.state.uptime import Uptime, uptimes
from fleet.ingest.cloned_nodes import cloned_node_names
from fleet.memory_pools import pools_of
from fleet.models import Engine, Gpu, Node
from fleet.naming import ENGINE_NAMES
from gpulse.alerts.models import Incident
from gpulse.alerts.rule_kinds import SLOW_REPLICA
from gpulse.core import heartbeats
from gpulse.core.timeseries.store import to_ms
from gpulse.dashboard.health import FleetHealth
from gpulse.dashboard.incident_groups import read_open_incidents
from gpulse.dashboard.memory_bar import MemoryBar, MemorySegment, segments, usage_by_process
from gpulse.protocol import report as schema
from gpulse.protocol.latency import Latency

_PROBES_PER_TABLE_ROW = 20
_STATUS_WORDS = {"lost": "lost", "hung": "not responding", "unreadable": "unreadable"}


@dataclass(frozen=True)
class GpuTile:
    """One GPU as the pages show it."""

    gpu: Gpu
    reading: schema.Gpu | None
    is_live: bool
    incident: Incident | None
    fleet: "Presenter"

    @cached_property
    def segments(self) -> list[MemorySegment]:
        """Return the GPU's memory by process, which is cheaper to compute than `bars`."""
        names = {engine.launch_id: self.fleet.engine_name(engine) for engine in self.fleet.engines_on(self.gpu.node)}
        return segments(usage_by_process(self.reading, names)) if self.reading else []

    @property
    def bars(self) -> list[MemoryBar]:
        """Return the memory breakdown of the GPU, or of each of its MIG slices."""
        bars = [MemoryBar(segments(self.fleet.memory.lines_of(pool)), pool.slice_name) for pool in pools_of(self.gpu)]
        return bars or [MemoryBar(self.segments)]

    @property
    def engines(self) -> list[tuple[str, str]]:
        """Return the subject and name of each engine on the GPU."""
        occupants = [engine.occupant for engine in self.fleet.memory.engines_on(self.gpu)]
        return [(occupant.subject, occupant.tenant.name) for occupant in occupants]

    @property
    def fault(self) -> str | None:
        return "missing" if self.reading is None else _STATUS_WORDS.get(self.reading.status)

    @property
    def active_links(self) -> int:
        return sum(link.active for link in self.reading.nvlinks or []) if self.reading else 0

    @property
    def process_names(self) -> str:
        return ", ".join(
            segment.item.label for segment in self.segments if segment.item.kind in ("engine", "other-process")
        )


@dataclass(frozen=True)
class NodePanel:
    node: Node
    is_live: bool
    tiles: list[GpuTile]


@dataclass(frozen=True)
class ReplicaPanel:
    view: ReplicaView
    tiles: list[GpuTile]
    why_no_generation: str | None
    memory: EngineMemory | None
    latency: Latency
    slowness: Incident | None  # its open `slow-replica` incident

    @property
    def running(self) -> float | None:
        metrics = self.view.observation.current_metrics
        return metrics.total("running") if metrics else None

    @property
    def waiting(self) -> float | None:
        metrics = self.view.observation.current_metrics
        return metrics.total("waiting") if metrics else None

    @property
    def kv_percent(self) -> float | None:
        metrics = self.view.observation.current_metrics
        return 100 * metrics.kv_usage if metrics and metrics.kv_usage is not None else None


@dataclass(frozen=True)
class EndpointTableRow:
    view: EndpointView
    probed_replica: ReplicaView | None  # the replica whose probes the row shows: an unhealthy one, if there is one
    model: str
    latency: Latency
    probe_ttft_ms: float | None
    probe_itl_ms: float | None
    running: float | None
    waiting: float | None
    kv_percent: float | None
    gpu_counts: list[tuple[str, int]]

    @property
    def recent_probes(self) -> list[ProbeResult]:
        return self.probed_replica.observation.probes[-_PROBES_PER_TABLE_ROW:] if self.probed_replica else []

    @property
    def checked_at(self) -> datetime | None:
        return self.view.row.platform.tried_at or (
            self.probed_replica.observation.checked_at if self.probed_replica else None
        )


class Presenter:
    """Reads the fleet lazily and keeps what it reads, so that all pages rendered from it share the work."""

    def __init__(self, now: datetime) -> None:
        self.now = now
        self._uptimes: dict[timedelta, Mapping[int, Uptime]] = {}
        self._incidents_by: dict[str, dict[object, list[Incident]]] = {}

    def release_references(self) -> None:
        """Release the snapshot, if one was loaded."""
        if snapshot := vars(self).pop("snapshot", None):
            snapshot.release_references()

    @cached_property
    def evaluated_ms(self) -> int:
        """Return when the fleet was last evaluated, or 0. Read this first, so that it is never newer than the data."""
        evaluated_at = heartbeats.last_beat(heartbeats.EVALUATION)
        return to_ms(evaluated_at) if evaluated_at else 0

    @cached_property
    def snapshot(self) -> FleetSnapshot:
        return load_snapshot(self.now)

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return {node.name: node for node in self.snapshot.nodes}

    @cached_property
    def endpoints(self) -> dict[str, EndpointView]:
        return {view.row.name: view for view in self.snapshot.endpoints}

    @cached_property
    def memory(self) -> FleetMemory:
        return FleetMemory(self.snapshot)

    @cached_property
    def open_incidents(self) -> list[Incident]:
        return read_open_incidents()

    def incidents_with(self, field: str, value: object) -> list[Incident]:
        """Return the open incidents whose `field` equals `value`, most urgent first."""
        if field not in self._incidents_by:
            index = self._incidents_by[field] = defaultdict(list)
            for incident in self.open_incidents:
                index[getattr(incident, field)].append(incident)
        return self._incidents_by[field].get(value, [])

    @cached_property
    def health(self) -> FleetHealth:
        return FleetHealth(self.snapshot, self.open_incidents)

    def uptimes(self, length: timedelta) -> Mapping[int, Uptime]:
        if length not in self._uptimes:
            self._uptimes[length] = uptimes(self.now, length)
        return self._uptimes[length]

    @cached_property
    def discoveries(self) -> list[Discovery]:
        return discoveries(self.snapshot)

    @cached_property
    def cloned_node_names(self) -> list[str]:
        return cloned_node_names(self.now)

    @cached_property
    def replicas_by_engine(self) -> dict[int, ReplicaView]:
        return self.snapshot.replicas_by_engine()

    @cached_property
    def _engines_by_node(self) -> dict[int, list[Engine]]:
        engines = defaultdict(list)
        for engine in self.snapshot.engines:
            if engine.ended_at is None:
                engines[engine.node_id].append(engine)
        return engines

    def engines_on(self, node: Node) -> list[Engine]:
        """Return the engines that run on the node, oldest first."""
        return self._engines_by_node.get(node.pk, [])

    def engine_name(self, engine: Engine) -> str:
        replica = self.replicas_by_engine.get(engine.pk)
        kind = engine.details.kind
        return replica.endpoint.row.name if replica else engine.details.model or ENGINE_NAMES.get(kind, kind)

    def tile(self, gpu: Gpu) -> GpuTile:
        incident = next(iter(self.incidents_with("gpu", gpu.uuid)), None)
        return GpuTile(gpu, gpu.reading, gpu.node.is_live(self.now), incident, self)

    def node_panel(self, node: Node) -> NodePanel:
        return NodePanel(node, node.is_live(self.now), [self.tile(gpu) for gpu in node.known_gpus])

    def replica_panel(self, replica: ReplicaView) -> ReplicaPanel:
        reason = why_no_generation(replica.row)
        memory = self.memory.of_replica(replica)
        tiles = [self.tile(gpu) for gpu in replica.gpus]
        incidents = self.incidents_with("subject", replica_subject(replica))
        slowness = next((incident for incident in incidents if incident.rule == SLOW_REPLICA), None)
        return ReplicaPanel(replica, tiles, reason, memory, replica_latency(replica, self.now), slowness)

    def endpoint_row(self, view: EndpointView) -> EndpointTableRow:
        readings = [replica.observation.current_metrics for replica in view.replicas]
        usages = [100 * metrics.kv_usage for metrics in readings if metrics and metrics.kv_usage is not None]
        gpu_counts: dict[str, int] = defaultdict(int)
        for gpu in view.gpus:
            gpu_counts[gpu.node.name] += 1
        return EndpointTableRow(
            view=view,
            probed_replica=max(view.probed, key=lambda replica: replica.row.state in OUTAGE_STATES, default=None),
            model=view.row.spec.model or next(iter(view.models), ""),
            latency=endpoint_latency(view, self.now),
            probe_ttft_ms=view.latency("ttft_ms"),
            probe_itl_ms=view.latency("itl_ms"),
            running=view.total("running"),
            waiting=view.total("waiting"),
            kv_percent=max(usages, default=None),
            gpu_counts=list(gpu_counts.items()),
        )
