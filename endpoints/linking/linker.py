"""Finds the engine process behind each replica's URL. If two processes fit equally well, neither is linked."""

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
_RELINK_ALL_EVERY = timedelta(seconds=30)  # so that a node's new address is noticed
# vLLM's `process_start_time_seconds` and the agent's start time come from the same kernel counter, in hundredths of
# a second. Both add the boot time, which can shift by a second between two readings.
_SAME_START_SECONDS = 0.02
_NEAR_START_SECONDS = 1.5
# Every Docker host hands out these same addresses, so they do not identify a container across nodes.
DOCKER_BRIDGE = ipaddress.ip_network("172.17.0.0/16")


class Linker:
    """Links a replica again when its `_link_inputs` change, and links all replicas again when any engine changes."""

    def __init__(self) -> None:
        self._inputs: dict[int, tuple[int, int, object]] = {}  # by replica: two row versions, and the inputs
        self._engine_versions, self._relinked_all_at = 0, datetime.min.replace(tzinfo=UTC)

    def link(self, fleet: FleetSnapshot) -> None:
        engine_versions = sum(engine.row_version for engine in fleet.engines)
        relinks_all = (
            engine_versions != self._engine_versions or abs(fleet.now - self._relinked_all_at) >= _RELINK_ALL_EVERY
        )
        earlier, inputs, changed = {} if relinks_all else self._inputs, {}, []
        for replica in fleet.replicas:
            known = earlier.get(replica.row.id)
            if known is None or known[0] != replica.row.row_version or known[1] != replica.endpoint.row.row_version:
                current = _link_inputs(replica)
                if known is None or known[2] != current:
                    changed.append(replica)
                known = (replica.row.row_version, replica.endpoint.row.row_version, current)
            inputs[replica.row.id] = known
        _link_replicas(fleet, changed)
        self._inputs, self._engine_versions = inputs, engine_versions
        self._relinked_all_at = fleet.now if relinks_all else self._relinked_all_at


def _link_inputs(replica: ReplicaView) -> object:
    """Return everything about the replica that linking depends on."""
    row, observation, members = replica.row, replica.observation, replica.instance and replica.instance.members
    started_at = observation.metrics and observation.metrics.process_started_at
    return (
        row.url,
        row.node_name,
        members,
        observation.addresses,
        observation.prober_boot_id,
        observation.identity,
        started_at,
    )


def _link_replicas(fleet: FleetSnapshot, replicas: list[ReplicaView]) -> None:
    if not replicas:
        return
    running = EngineIndex([engine for engine in fleet.engines if engine.ended_at is None])
    nodes, unlinked = fleet.nodes_by_name, []
    for replica in replicas:
        if members := _engines_of_members(replica, running, nodes):
            _link(replica, *members)
            continue
        if not replica.row.url:
            continue
        matcher = _ReplicaMatcher(replica)
        if matcher.is_confirmed(fleet.now):
            continue
        on_port = (
            engine
            for engine in running.find(matcher.index_keys)
            if any(route.port == matcher.port for route in engine.details.routes)
        )
        if found := matcher.pick(list(filter(matcher.is_route_to, on_port))) or matcher.by_start_time(running):
            _link(replica, found)
        elif not (replica.engines or replica.instance):
            unlinked.append(matcher)
    # The snapshot's own index is cached, and so must not be built before linking is done.
    servers = (server for view in fleet.endpoints for server in view.servers) if unlinked else ()
    taken = {launch.pk for server in servers for launch in server.launches}
    for matcher in unlinked:
        if found := matcher.by_elimination(
            [engine for engine in running.find(matcher.index_keys) if engine.pk not in taken]
        ):
            _link(matcher.replica, found)
            taken.add(found.pk)


def _engines_of_members(replica: ReplicaView, running: EngineIndex, nodes: NodesByName) -> list[Engine]:
    """Return the engines whose container or process the platform names as one of the replica's ranks."""
    found = []
    for member in replica.instance.members if replica.instance else []:
        node = nodes.of_member(member) if member.pid else None
        for engine in running.find([node.name if node else None, (member.container_id or "")[:12]]):
            container = engine.details.container_id
            is_inside = container and member.container_id and container[:12] == member.container_id[:12]
            if (is_inside or (engine.node == node and engine.details.pid == member.pid)) and engine not in found:
                found.append(engine)
    return found


def _link(replica: ReplicaView, *engines: Engine) -> None:
    """Store these engines as the replica's running ones, and keep the links to its last few ended launches."""
    if set(replica.engines) == set(engines):
        return
    ended = [launch for launch in replica.launches if launch.ended_at is not None]
    replica.launches = [*ended[-_KEPT_LAUNCHES:], *engines]
    with transaction.atomic():  # the node or the endpoint may have been removed since the snapshot was taken
        engine_ids = lock_against_deletion(Engine.objects.filter(pk__in=[launch.pk for launch in replica.launches]))
        if lock_against_deletion(Replica.objects.filter(pk=replica.row.pk)):
            replica.row.engines.set(engine_ids)


