"""Chooses what a pass of the rules looks at: whatever has changed, is in trouble, or has not been seen for a while.

It remembers only what it may forget. A new process finds everything changed, and so judges the whole fleet.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from endpoints.snapshot import EndpointView, Picture, ReplicaView
from fleet.ingest.listening import listening_to
from fleet.models import Node
from gpulse.alerts.evaluation.scope import Owner
from gpulse.alerts.evaluation.signs import Signs, signs_of
from gpulse.alerts.settings import AlertSettings
from gpulse.core.models import Heartbeat
from gpulse.core.runtime.right_of_way import giving_way

# The longest time between two looks, in seconds.
QUIET_NODE, QUIET_ENDPOINT, TROUBLED = 120, 15, 10
MOST_A_PASS = 250  # of each kind, so that a pass stays short. Those that have waited longest go first
_CHANGED = float("-inf")


@dataclass(slots=True)
class _Entry:
    marks: object = None  # what its rows last looked like
    due_at: float = _CHANGED
    judged_at: float = _CHANGED

    def compare(self, marks: object) -> bool:
        if marks == self.marks:
            return False
        self.marks, self.due_at = marks, _CHANGED
        return True


@dataclass(slots=True)
class _NodeEntry(_Entry):
    row: Node | None = None
    live_until: float = 0
    own: object = None
    signs: Signs = field(default_factory=lambda: Signs([], []))


@dataclass(slots=True)
class _EndpointEntry(_Entry):
    bearing: object = None  # what the rules about its engines can see of it
    nodes: frozenset[int] = frozenset()


class Agenda:
    def __init__(self) -> None:
        self._nodes: dict[int, _NodeEntry] = {}
        self._endpoints: dict[int, _EndpointEntry] = {}
        self._settings: AlertSettings | None = None
        self._now = 0.0
        self.has_lost_owners = True

    def note(
        self, picture: Picture, settings: AlertSettings, heartbeats: Mapping[str, Heartbeat], events: Mapping[int, int]
    ) -> None:
        """`events` is the id of each node's newest."""
        if settings != self._settings or picture.now.timestamp() < self._now:
            self._nodes, self._endpoints, self.has_lost_owners = {}, {}, True
        self._settings, self._now = settings, picture.now.timestamp()
        self._forget_all_but(picture)
        stamps, ended = defaultdict(list), set()
        for engine in picture.engines:
            stamps[engine.node_id].append(engine.row_version)
            if engine.ended_at and picture.now - engine.ended_at < settings.stable_after:
                ended.add(engine.node_id)
        changed = []
        for node in giving_way(picture.nodes):
            entry = self._nodes.get(node.id) or self._nodes.setdefault(node.id, _NodeEntry())
            is_news = entry.row is not node and _read_report(entry, node)
            is_silent = None if self._now <= entry.live_until else _has_missed_reports(node, heartbeats)
            if (
                entry.compare((entry.own, node.card_rows, stamps.get(node.id), events.get(node.id), is_silent))
                or is_news
            ):
                entry.due_at = _CHANGED
                changed.append(node)
            elif node.id in ended:  # what is said of an exit depends on how long ago it was
                entry.due_at = min(entry.due_at, entry.judged_at + TROUBLED)
        for view in picture.endpoints:
            of_endpoint = self._endpoints.get(view.row.id) or self._endpoints.setdefault(view.row.id, _EndpointEntry())
            servers = [(one.row.row_version, [launch.row_version for launch in one.launches]) for one in view.servers]
            of_endpoint.compare((view.row.row_version, servers))
        for node in changed:
            for replica in picture.replicas_on(node):
                self._endpoints[replica.endpoint.row.id].due_at = _CHANGED

    def due_endpoints(self, picture: Picture, most: int) -> list[EndpointView]:
        wanted = self._due(self._endpoints, most)
        return [view for view in picture.endpoints if view.row.id in wanted]

    def due_part(self, picture: Picture, endpoints: list[EndpointView], most: int) -> Picture:
        """Once the states of those endpoints are up to date, since their engines are judged by them."""
        for view in endpoints:
            entry, bearing = self._endpoints[view.row.id], [_bearing(one) for one in view.servers]
            nodes = frozenset(node.id for replica in view.servers for node in replica.nodes)
            if (bearing, nodes) != (entry.bearing, entry.nodes):
                self._disturb(entry.nodes | nodes)
                entry.bearing, entry.nodes = bearing, nodes
        node_ids, endpoint_ids = self._due(self._nodes, most), {view.row.id for view in endpoints}
        _add_bonded(picture, node_ids, endpoint_ids)
        return picture.part(
            nodes=[node for node in picture.nodes if node.id in node_ids],
            endpoints=[view for view in picture.endpoints if view.row.id in endpoint_ids],
        )

    def tick_off(
        self, part: Picture, troubles: Mapping[str, datetime | None], owner_of: Callable[[str], Owner | None]
    ) -> None:
        """After the commit. `troubles` has each open or suspected subject, with the time when a suspicion is ripe."""
        for node in part.nodes:
            entry = self._nodes[node.id]
            # Each node has its own second in the round, or those that were first seen together would stay together.
            entry.judged_at, entry.due_at = self._now, self._now + QUIET_NODE - (self._now - node.id) % QUIET_NODE
        for view in part.endpoints:
            of_endpoint = self._endpoints[view.row.id]
            of_endpoint.judged_at, of_endpoint.due_at = self._now, self._now + QUIET_ENDPOINT
        for subject, ripe_at in troubles.items():
            if owner := owner_of(subject):
                one: _Entry = (self._nodes if owner[0] == "node" else self._endpoints)[owner[1]]
                one.due_at = min(one.due_at, one.judged_at + TROUBLED, ripe_at.timestamp() if ripe_at else one.due_at)
        self.has_lost_owners = False

    def _due(self, entries: Mapping[int, _Entry], most: int) -> set[int]:
        due = [pk for pk, entry in entries.items() if entry.due_at <= self._now + 0.001]
        return set(heapq.nsmallest(most, due, key=lambda pk: entries[pk].judged_at))

    def _disturb(self, node_ids: Iterable[int]) -> None:
        for pk in node_ids:
            if entry := self._nodes.get(pk):
                entry.due_at = _CHANGED

    def _forget_all_but(self, picture: Picture) -> None:
        for pk in self._nodes.keys() - {node.id for node in picture.nodes}:
            del self._nodes[pk]
            self.has_lost_owners = True
        for pk in self._endpoints.keys() - {view.row.id for view in picture.endpoints}:
            self._disturb(self._endpoints.pop(pk).nodes)
            self.has_lost_owners = True


