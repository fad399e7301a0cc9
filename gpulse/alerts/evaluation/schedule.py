"""Chooses which nodes and endpoints the next evaluation pass covers.

It picks those that have changed, those with an open or pending alert, and those that have not been evaluated for a
while. This state is only a cache: a new process treats everything as changed, and evaluates the whole fleet.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from endpoints.snapshot import EndpointView, FleetSnapshot, ReplicaView
from fleet.ingest.availability import ingest_heartbeat_for
from fleet.models import Node
from gpulse.alerts.evaluation.report_fingerprint import ReportFingerprint, fingerprint_of
from gpulse.alerts.evaluation.scope import SubjectOwner
from gpulse.alerts.settings import AlertSettings
from gpulse.core.models import Heartbeat

# The longest time between two evaluations of a quiet node, a quiet endpoint, and one with an open or pending alert.
QUIET_NODE_SECONDS = 120
QUIET_ENDPOINT_SECONDS = 15
ALERTING_SECONDS = 10
MAX_PER_PASS = 250  # nodes, and as many endpoints, so that a pass stays short; the most overdue go first
_CHANGED = float("-inf")


@dataclass(slots=True)
class _ScheduleEntry:
    marks: object = None  # the row versions and values that were last compared
    due_at: float = _CHANGED
    evaluated_at: float = _CHANGED

    def compare(self, marks: object) -> bool:
        if marks == self.marks:
            return False
        self.marks, self.due_at = marks, _CHANGED
        return True


@dataclass(slots=True)
class _NodeEntry(_ScheduleEntry):
    row: Node | None = None
    live_until: float = 0
    own: object = None
    fingerprint: ReportFingerprint = field(default_factory=lambda: ReportFingerprint([], []))


@dataclass(slots=True)
class _EndpointEntry(_ScheduleEntry):
    endpoint_state: object = None  # the part of the endpoint's state that rules about engines depend on
    nodes: frozenset[int] = frozenset()


class EvaluationSchedule:
    def __init__(self) -> None:
        self._nodes: dict[int, _NodeEntry] = {}
        self._endpoints: dict[int, _EndpointEntry] = {}
        self._settings: AlertSettings | None = None
        self._now = 0.0
        self.has_lost_owners = True

    def note(
        self,
        snapshot: FleetSnapshot,
        settings: AlertSettings,
        heartbeats: Mapping[str, Heartbeat],
        events: Mapping[int, int],
    ) -> None:
        """Mark as due whatever has changed since the last call.

        `events` maps each node's id to its newest event's id.
        """
        if settings != self._settings or snapshot.now.timestamp() < self._now:
            self._nodes, self._endpoints, self.has_lost_owners = {}, {}, True
        self._settings, self._now = settings, snapshot.now.timestamp()
        self._forget_all_but(snapshot)
        stamps, ended = defaultdict(list), set()
        for engine in snapshot.engines:
            stamps[engine.node_id].append(engine.row_version)
            if engine.ended_at and snapshot.now - engine.ended_at < settings.stable_after:
                ended.add(engine.node_id)
        changed = []
        for node in snapshot.nodes:
            entry = self._nodes.get(node.id) or self._nodes.setdefault(node.id, _NodeEntry())
            has_changed = entry.row is not node and _read_report(entry, node)
            is_silent = None if self._now <= entry.live_until else _has_missed_reports(node, heartbeats)
            if (
                entry.compare((entry.own, node.gpu_rows, stamps.get(node.id), events.get(node.id), is_silent))
                or has_changed
            ):
                entry.due_at = _CHANGED
                changed.append(node)
            elif node.id in ended:  # an engine has just exited, and the verdict on that can change with time alone
                entry.due_at = min(entry.due_at, entry.evaluated_at + ALERTING_SECONDS)
        for view in snapshot.endpoints:
            of_endpoint = self._endpoints.get(view.row.id) or self._endpoints.setdefault(view.row.id, _EndpointEntry())
            servers = [
                (server.row.row_version, [launch.row_version for launch in server.launches]) for server in view.servers
            ]
            of_endpoint.compare((view.row.row_version, servers))
        for node in changed:
            for replica in snapshot.replicas_on(node):
                self._endpoints[replica.endpoint.row.id].due_at = _CHANGED

    def due_endpoints(self, snapshot: FleetSnapshot, most: int) -> list[EndpointView]:
        wanted = self._due(self._endpoints, most)
        return [view for view in snapshot.endpoints if view.row.id in wanted]

    def due_part(self, snapshot: FleetSnapshot, endpoints: list[EndpointView], most: int) -> FleetSnapshot:
        """Return the part of the fleet to evaluate: these endpoints, and the nodes that are due.

        Call it after the endpoints' states are refreshed, since a changed state makes the nodes under that endpoint
        due.
        """
        for view in endpoints:
            entry, endpoint_state = (
                self._endpoints[view.row.id],
                [_state_seen_by_engine_rules(server) for server in view.servers],
            )
            nodes = frozenset(node.id for replica in view.servers for node in replica.nodes)
            if (endpoint_state, nodes) != (entry.endpoint_state, entry.nodes):
                self._disturb(entry.nodes | nodes)
                entry.endpoint_state, entry.nodes = endpoint_state, nodes
        node_ids, endpoint_ids = self._due(self._nodes, most), {view.row.id for view in endpoints}
        _add_colocated(snapshot, node_ids, endpoint_ids)
        return snapshot.subset(
            nodes=[node for node in snapshot.nodes if node.id in node_ids],
            endpoints=[view for view in snapshot.endpoints if view.row.id in endpoint_ids],
        )

    def mark_evaluated(
        self,
        part: FleetSnapshot,
        active_subjects: Mapping[str, datetime | None],
        owner_of: Callable[[str], SubjectOwner | None],
    ) -> None:
        """Schedule the next evaluation of everything in `part`. Call it after the pass has committed.

        `active_subjects` maps each subject with an open or pending alert to the time at which a pending alert may fire.
        """
        for node in part.nodes:
            entry = self._nodes[node.id]
            # Spread nodes over the interval by id. Otherwise nodes that enrolled together would always be due together.
            entry.evaluated_at, entry.due_at = (
                self._now,
                self._now + QUIET_NODE_SECONDS - (self._now - node.id) % QUIET_NODE_SECONDS,
            )
        for view in part.endpoints:
            of_endpoint = self._endpoints[view.row.id]
            of_endpoint.evaluated_at, of_endpoint.due_at = self._now, self._now + QUIET_ENDPOINT_SECONDS
        for subject, ripe_at in active_subjects.items():
            if owner := owner_of(subject):
                owner_entry: _ScheduleEntry = (self._nodes if owner[0] == "node" else self._endpoints)[owner[1]]
                owner_entry.due_at = min(
                    owner_entry.due_at,
                    owner_entry.evaluated_at + ALERTING_SECONDS,
                    ripe_at.timestamp() if ripe_at else owner_entry.due_at,
                )
        self.has_lost_owners = False

    def _due(self, entries: Mapping[int, _ScheduleEntry], most: int) -> set[int]:
        due = [pk for pk, entry in entries.items() if entry.due_at <= self._now + 0.001]
        return set(heapq.nsmallest(most, due, key=lambda pk: entries[pk].evaluated_at))

    def _disturb(self, node_ids: Iterable[int]) -> None:
        for pk in node_ids:
            if entry := self._nodes.get(pk):
                entry.due_at = _CHANGED

    def _forget_all_but(self, snapshot: FleetSnapshot) -> None:
        for pk in self._nodes.keys() - {node.id for node in snapshot.nodes}:
            del self._nodes[pk]
            self.has_lost_owners = True
        for pk in self._endpoints.keys() - {view.row.id for view in snapshot.endpoints}:
            self._disturb(self._endpoints.pop(pk).nodes)
            self.has_lost_owners = True


def _read_report(entry: _NodeEntry, node: Node) -> bool:
    """Take the fingerprint of the node's newest report, and return whether it differs from the last one evaluated."""
    entry.row, fingerprint = node, fingerprint_of(node.report)
    entry.live_until = (node.last_seen + node.report_timeout).timestamp() if node.last_seen else 0
    key = (node.key_revoked_at, node.rival_digest, node.rival_approved)
    entry.own = (node.name, node.enrolled_at, node.contested_gpus, node.exporter_url, node.scrape_trouble, key)
    if has_changed := fingerprint.differ_from(entry.fingerprint):
        entry.fingerprint = fingerprint
    return has_changed


