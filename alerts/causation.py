"""One cause, one page: finds the incident that explains another, by the links between node, GPU and endpoint."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from alerts.models import Incident, Severity
from alerts.rules.base import Facts, Finding
from endpoints.models import State
from endpoints.picture import ReplicaView
from endpoints.status import READY
from fleet.models import Node

NODE_SILENT = "node-silent"
HARDWARE = ("gpu-lost", "xid", "ecc-errors", "row-remap", "nvlink-down", "sxid", "pcie-link", "fabric-manager")
EXITS = ("oom-restart", "engine-restart", "crash-loop")
OUTAGES = ("endpoint-down", "stuck-queue", "replica-down", "wrong-output")
# What goes wrong with the rest of an endpoint when part of it is lost.
STRAIN = ("saturation", "kv-pressure", "latency", "latency-baseline", "error-rate")
# Once a node or a card is back, its engines get this long to follow before they are paged for themselves.
RECOVERY = timedelta(minutes=5)
_SAME_FAULT, _ONSET = timedelta(minutes=2), timedelta(minutes=10)
_LONGEST_WAIT = timedelta(seconds=30)


@dataclass(frozen=True)
class _Footing:
    """Where the part of an endpoint that is in trouble runs. A replica on no known node adds None."""

    nodes: frozenset[str | None]
    gpus: frozenset[str]


def _gpus_of(replica: ReplicaView) -> set[str]:
    """Also those that it held when it last ran."""
    launches = replica.engines or replica.launches[-1:]
    return {gpu.uuid for gpu in replica.gpus}.union(*(launch.gpu_uuids for launch in launches))


def _nodes_of(replica: ReplicaView) -> set[str]:
    return {engine.node.name for engine in replica.engines} | ({replica.node.name} if replica.node else set())


def _failed_cards(node: Node | None) -> set[str]:
    cards = node.cards if node else []
    return {gpu.uuid for gpu in cards if not (gpu.reading and gpu.reading.status in ("ok", "paused"))}


def took_down(rule: str, finding: Finding, facts: Facts) -> list[str]:
    """The endpoints with a replica on a silent node that is no longer ready, or on a card that has failed."""
    if finding.node is None or (
        rule != NODE_SILENT and (rule not in HARDWARE or finding.severity != Severity.CRITICAL)
    ):
        return []
    node = facts.nodes.get(finding.node)
    here = [one for one in (facts.picture.replicas_on(node) if node else ()) if finding.node in _nodes_of(one)]
    if rule == NODE_SILENT:
        here = [replica for replica in here if replica.row.state not in READY]
    elif finding.gpu:
        # Cards that fail together are one page, which must list what ran on any of them.
        cards = {finding.gpu, *_failed_cards(node)}
        here = [replica for replica in here if cards & _gpus_of(replica)]
    return sorted({replica.endpoint.row.name for replica in here})


def _footing(incident: Incident, facts: Facts) -> _Footing:
    endpoint = facts.endpoints.get(incident.endpoint or "")
    replicas = endpoint.replicas if endpoint else []
    troubled = [replica for replica in replicas if replica.row.state not in (*READY, State.DRAINING)]
    if incident.node:
        troubled = [replica for replica in replicas if incident.node in _nodes_of(replica)]
    nodes: set[str | None] = {incident.node} if incident.node and not troubled else set()
    for replica in troubled:
        # One dead rank takes the whole replica with it.
        silent = [name for name in _nodes_of(replica) if not facts.nodes[name].is_live(facts.now)]
        nodes |= {*silent} or {*_nodes_of(replica)} or {None}
    return _Footing(frozenset(nodes), frozenset(filter(None, [incident.gpu])).union(*map(_gpus_of, troubled)))


class Candidates:
    """Incidents that are open, or were resolved within RECOVERY, by what they could have in common with another."""

    def __init__(self, incidents: Sequence[Incident]) -> None:
        self.silent = {one.node for one in incidents if one.rule == NODE_SILENT}
        self._by_clue = defaultdict(list)
        for one in incidents:
            for clue in (one.node, one.endpoint, one.subject, *one.took_down):
                self._by_clue[clue].append(one)

    def near(self, incident: Incident) -> set[Incident]:
        clues = (incident.node, incident.endpoint, incident.subject)
        return {one for clue in clues if clue for one in self._by_clue.get(clue, ())}


def find_parent(incident: Incident, causes: Candidates, facts: Facts) -> Incident | None:
    """One that is explained itself stands for its own parent."""
    if incident.rule not in (*HARDWARE, *EXITS, *OUTAGES, *STRAIN, "rollout-stalled"):
        return None
    footing, candidates, silent = _footing(incident, facts), causes.near(incident), causes.silent
    for other in sorted(candidates, key=lambda one: (one.rule != NODE_SILENT, one.rule not in HARDWARE, one.pk)):
        # What is only for information, such as an application's Xid, is no cause of its neighbour's.
        is_as_grave = Severity(other.severity).rank >= max(Severity(incident.severity).rank, Severity.WARNING.rank)
        if (
            incident.pk not in (other.pk, other.parent_id)
            and is_as_grave
            and _explains(other, incident, footing, silent)
        ):
            return other
    return None


def _explains(cause: Incident, incident: Incident, footing: _Footing, silent: set[str | None]) -> bool:
    apart = abs(incident.opened_at - (cause.happened_at or cause.opened_at))
    if incident.rule in HARDWARE:
        is_same_card = incident.gpu is not None and incident.gpu == cause.gpu and apart < _ONSET
        is_earlier = cause.rule in HARDWARE and cause.pk < incident.pk and cause.resolved_at is None
        return is_earlier and cause.node == incident.node and (is_same_card or apart < _SAME_FAULT)
    is_listed = incident.endpoint in cause.took_down or (incident.endpoint is None and incident.node == cause.node)
    if cause.rule == NODE_SILENT:
        is_on_it = cause.node in footing.nodes and footing.nodes <= silent
        return is_listed and (is_on_it or incident.rule in STRAIN)
    if cause.rule in HARDWARE:
        is_on_it = cause.gpu in footing.gpus if cause.gpu else cause.node in footing.nodes
        is_lasting = cause.rule == "gpu-lost" and cause.resolved_at is None
        return is_listed and (is_on_it or incident.rule in STRAIN) and (is_lasting or apart < _ONSET)
    if cause.resolved_at or (cause.endpoint or cause.subject) != (incident.endpoint or incident.subject):
        return False
    if incident.rule in STRAIN:
        return (cause.rule in (*EXITS, *OUTAGES) and apart < _ONSET) or (
            cause.rule in STRAIN and cause.pk < incident.pk
        )
    if incident.rule == "crash-loop":
        return cause.rule in EXITS and cause.subject == incident.subject and cause.cause == incident.cause
    if incident.rule == "rollout-stalled":
        return cause.rule == "crash-loop"
    return (
        incident.rule == "endpoint-down"
        and cause.rule in EXITS
        and abs(incident.began_at - (cause.happened_at or cause.opened_at)) < _SAME_FAULT
    )


def is_released(incident: Incident, parent: Incident, facts: Facts) -> bool:
    """Whether it has outlasted what explained it, and so is a problem of its own."""
    if parent.resolved_at is None:
        return Severity(incident.severity).rank > Severity(parent.severity).rank
    if incident.rule in HARDWARE or parent.rule not in (NODE_SILENT, *HARDWARE):
        return incident.happened_at is None or incident.happened_at > parent.resolved_at
    if incident.happened_at and incident.rule != "crash-loop":
        return incident.happened_at > parent.resolved_at + RECOVERY
    endpoint = facts.endpoints.get(incident.endpoint or "")
    return facts.now - parent.resolved_at > RECOVERY and not (endpoint and endpoint.row.state == State.STARTING)


def must_wait(incident: Incident, facts: Facts, silent: set[str | None]) -> bool:
    """Whether what would explain it, or what it would list, is about to be known. The wait is bounded."""
    waited = facts.now - incident.opened_at
    if incident.rule == NODE_SILENT and (node := facts.nodes.get(incident.node or "")):
        return waited < _LONGEST_WAIT and any(_is_unchecked(one, node) for one in facts.picture.replicas_on(node))
    if incident.rule not in (*EXITS, *OUTAGES):
        return False
    footing = _footing(incident, facts)
    for node in (facts.nodes[name] for name in footing.nodes - silent if name and name in facts.nodes):
        is_overdue = incident.rule in OUTAGES and node.last_seen is not None and node.last_seen < incident.began_at
        has_bad_card = bool(footing.gpus & _failed_cards(node))
        if (is_overdue or has_bad_card) and waited < node.longest_silence + facts.settings.pending + _LONGEST_WAIT:
            return True
    return False


def _is_unchecked(replica: ReplicaView, node: Node) -> bool:
    """It seemed well, but nothing has looked at it since the report that its node failed to send."""
    checked_at = replica.observation.checked_at
    if node.name not in _nodes_of(replica) or replica.row.state not in READY or not (checked_at and node.last_seen):
        return False
    return checked_at < node.last_seen + 1.5 * node.interval
