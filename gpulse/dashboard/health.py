"""How each GPU, node and endpoint stands, from readings and open incidents alone. It works out no ledger."""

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


class HealthLevel(StrEnum):
    """Worst first."""

    CRITICAL = "critical"
    WARNING = "warning"
    UNKNOWN = "unknown"
    OK = "ok"

    @property
    def rank(self) -> int:
        return _RANKS[self]

    def fits(self, wish: str | None) -> bool:
        return wish is None or self == wish or (wish == "attention" and self != HealthLevel.OK)


_RANKS = {health: rank for rank, health in enumerate(HealthLevel)}
_HEALTHS = {health.value: health for health in HealthLevel}
_OF_STATE: dict[str, HealthLevel] = {
    **dict.fromkeys(OUTAGE_STATES, HealthLevel.CRITICAL),
    State.DEGRADED: HealthLevel.WARNING,
    State.UNKNOWN: HealthLevel.UNKNOWN,
}


class HealthIssue(NamedTuple):
    health: HealthLevel
    reason: str


class GpuHealth(NamedTuple):
    """Its figures are None while its node is silent or paused: an old figure is not today's."""

    uuid: str
    number: int | None
    health: HealthLevel
    memory: float | None = None  # in percent
    utilization: float | None = None
    temperature: float | None = None


@dataclass(frozen=True)
class NodeHealth:
    """It holds no row and no report, since it is kept for as long as its node stays the same."""

    pk: int
    name: str
    order: str
    health: HealthLevel
    reason: str
    is_live: bool
    is_simulated: bool
    labels: Mapping[str, str]
    driver: str | None
    gpus: list[GpuHealth]
    marks: str  # the first letter of each GPU's health
    lines: dict[str, str] = field(default_factory=dict, compare=False)  # the grid's, by colouring

    def figure(self, name: str) -> float | None:
        """The hottest GPU's temperature; otherwise the mean over those that are known."""
        known = [value for one in self.gpus if (value := getattr(one, name)) is not None]
        if not known:
            return None
        return float(max(known) if name == "temperature" else sum(known) / len(known))


@dataclass(frozen=True)
class EndpointHealth:
    view: EndpointView
    health: HealthLevel

    @property
    def urgency(self) -> tuple[int, bool, bool]:
        return self.health.rank, self.view.row.state not in OUTAGE_STATES, self.view.row.state == State.SERVING

    @property
    def nodes(self) -> list[Node]:
        nodes = [engine.node for replica in self.view.replicas for engine in replica.engines]
        return [*nodes, *(replica.node for replica in self.view.replicas if replica.node)]

    @property
    def labels(self) -> dict[str, str]:
        return {**self.view.row.spec.labels, "endpoint": self.view.row.name}


class _CachedNodeHealth(NamedTuple):
    version: object
    cards: Sequence[Gpu]  # the same list for as long as none of them changes
    standing: NodeHealth


class _NodeHealthCache:
    """Judges a node again only when it, its cards or its incidents have changed. It keeps the last fleet alone."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[int, _CachedNodeHealth] = {}

    def judge(
        self, picture: FleetSnapshot, by_node: Mapping[str, HealthIssue], by_gpu: Mapping[str, HealthIssue]
    ) -> list[NodeHealth]:
        on_cards = defaultdict(list)
        for uuid, one in by_gpu.items():
            on_cards[node_id_of_gpu(uuid)].append((uuid, one))
        with self._lock:
            known = {}
            for node in picture.nodes:
                is_live, trouble, cards = node.is_live(picture.now), by_node.get(node.name), gpu_rows_of(node)
                version, entry = (node.row_version, is_live, trouble, on_cards.get(node.id)), self._known.get(node.id)
                if entry is None or entry.version != version or entry.cards is not cards:
                    entry = _CachedNodeHealth(version, cards, _node_health(node, is_live, trouble, by_gpu))
                known[node.id] = entry
            self._known = known
        return sorted([entry.standing for entry in known.values()], key=attrgetter("order"))


_NODE_HEALTH_CACHE = _NodeHealthCache()


class FleetHealth:
    def __init__(self, picture: FleetSnapshot, open_incidents: Sequence[Incident]) -> None:
        """The incidents are in order of urgency."""
        self._picture = picture
        self._mildest_first = [one for one in reversed(open_incidents) if one.severity != "info" and one.is_ongoing]

    @cached_property
    def _endpoints(self) -> list[EndpointHealth]:
        incidents = {incident.endpoint: incident for incident in self._mildest_first}
        found = []
        for view in sorted(self._picture.endpoints, key=lambda view: _order_of(view.row.name)):
            health = _OF_STATE.get(view.row.state, HealthLevel.OK)
            if incident := incidents.get(view.row.name):
                health = min(health, _HEALTHS[incident.severity], key=_RANKS.__getitem__)
            found.append(EndpointHealth(view, health))
        return found

    @cached_property
    def _nodes(self) -> list[NodeHealth]:
        by_node = {incident.node: _issue_of(incident) for incident in self._mildest_first if incident.node}
        by_gpu = {uuid: _issue_of(incident) for uuid, incident in self.incidents_by_gpu.items()}
        return _NODE_HEALTH_CACHE.judge(self._picture, by_node, by_gpu)

    @cached_property
    def incidents_by_gpu(self) -> dict[str, Incident]:
        """One that names an endpoint and no GPU marks that endpoint's GPUs."""
        views, found = {view.row.name: view for view in self._picture.endpoints}, {}
        for incident in self._mildest_first:
            if incident.gpu:
                found[incident.gpu] = incident
            elif view := views.get(incident.endpoint or ""):
                found |= {gpu.uuid: incident for gpu in view.gpus if incident.node in (None, gpu.node.name)}
        return found

    def endpoints(self, labels: Mapping[str, str], state: str | None = None) -> list[EndpointHealth]:
        """An endpoint also has the labels of a node that it runs on, as its incidents do."""
        found = [one for one in self._endpoints if one.health.fits(state)] if state else self._endpoints
        if not labels:
            return found
        return [one for one in found if has_labels(one.labels, labels) or self._hosts_with(one, labels)]

    def nodes(self, labels: Mapping[str, str], state: str | None = None) -> list[NodeHealth]:
        found = [one for one in self._nodes if one.health.fits(state)] if state else self._nodes
        if not labels:
            return found
        hosts = {pk for one in self._endpoints for pk in self._hosts_with(one, labels)}
        return [one for one in found if one.pk in hosts or has_labels(self._labels_by_node[one.pk], labels)]

    @cached_property
    def _labels_by_node(self) -> dict[int, dict[str, str]]:
        return {one.pk: {**one.labels, "node": one.name} for one in self._nodes}

    def _hosts_with(self, endpoint: EndpointHealth, labels: Mapping[str, str]) -> set[int]:
        hosts, own = {node.id for node in endpoint.nodes}, endpoint.labels
        return {pk for pk in hosts if has_labels(self._labels_by_node[pk] | own, labels)}

    @cached_property
    def known_labels(self) -> list[str]:
        """The commonest, to be offered in a filter."""
        sets = [*(node.labels for node in self._nodes), *(view.row.spec.labels for view in self._picture.endpoints)]
        counts = Counter(pair for labels in sets for pair in labels.items())
        return sorted(f"{name}={value}" for (name, value), _ in counts.most_common(_MAX_LABELS))


