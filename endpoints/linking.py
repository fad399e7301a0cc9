"""Finds the engine process behind each replica's address. Where two fit equally well, it links neither."""

import ipaddress
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime

from clients.addresses import as_ip, host_and_port, is_loopback
from endpoints.picture import Picture, ReplicaView, node_of
from fleet.models import Engine, Node

_KEPT_LAUNCHES = 10
# vLLM's `process_start_time_seconds` and the agent's start time come from the same kernel counter, in hundredths of
# a second. Both add the boot time, which can shift by a second between two readings.
_SAME_START_SECONDS = 0.02
_NEAR_START_SECONDS = 1.5
# Every Docker host hands out these same addresses.
DOCKER_BRIDGE = ipaddress.ip_network("172.17.0.0/16")


def link_replicas(picture: Picture) -> None:
    running = [engine for engine in picture.engines if engine.ended_at is None]
    by_port = defaultdict(list)
    for engine in running:
        for port in {route.port for route in engine.details.routes}:
            by_port[port].append(engine)
    unplaced = []
    for replica in picture.replicas:
        if members := _engines_of_members(replica, running, picture):
            _link(replica, *members)
            continue
        if not replica.row.url:
            continue
        target = _Target(replica)
        if target.is_confirmed(picture.now):
            continue
        routed = [engine for engine in by_port[target.port] if target.is_route_to(engine)]
        if found := target.pick(routed) or target.by_start_time(running):
            _link(replica, found)
        elif not (replica.engines or replica.instance):
            unplaced.append(target)
    taken = picture.replicas_by_engine()
    free = [engine for engine in running if engine.pk not in taken]
    for target in unplaced:
        if found := target.by_elimination(free):
            _link(target.replica, found)
            free.remove(found)


def _engines_of_members(replica: ReplicaView, running: Sequence[Engine], picture: Picture) -> list[Engine]:
    """A platform names the container or the process of each rank, which settles it."""
    found = []
    for member in replica.instance.members if replica.instance else []:
        node = node_of(member, {node.name: node for node in picture.nodes}) if member.pid else None
        for engine in running:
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
    replica.row.engines.set(replica.launches)


class _Target:
    def __init__(self, replica: ReplicaView) -> None:
        self.replica = replica
        self.seen = replica.observation
        self.host, self.port = host_and_port(replica.row.url)
        self.addresses = {self.host, *self.seen.addresses}
        self.is_local = any(map(is_loopback, self.addresses))

    def is_confirmed(self, now: datetime) -> bool:
        """The server vouches for the link that it has, so the whole fleet need not be searched at every tick."""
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

    def by_start_time(self, engines: Sequence[Engine]) -> Engine | None:
        """Works through any port mapping or tunnel, since the server itself says when its process began."""
        named = self.replica.row.node_name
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
            alike = [engine for engine in free if _succeeds(engine, last)]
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
            lambda engine: any(gpu.uuid in engine.gpu_uuids for gpu in engine.node.cards),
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


def _succeeds(engine: Engine, last: Engine) -> bool:
    if engine.node_id != last.node_id or engine.started_at <= last.started_at:
        return False
    same_container_settings = (engine.details.model, engine.details.port) == (last.details.model, last.details.port)
    return engine.slot == last.slot or (engine.details.own_network and same_container_settings)
