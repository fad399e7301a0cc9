"""Finds the engine process behind each replica's address. Where two fit equally well, it links neither."""

import ipaddress
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta

from django.db import transaction

from endpoints.linking.engine_index import EngineIndex
from endpoints.linking.node_names import NodesByName
from endpoints.models import Replica
from endpoints.snapshot import FleetSnapshot, ReplicaView
from fleet.models import Engine, Node
from gpulse.clients.addresses import as_ip, host_and_port, is_loopback
from gpulse.core.db.row_locks import lock_against_deletion

_KEPT_LAUNCHES = 10
_RELINK_ALL_EVERY = timedelta(seconds=30)  # which notices a node's new address
# vLLM's `process_start_time_seconds` and the agent's start time come from the same kernel counter, in hundredths of
# a second. Both add the boot time, which can shift by a second between two readings.
_SAME_START_SECONDS = 0.02
_NEAR_START_SECONDS = 1.5
# Every Docker host hands out these same addresses.
DOCKER_BRIDGE = ipaddress.ip_network("172.17.0.0/16")


class Linker:
    """Looks again at a replica when what is known of it changes, and at all of them when any engine does."""

    def __init__(self) -> None:
        self._clues: dict[int, tuple[int, int, object]] = {}
        self._engine_stamps, self._swept_at = 0, datetime.min.replace(tzinfo=UTC)

    def link(self, picture: FleetSnapshot) -> None:
        stamps = sum(engine.row_version for engine in picture.engines)
        is_sweep = stamps != self._engine_stamps or abs(picture.now - self._swept_at) >= _RELINK_ALL_EVERY
        earlier, clues, changed = {} if is_sweep else self._clues, {}, []
        for replica in picture.replicas:
            known = earlier.get(replica.row.id)
            if known is None or known[0] != replica.row.row_version or known[1] != replica.endpoint.row.row_version:
                found = _link_inputs(replica)
                if known is None or known[2] != found:
                    changed.append(replica)
                known = (replica.row.row_version, replica.endpoint.row.row_version, found)
            clues[replica.row.id] = known
        _link_replicas(picture, changed)
        self._clues, self._engine_stamps = clues, stamps
        self._swept_at = picture.now if is_sweep else self._swept_at


def _link_inputs(replica: ReplicaView) -> object:
    row, seen, members = replica.row, replica.observation, replica.instance and replica.instance.members
    started_at = seen.metrics and seen.metrics.process_started_at
    return (row.url, row.node_name, members, seen.addresses, seen.prober_boot_id, seen.identity, started_at)


def _link_replicas(picture: FleetSnapshot, replicas: list[ReplicaView]) -> None:
    if not replicas:
        return
    running = EngineIndex([engine for engine in picture.engines if engine.ended_at is None])
    nodes, unplaced = NodesByName.of(picture.nodes), []
    for replica in replicas:
        if members := _engines_of_members(replica, running, nodes):
            _link(replica, *members)
            continue
        if not replica.row.url:
            continue
        target = _ReplicaMatcher(replica)
        if target.is_confirmed(picture.now):
            continue
        on_port = (one for one in running.near(target.clues) if any(r.port == target.port for r in one.details.routes))
        if found := target.pick(list(filter(target.is_route_to, on_port))) or target.by_start_time(running):
            _link(replica, found)
        elif not (replica.engines or replica.instance):
            unplaced.append(target)
    taken = set(picture.replicas_by_engine()) if unplaced else set()
    for target in unplaced:
        if found := target.by_elimination([one for one in running.near(target.clues) if one.pk not in taken]):
            _link(target.replica, found)
            taken.add(found.pk)


def _engines_of_members(replica: ReplicaView, running: EngineIndex, nodes: NodesByName) -> list[Engine]:
    """A platform names the container or the process of each rank, which settles it."""
    found = []
    for member in replica.instance.members if replica.instance else []:
        node = nodes.of_member(member) if member.pid else None
        for engine in running.near([node.name if node else None, (member.container_id or "")[:12]]):
            container = engine.details.container_id
            is_inside = container and member.container_id and container[:12] == member.container_id[:12]
            if (is_inside or (engine.node == node and engine.details.pid == member.pid)) and engine not in found:
                found.append(engine)
    return found


def _link(replica: ReplicaView, *engines: Engine) -> None:
    if set(replica.engines) == set(engines):
        return
    ended = [launch for launch in replica.launches if launch.ended_at is not None]
    replica.launches = [*ended[-_KEPT_LAUNCHES:], *engines]
    with transaction.atomic():  # the node or the endpoint may have been removed since the snapshot was taken
        engine_ids = lock_against_deletion(Engine.objects.filter(pk__in=[launch.pk for launch in replica.launches]))
        if lock_against_deletion(Replica.objects.filter(pk=replica.row.pk)):
            replica.row.engines.set(engine_ids)


