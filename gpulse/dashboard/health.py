"""Computes the health of each GPU, node and endpoint from its readings and the open incidents.

It computes no memory breakdown, so it is cheap enough to run over the whole fleet.
"""

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import NamedTuple

from endpoints.models import State
from endpoints.snapshot import EndpointView, FleetSnapshot
from endpoints.state.status import OUTAGE_STATES
from fleet.cached_rows import node_id_of_gpu
from fleet.memory_pools import size_of
from fleet.models import Gpu, Node
from fleet.report_summary import GpuReadingSummary, gpu_rows_of, report_summary_of
from gpulse.alerts.matchers import has_labels
from gpulse.alerts.models import Incident

_MAX_LABELS = 100
_DIGITS = re.compile(r"(\d+)")


class HealthLevel(StrEnum):
    """How healthy something is. The members are in order, worst first."""

    CRITICAL = "critical"
    WARNING = "warning"
    UNKNOWN = "unknown"
    OK = "ok"

    @property
    def rank(self) -> int:
        return _RANKS[self]

    def matches(self, state: str | None) -> bool:
        """Return whether this level passes a `state` filter. "attention" means any level but ok."""
        return state is None or self == state or (state == "attention" and self != HealthLevel.OK)


_RANKS = {level: rank for rank, level in enumerate(HealthLevel)}
_LEVELS = {level.value: level for level in HealthLevel}
_LEVEL_OF_STATE: dict[str, HealthLevel] = {
    **dict.fromkeys(OUTAGE_STATES, HealthLevel.CRITICAL),
    State.DEGRADED: HealthLevel.WARNING,
    State.UNKNOWN: HealthLevel.UNKNOWN,
}


class HealthIssue(NamedTuple):
    level: HealthLevel
    reason: str


class GpuHealth(NamedTuple):
    """A GPU's health and main readings. The readings are None while its node is paused or not reporting."""

    uuid: str
    gpu_index: int | None
    level: HealthLevel
    memory: float | None = None  # in percent
    utilization: float | None = None
    temperature: float | None = None


@dataclass(frozen=True)
class NodeHealth:
    """A node's health and what lists show of the node. It is cached, so it refers to no row and no report."""

    pk: int
    name: str
    order: str  # the name's natural sort key
    level: HealthLevel
    reason: str
    is_live: bool
    is_simulated: bool
    labels: Mapping[str, str]
    driver: str | None
    gpus: list[GpuHealth]
    marks: str  # the first letter of each GPU's health
    grid_lines: dict[str, str] = field(default_factory=dict, compare=False)  # GpuGrid's cache, by colouring

    def aggregate(self, name: str) -> float | None:
        """Return a reading over the node's GPUs: the maximum for temperature, otherwise the mean of known values."""
        known = [value for gpu in self.gpus if (value := getattr(gpu, name)) is not None]
        if not known:
            return None
        return float(max(known) if name == "temperature" else sum(known) / len(known))


@dataclass(frozen=True)
class EndpointHealth:
    view: EndpointView
    level: HealthLevel

    @property
    def urgency(self) -> tuple[int, bool, bool]:
        """Return a sort key that puts the endpoints most in need of attention first."""
        return self.level.rank, self.view.row.state not in OUTAGE_STATES, self.view.row.state == State.SERVING

    @property
    def nodes(self) -> list[Node]:
        nodes = [engine.node for replica in self.view.replicas for engine in replica.engines]
        return [*nodes, *(replica.node for replica in self.view.replicas if replica.node)]

    @property
    def labels(self) -> dict[str, str]:
        return {**self.view.row.spec.labels, "endpoint": self.view.row.name}


class _CachedNodeHealth(NamedTuple):
    version: object
    gpus: Sequence[Gpu]  # the row cache returns the same list until one of these GPUs changes
    node_health: NodeHealth