class _ReplicaMatcher:
    """The ways to match one replica to an engine, from the strongest evidence to the weakest."""

    def __init__(self, replica: ReplicaView) -> None:
        self.replica = replica
        self.observation = replica.observation
        self.host, self.port = host_and_port(replica.row.url)
        self.addresses = {self.host, *self.observation.addresses}
        self.is_local = any(map(is_loopback, self.addresses))

    @property
    def index_keys(self) -> list[str | None]:
        """Return the `EngineIndex` keys of every engine that `is_on`, `is_route_to` or `by_elimination` could match."""
        last_node = self.replica.launches[-1].node.name if self.replica.launches else None
        machine = self.observation.prober_boot_id if self.is_local else None
        return [self.replica.row.node_name, last_node, machine, self.host.partition(".")[0], *self.addresses]

    def is_confirmed(self, now: datetime) -> bool:
        """Return whether the process start time in the replica's metrics confirms its existing link."""
        return any(
            self._started_within(engine, _SAME_START_SECONDS)
            and self.is_route_to(engine)
            and engine.node.is_live(now)
            and not engine.node.contested_gpus
            for engine in self.replica.engines
        )

    def is_on(self, node: Node) -> bool:
        """Return whether the replica's `node` setting, host name or address points at this node."""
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
        return bool(
            node.report and node.report.host.boot_id and node.report.host.boot_id == self.observation.prober_boot_id
        )

    def is_route_to(self, engine: Engine) -> bool:
        """Return whether the replica's host and port lead to this engine."""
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
        """Match by the process start time in the replica's metrics, which works through any port mapping or tunnel."""
        named = self.replica.row.node_name
        started = self.observation.metrics.process_started_at if self.observation.metrics else None
        engines = [] if started is None else running.started_around(started, _NEAR_START_SECONDS)
        near = [engine for engine in engines if self._started_within(engine, _NEAR_START_SECONDS)]
        return self.pick([
            engine
            for engine in near
            if self._serves_our_model(engine)
            and (self.is_on(engine.node) or (not named and self._started_within(engine, _SAME_START_SECONDS)))
        ])  # fmt: skip

    def by_elimination(self, free: Sequence[Engine]) -> Engine | None:
        """Match the replica to an unlinked engine, as a last resort.

        If the replica has had a launch, look for a restart of that launch. Otherwise look for the only engine on its
        node that serves its model.
        """
        if self.replica.launches:
            last = self.replica.launches[-1]
            alike = [engine for engine in free if _is_successor(engine, last)]
            return self.pick([engine for engine in alike if engine.slot == last.slot] or alike)
        identity = self.observation.identity
        return self.pick([
            engine
            for engine in free
            if identity is not None
            and identity.engine == engine.details.kind
            and self.is_on(engine.node)
            and self._serves_our_model(engine)
            # An engine on the host network would already have matched by port, so accept one here only if the `node`
            # setting is given, as it is for a replica behind a proxy.
            and (engine.details.own_network or self.replica.row.node_name)
        ])  # fmt: skip

    def pick(self, engines: Sequence[Engine]) -> Engine | None:
        """Narrow the candidates by each tie-breaker in turn. Return the one that is left, or None if several are."""
        tests: list[Callable[[Engine], bool]] = [
            lambda engine: self._started_within(engine, _SAME_START_SECONDS),
            self._serves_our_model,
            lambda engine: bool(engine.details.listening),
            lambda engine: any(gpu.uuid in engine.gpu_uuids for gpu in engine.node.known_gpus),
        ]
        # Use the last two tests only if all candidates are the same server: its old and new process, or one process
        # that two agents report.
        one_server = len({(engine.node.report.host.boot_id, engine.slot) for engine in engines if engine.node.report})
        for test in tests if one_server == 1 else tests[:2]:
            engines = [engine for engine in engines if test(engine)] or engines
        return engines[0] if len({engine.launch_id for engine in engines}) == 1 else None

    def _started_within(self, engine: Engine, seconds: float) -> bool:
        started = self.observation.metrics.process_started_at if self.observation.metrics else None
        return started is not None and abs(started - engine.details.started_at) <= seconds

    def _serves_our_model(self, engine: Engine) -> bool:
        listed = self.observation.identity.models if self.observation.identity else []
        launched = engine.launch.served_names
        return not listed or not launched or not set(listed).isdisjoint(launched)


def _is_successor(engine: Engine, last: Engine) -> bool:
    """Return whether `engine` is a later launch of the same server as `last`."""
    if engine.node_id != last.node_id or engine.started_at <= last.started_at:
        return False
    same_container_settings = (engine.details.model, engine.details.port) == (last.details.model, last.details.port)
    return engine.slot == last.slot or (engine.details.own_network and same_container_settings)