class _ReplicaMatcher:
    def __init__(self, replica: ReplicaView) -> None:
        self.replica = replica
        self.seen = replica.observation
        self.host, self.port = host_and_port(replica.row.url)
        self.addresses = {self.host, *self.seen.addresses}
        self.is_local = any(map(is_loopback, self.addresses))

    @property
    def clues(self) -> list[str | None]:
        """Whatever `is_on`, `is_route_to` and `by_elimination` could match."""
        last_node = self.replica.launches[-1].node.name if self.replica.launches else None
        machine = self.seen.prober_boot_id if self.is_local else None
        return [self.replica.row.node_name, last_node, machine, self.host.partition(".")[0], *self.addresses]

    def is_confirmed(self, now: datetime) -> bool:
        """The server vouches for the link that it has."""
        return any(
            self._started_within(engine, _SAME_START_SECONDS)
            and self.is_route_to(engine)
            and engine.node.is_live(now)
            and not engine.node.contested_gpus
            for engine in self.replica.engines
        )

    def is_on(self, node: Node) -> bool:
        if self.replica.row.node_name:
            return node.name == self.replica.row.node_name
        if node.report is None:
            return False
        if self.is_local:
            return self._shares_machine(node)
        names = {node.name.lower(), (node.report.host.hostname or "").lower()}
        is_named = self.host in names or (as_ip(self.host) is None and self.host.partition(".")[0] in names)
        return is_named or not self.addresses.isdisjoint(node.report.host.addresses)

    def _shares_machine(self, node: Node) -> bool:
        return bool(node.report and node.report.host.boot_id and node.report.host.boot_id == self.seen.prober_boot_id)

    def is_route_to(self, engine: Engine) -> bool:
        hosts = [route.host for route in engine.details.routes if route.port == self.port]
        if self.is_on(engine.node):
            trusts_name = bool(self.replica.row.node_name) and not engine.details.own_network
            return trusts_name or any(host is None or host in self.addresses for host in hosts)
        if self.replica.row.node_name or self.is_local:
            return False
        # A pod's address is unique in its cluster, and is none of its node's own.
        exact = [address for host in hosts if host in self.addresses and (address := as_ip(host or ""))]
        return any(address not in DOCKER_BRIDGE or self._shares_machine(engine.node) for address in exact)

    def by_start_time(self, running: EngineIndex) -> Engine | None:
        """Works through any port mapping or tunnel, since the server itself says when its process began."""
        named, started = self.replica.row.node_name, self.seen.metrics.process_started_at if self.seen.metrics else None
        engines = [] if started is None else running.started_around(started, _NEAR_START_SECONDS)
        near = [engine for engine in engines if self._started_within(engine, _NEAR_START_SECONDS)]
        return self.pick([
            engine
            for engine in near
            if self._serves_our_model(engine)
            and (self.is_on(engine.node) or (not named and self._started_within(engine, _SAME_START_SECONDS)))
        ])  # fmt: skip

    def by_elimination(self, free: Sequence[Engine]) -> Engine | None:
        if self.replica.launches:
            last = self.replica.launches[-1]
            alike = [engine for engine in free if _is_successor(engine, last)]
            return self.pick([engine for engine in alike if engine.slot == last.slot] or alike)
        identity = self.seen.identity
        return self.pick([
            engine
            for engine in free
            if identity is not None
            and identity.engine == engine.details.kind
            and self.is_on(engine.node)
            and self._serves_our_model(engine)
            # On the node's own network its port would have matched, unless the user knows of a proxy in between.
            and (engine.details.own_network or self.replica.row.node_name)
        ])  # fmt: skip

    def pick(self, engines: Sequence[Engine]) -> Engine | None:
        tests: list[Callable[[Engine], bool]] = [
            lambda engine: self._started_within(engine, _SAME_START_SECONDS),
            self._serves_our_model,
            lambda engine: bool(engine.details.listening),
            lambda engine: any(gpu.uuid in engine.gpu_uuids for gpu in engine.node.known_gpus),
        ]
        # The last two tests only choose between one server's old and new process, or two agents that see it.
        one_server = len({(engine.node.report.host.boot_id, engine.slot) for engine in engines if engine.node.report})
        for test in tests if one_server == 1 else tests[:2]:
            engines = [engine for engine in engines if test(engine)] or engines
        return engines[0] if len({engine.launch_id for engine in engines}) == 1 else None

    def _started_within(self, engine: Engine, seconds: float) -> bool:
        started = self.seen.metrics.process_started_at if self.seen.metrics else None
        return started is not None and abs(started - engine.details.started_at) <= seconds

    def _serves_our_model(self, engine: Engine) -> bool:
        ours, its = self.seen.identity.models if self.seen.identity else [], engine.launch.served_names
        return not ours or not its or not set(ours).isdisjoint(its)


def _is_successor(engine: Engine, last: Engine) -> bool:
    if engine.node_id != last.node_id or engine.started_at <= last.started_at:
        return False
    same_container_settings = (engine.details.model, engine.details.port) == (last.details.model, last.details.port)
    return engine.slot == last.slot or (engine.details.own_network and same_container_settings)