class _NodeHealthCache:
    """Recomputes a node's health only when the node, its GPUs or its incidents have changed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[int, _CachedNodeHealth] = {}

    def refresh(
        self, snapshot: FleetSnapshot, by_node: Mapping[str, HealthIssue], by_gpu: Mapping[str, HealthIssue]
    ) -> list[NodeHealth]:
        """Return the health of every node in the snapshot, by name, and drop the nodes that are no longer in it."""
        gpu_issues_by_node = defaultdict(list)
        for uuid, gpu_issue in by_gpu.items():
            gpu_issues_by_node[node_id_of_gpu(uuid)].append((uuid, gpu_issue))
        with self._lock:
            known = {}
            for node in snapshot.nodes:
                is_live, issue, gpu_rows = node.is_live(snapshot.now), by_node.get(node.name), gpu_rows_of(node)
                version, entry = (
                    (node.row_version, is_live, issue, gpu_issues_by_node.get(node.id)),
                    self._known.get(node.id),
                )
                if entry is None or entry.version != version or entry.gpus is not gpu_rows:
                    entry = _CachedNodeHealth(version, gpu_rows, _node_health(node, is_live, issue, by_gpu))
                known[node.id] = entry
            self._known = known
        return sorted([entry.node_health for entry in known.values()], key=attrgetter("order"))


_NODE_HEALTH_CACHE = _NodeHealthCache()


class FleetHealth:
    """The health of every node and endpoint in one snapshot. `open_incidents` must be sorted most urgent first."""

    def __init__(self, snapshot: FleetSnapshot, open_incidents: Sequence[Incident]) -> None:
        self._snapshot = snapshot
        self._incidents_mildest_first = [
            incident for incident in reversed(open_incidents) if incident.severity != "info" and incident.is_ongoing
        ]

    @cached_property
    def _endpoints(self) -> list[EndpointHealth]:
        incidents = {incident.endpoint: incident for incident in self._incidents_mildest_first}
        endpoints = []
        for view in sorted(self._snapshot.endpoints, key=lambda view: natural_key(view.row.name)):
            level = _LEVEL_OF_STATE.get(view.row.state, HealthLevel.OK)
            if incident := incidents.get(view.row.name):
                level = min(level, _LEVELS[incident.severity], key=_RANKS.__getitem__)
            endpoints.append(EndpointHealth(view, level))
        return endpoints

    @cached_property
    def _nodes(self) -> list[NodeHealth]:
        return _NODE_HEALTH_CACHE.refresh(self._snapshot, self._issues_by_node, self._issues_by_gpu)

    def of_node(self, node: Node) -> NodeHealth:
        """Return one node's health, without computing the rest of the fleet's."""
        is_live = node.is_live(self._snapshot.now)
        return _node_health(node, is_live, self._issues_by_node.get(node.name), self._issues_by_gpu)

    @cached_property
    def _issues_by_node(self) -> dict[str, HealthIssue]:
        return {incident.node: _issue_of(incident) for incident in self._incidents_mildest_first if incident.node}

    @cached_property
    def _issues_by_gpu(self) -> dict[str, HealthIssue]:
        return {uuid: _issue_of(incident) for uuid, incident in self.incidents_by_gpu.items()}

    @cached_property
    def incidents_by_gpu(self) -> dict[str, Incident]:
        """Return each GPU's most urgent incident. An endpoint's incident that names no GPU applies to all its GPUs."""
        views, by_gpu = {view.row.name: view for view in self._snapshot.endpoints}, {}
        for incident in self._incidents_mildest_first:
            if incident.gpu:
                by_gpu[incident.gpu] = incident
            elif view := views.get(incident.endpoint or ""):
                by_gpu |= {gpu.uuid: incident for gpu in view.gpus if incident.node in (None, gpu.node.name)}
        return by_gpu

    def endpoints(self, labels: Mapping[str, str], state: str | None = None) -> list[EndpointHealth]:
        """Return the endpoints that match. Like an incident, an endpoint also has the labels of its nodes."""
        matching = (
            [endpoint for endpoint in self._endpoints if endpoint.level.matches(state)] if state else self._endpoints
        )
        if not labels:
            return matching
        return [
            endpoint
            for endpoint in matching
            if has_labels(endpoint.labels, labels) or self._matching_node_ids(endpoint, labels)
        ]

    def nodes(self, labels: Mapping[str, str], state: str | None = None) -> list[NodeHealth]:
        """Return the nodes that match, including those that host a matching endpoint."""
        matching = [node for node in self._nodes if node.level.matches(state)] if state else self._nodes
        if not labels:
            return matching
        node_ids = {pk for endpoint in self._endpoints for pk in self._matching_node_ids(endpoint, labels)}
        return [node for node in matching if node.pk in node_ids or has_labels(self._labels_by_node[node.pk], labels)]

    @cached_property
    def _labels_by_node(self) -> dict[int, dict[str, str]]:
        return {node.pk: {**node.labels, "node": node.name} for node in self._nodes}

    def _matching_node_ids(self, endpoint: EndpointHealth, labels: Mapping[str, str]) -> set[int]:
        """Return the ids of the endpoint's nodes whose labels, together with the endpoint's, match `labels`."""
        node_ids, endpoint_labels = {node.id for node in endpoint.nodes}, endpoint.labels
        return {pk for pk in node_ids if has_labels(self._labels_by_node[pk] | endpoint_labels, labels)}

    @cached_property
    def known_labels(self) -> list[str]:
        """Return the most common labels as name=value, for the filter's suggestions."""
        sets = [*(node.labels for node in self._nodes), *(view.row.spec.labels for view in self._snapshot.endpoints)]
        counts = Counter(pair for labels in sets for pair in labels.items())
        return sorted(f"{name}={value}" for (name, value), _ in counts.most_common(_MAX_LABELS))