def _has_missed_reports(node: Node, heartbeats: Mapping[str, Heartbeat]) -> bool:
    return node.missed_its_reports(ingest_heartbeat_for(node, heartbeats))


def _state_seen_by_engine_rules(replica: ReplicaView) -> object:
    observation, metrics = replica.observation, replica.observation.metrics
    launches = [
        (launch.row_version, observation.metrics_at and observation.metrics_at > launch.started_at)
        for launch in replica.launches
    ]
    settings = metrics and (metrics.memory_utilization, metrics.kv_size_is_explicit, metrics.asleep)
    described = (replica.name, replica.endpoint.row.settings, replica.declared_launch, replica.endpoint.config_format)
    return (*described, replica.row.state, observation.identity, settings, launches)


def _add_colocated(snapshot: FleetSnapshot, node_ids: set[int], endpoint_ids: set[int]) -> None:
    """Add the nodes and endpoints that must be evaluated together with those already chosen.

    A replica that no agent has linked to a process is placed on a GPU only by its settings. Rules about that GPU need
    the replica and the node in the same pass.
    """
    bonds = [
        (replica.endpoint.row.id, node.id)
        for replica in snapshot.replicas
        if (replica.has_detached_workers if replica.launches else replica.named_node)
        for node in replica.nodes
    ]
    while loose := [bond for bond in bonds if (bond[0] in endpoint_ids) != (bond[1] in node_ids)]:
        endpoint_ids.update(endpoint for endpoint, _ in loose)
        node_ids.update(node for _, node in loose)
