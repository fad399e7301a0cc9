"""How each GPU, node and endpoint stands, from readings and open incidents alone. It works out no ledger."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from agent import report as schema
from alerts.matching import has_labels
from alerts.models import Incident, Severity
from endpoints.models import State
from endpoints.picture import EndpointView, Picture
from endpoints.status import LOST
from fleet.models import Gpu, Node
from fleet.pools import size_of

_MOST_LABELS = 100


class Health(StrEnum):
    """Worst first."""

    CRITICAL = "critical"
    WARNING = "warning"
    UNKNOWN = "unknown"
    OK = "ok"

    @property
    def rank(self) -> int:
        return _RANKS[self]

    def fits(self, wish: str | None) -> bool:
        return wish is None or self == wish or (wish == "attention" and self != Health.OK)


_RANKS = {health: rank for rank, health in enumerate(Health)}
_OF_STATE: dict[str, Health] = {
    **dict.fromkeys(LOST, Health.CRITICAL),
    State.DEGRADED: Health.WARNING,
    State.UNKNOWN: Health.UNKNOWN,
}


@dataclass(frozen=True, slots=True)
class GpuStanding:
    gpu: Gpu
    health: Health
    reading: schema.Gpu | None  # None while its node is silent or paused: an old figure is not today's
    incident: Incident | None

    def figure(self, name: str) -> float | None:
        """Memory or utilization in percent, or temperature in °C."""
        if (reading := self.reading) is None:
            return None
        if name != "memory":
            return reading.utilization_percent if name == "utilization" else reading.temperature_celsius
        total, used = size_of(reading), reading.memory_used_bytes
        return 100 * used / total if total and used is not None else None


@dataclass(frozen=True)
class NodeStanding:
    node: Node
    health: Health
    reason: str
    is_live: bool
    gpus: list[GpuStanding]

    @property
    def models(self) -> list[tuple[str, int]]:
        return list(Counter(one.gpu.name.removeprefix("NVIDIA ") or "unknown" for one in self.gpus).items())

    def figure(self, name: str) -> float | None:
        """The hottest GPU's temperature; otherwise the mean over those that are known."""
        known = [value for one in self.gpus if (value := one.figure(name)) is not None]
        if not known:
            return None
        return max(known) if name == "temperature" else sum(known) / len(known)


@dataclass(frozen=True)
class EndpointStanding:
    view: EndpointView
    health: Health

    @property
    def urgency(self) -> tuple[int, bool, bool]:
        return self.health.rank, self.view.row.state not in LOST, self.view.row.state == State.SERVING

    @property
    def nodes(self) -> list[Node]:
        nodes = [engine.node for replica in self.view.replicas for engine in replica.engines]
        return [*nodes, *(replica.node for replica in self.view.replicas if replica.node)]

    @property
    def labels(self) -> dict[str, str]:
        return {**self.view.row.spec.labels, "endpoint": self.view.row.name}


class Standings:
    def __init__(self, picture: Picture, open_incidents: Sequence[Incident]) -> None:
        """The incidents are in order of urgency."""
        self._picture = picture
        self._mildest_first = [one for one in reversed(open_incidents) if one.severity != Severity.INFO]

    @cached_property
    def _endpoints(self) -> list[EndpointStanding]:
        incidents = {incident.endpoint: incident for incident in self._mildest_first}
        return [
            EndpointStanding(view, _worst(_OF_STATE.get(view.row.state, Health.OK), _of(incidents.get(view.row.name))))
            for view in sorted(self._picture.endpoints, key=lambda view: natural(view.row.name))
        ]

    @cached_property
    def _nodes(self) -> list[NodeStanding]:
        by_node, by_gpu = {incident.node: incident for incident in self._mildest_first}, self._incidents_by_gpu()
        nodes = sorted(self._picture.nodes, key=lambda node: natural(node.name))
        return [_judge(node, node.is_live(self._picture.now), by_node.get(node.name), by_gpu) for node in nodes]

    def _incidents_by_gpu(self) -> dict[str, Incident]:
        """One that names an endpoint and no GPU marks that endpoint's GPUs."""
        views, found = {view.row.name: view for view in self._picture.endpoints}, {}
        for incident in self._mildest_first:
            if incident.gpu:
                found[incident.gpu] = incident
            elif view := views.get(incident.endpoint or ""):
                found |= {gpu.uuid: incident for gpu in view.gpus if incident.node in (None, gpu.node.name)}
        return found

    def endpoints(self, labels: Mapping[str, str]) -> list[EndpointStanding]:
        """An endpoint also has the labels of a node that it runs on, as its incidents do."""
        return [one for one in self._endpoints if has_labels(one.labels, labels) or _nodes_with(one, labels)]

    def nodes(self, labels: Mapping[str, str]) -> list[NodeStanding]:
        if not labels:
            return self._nodes
        hosts = {node.pk for one in self._endpoints for node in _nodes_with(one, labels)}
        return [one for one in self._nodes if one.node.pk in hosts or has_labels(_labels_of(one.node), labels)]

    @cached_property
    def known_labels(self) -> list[str]:
        """The commonest, to be offered in a filter."""
        sets = [*(node.labels for node in self._picture.nodes), *(v.row.spec.labels for v in self._picture.endpoints)]
        counts = Counter(f"{name}={value}" for labels in sets for name, value in labels.items())
        return sorted(pair for pair, _ in counts.most_common(_MOST_LABELS))


def natural(name: str) -> str:
    """A key by which gpu-2 comes before gpu-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name.casefold())


def tally(healths: Iterable[Health]) -> dict[str, int]:
    counts = Counter(healths)
    return {health.value: counts[health] for health in Health if counts[health]}


def _labels_of(node: Node) -> dict[str, str]:
    return {**node.labels, "node": node.name}


def _nodes_with(endpoint: EndpointStanding, labels: Mapping[str, str]) -> list[Node]:
    return [node for node in endpoint.nodes if has_labels(_labels_of(node) | endpoint.labels, labels)]


def _of(incident: Incident | None) -> Health:
    return Health(incident.severity) if incident else Health.OK


def _worst(*healths: Health) -> Health:
    return min(healths, key=_RANKS.__getitem__)


def _judge(node: Node, is_live: bool, incident: Incident | None, by_gpu: Mapping[str, Incident]) -> NodeStanding:
    is_read = is_live and not node.paused_until
    readings = {reading.uuid: reading for reading in node.listed_gpus} if is_read else {}
    troubles = [(_of(incident), incident.summary)] if incident else []
    gpus = []
    for gpu in node.gpus.all():
        reading, own = readings.get(gpu.uuid), by_gpu.get(gpu.uuid)
        health = _of(own) if is_read else Health.UNKNOWN
        if is_read and (reading is None or reading.status != "ok"):
            health = Health.CRITICAL
            troubles.append((health, f"{gpu.label} is {reading.status if reading else 'missing'}"))
        elif is_read and own:
            troubles.append((health, own.summary))
        gpus.append(GpuStanding(gpu, health, reading, own))
    if node.rival_asked_at and not node.rival_approved:
        troubles.append((Health.WARNING, "takeover requested"))
    if node.contested_gpus:
        troubles.append((Health.WARNING, "GPU conflict"))
    if not is_live:
        troubles.append((Health.UNKNOWN, "silent" if node.report else "no report yet"))
    elif not is_read:
        troubles.append((Health.UNKNOWN, "its agent is paused"))
    health, reason = min(troubles, key=lambda trouble: trouble[0].rank, default=(Health.OK, ""))
    return NodeStanding(node, health, reason, is_live, gpus)