@lru_cache(maxsize=16_384)
def natural_key(name: str) -> str:
    """Return a sort key by which gpu-2 comes before gpu-10."""
    parts = _DIGITS.split(name.casefold())
    parts[1::2] = [digits.zfill(12) for digits in parts[1::2]]
    return "".join(parts)


def count_levels(marks: str) -> dict[str, int]:
    """Count each health level in `marks`, a string of the levels' first letters."""
    return {level.value: count for level in HealthLevel if (count := marks.count(level[0]))}


def _issue_of(incident: Incident) -> HealthIssue:
    return HealthIssue(_LEVELS[incident.severity], incident.title)


def _node_health(
    node: Node, is_live: bool, node_issue: HealthIssue | None, by_gpu: Mapping[str, HealthIssue]
) -> NodeHealth:
    report, gpu_rows, issues = report_summary_of(node), gpu_rows_of(node), [node_issue] if node_issue else []
    if has_readings := is_live and not (report and report.paused_until):
        readings = report.readings if report else {}
        results = [_gpu_health(gpu, readings.get(gpu.uuid), by_gpu.get(gpu.uuid)) for gpu in gpu_rows]
        gpus = [gpu_health for gpu_health, _ in results]
        issues += [gpu_issue for _, gpu_issue in results if gpu_issue]
    else:
        gpus = [GpuHealth(gpu.uuid, gpu.index, HealthLevel.UNKNOWN) for gpu in gpu_rows]
    if node.rival_asked_at and not node.rival_approved:
        issues.append(HealthIssue(HealthLevel.WARNING, "takeover requested"))
    if node.contested_gpus:
        issues.append(HealthIssue(HealthLevel.WARNING, "GPU conflict"))
    if not is_live and report and report.stopped_idle:
        issues.append(HealthIssue(HealthLevel.UNKNOWN, "its agent was stopped"))
    elif not is_live:
        issues.append(HealthIssue(HealthLevel.UNKNOWN, "not reporting" if report else "no report yet"))
    elif not has_readings:
        issues.append(HealthIssue(HealthLevel.UNKNOWN, "its agent is paused"))
    level, reason = min(issues, key=lambda issue: issue.level.rank, default=(HealthLevel.OK, ""))
    return NodeHealth(
        pk=node.id,
        name=node.name,
        order=natural_key(node.name),
        level=level,
        reason=reason,
        is_live=is_live,
        is_simulated=bool(report and report.simulated),
        labels=report.labels if report else {},
        driver=report.driver.version if report else None,
        gpus=gpus,
        marks="".join([gpu.level[0] for gpu in gpus]),
    )


def _gpu_health(
    gpu: Gpu, reading: GpuReadingSummary | None, issue: HealthIssue | None
) -> tuple[GpuHealth, HealthIssue | None]:
    if reading is None or reading.status != "ok":
        issue = HealthIssue(HealthLevel.CRITICAL, f"{gpu.label} is {reading.status if reading else 'missing'}")
    level = issue.level if issue else HealthLevel.OK
    if reading is None:
        return GpuHealth(gpu.uuid, gpu.index, level), issue
    total, used = size_of(reading), reading.memory_used_bytes
    memory = 100 * used / total if total and used is not None else None
    values = memory, reading.utilization_percent, reading.temperature_celsius
    return GpuHealth(gpu.uuid, gpu.index, level, *values), issue