def _read_report(entry: _NodeEntry, node: Node) -> bool:
    """Whether it shows anything new."""
    entry.row, signs = node, signs_of(node.report)
    entry.live_until = (node.last_seen + node.longest_silence).timestamp() if node.last_seen else 0
    key = (node.key_revoked_at, node.rival_digest, node.rival_approved)
    entry.own = (node.name, node.enrolled_at, node.contested_gpus, node.exporter_url, node.scrape_trouble, key)
    if is_news := signs.differ_from(entry.signs):
        entry.signs = signs
    return is_news


def _has_missed_reports(node: Node, heartbeats: Mapping[str, Heartbeat]) -> bool:
    return node.missed_its_reports(listening_to(node, heartbeats))


def _bearing(replica: ReplicaView) -> object:
    seen, metrics = replica.observation, replica.observation.metrics
    launches = [(one.row_version, seen.metrics_at and seen.metrics_at > one.started_at) for one in replica.launches]
    settings = metrics and (metrics.memory_utilization, metrics.kv_size_is_explicit, metrics.asleep)
    described = (replica.name, replica.endpoint.row.settings, replica.declared_launch, replica.endpoint.form)
    return (*described, replica.row.state, seen.identity, settings, launches)


def _add_bonded(picture: Picture, node_ids: set[int], endpoint_ids: set[int]) -> None:
    """A replica that only its settings put on a card is judged together with all else on that card."""
    bonds = [
        (replica.endpoint.row.id, node.id)
        for replica in picture.replicas
        if (replica.has_workers_apart if replica.launches else replica.named_node)
        for node in replica.nodes
    ]
    while loose := [bond for bond in bonds if (bond[0] in endpoint_ids) != (bond[1] in node_ids)]:
        endpoint_ids.update(endpoint for endpoint, _ in loose)
        node_ids.update(node for _, node in loose)