def natural_key(name: str) -> str:
    """A key by which gpu-2 comes before gpu-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name.casefold())


_order_of = lru_cache(maxsize=16_384)(natural_key)


def count_levels(marks: str) -> dict[str, int]:
    """`marks` has the first letter of each one's health."""
    return {health.value: count for health in HealthLevel if (count := marks.count(health[0]))}


def _issue_of(incident: Incident) -> HealthIssue:
    return HealthIssue(_HEALTHS[incident.severity], incident.summary)


def _node_health(
    node: Node, is_live: bool, trouble: HealthIssue | None, by_gpu: Mapping[str, HealthIssue]
) -> NodeHealth:
    report, cards, troubles = report_summary_of(node), gpu_rows_of(node), [trouble] if trouble else []
    if is_read := is_live and not (report and report.paused_until):
        readings = report.readings if report else {}
        judged = [_gpu_health(gpu, readings.get(gpu.uuid), by_gpu.get(gpu.uuid)) for gpu in cards]
        gpus = [standing for standing, _ in judged]
        troubles += [own for _, own in judged if own]
    else:
        gpus = [GpuHealth(gpu.uuid, gpu.index, HealthLevel.UNKNOWN) for gpu in cards]
    if node.rival_asked_at and not node.rival_approved:
        troubles.append(HealthIssue(HealthLevel.WARNING, "takeover requested"))
    if node.contested_gpus:
        troubles.append(HealthIssue(HealthLevel.WARNING, "GPU conflict"))
    if not is_live:
        troubles.append(HealthIssue(HealthLevel.UNKNOWN, "silent" if report else "no report yet"))
    elif not is_read:
        troubles.append(HealthIssue(HealthLevel.UNKNOWN, "its agent is paused"))
    health, reason = min(troubles, key=lambda one: one.health.rank, default=(HealthLevel.OK, ""))
    return NodeHealth(
        pk=node.id,
        name=node.name,
        order=_order_of(node.name),
        health=health,
        reason=reason,
        is_live=is_live,
        is_simulated=bool(report and report.simulated),
        labels=report.labels if report else {},
        driver=report.driver.version if report else None,
        gpus=gpus,
        marks="".join([one.health[0] for one in gpus]),
    )


def _gpu_health(
    gpu: Gpu, reading: GpuReadingSummary | None, trouble: HealthIssue | None
) -> tuple[GpuHealth, HealthIssue | None]:
    if reading is None or reading.status != "ok":
        trouble = HealthIssue(HealthLevel.CRITICAL, f"{gpu.label} is {reading.status if reading else 'missing'}")
    health = trouble.health if trouble else HealthLevel.OK
    if reading is None:
        return GpuHealth(gpu.uuid, gpu.index, health), trouble
    total, used = size_of(reading), reading.memory_used_bytes
    memory = 100 * used / total if total and used is not None else None
    figures = memory, reading.utilization_percent, reading.temperature_celsius
    return GpuHealth(gpu.uuid, gpu.index, health, *figures), trouble
