"""Gathers what agents, platforms and probes know of each server's recent exits, counting each exit once."""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from endpoints.memory.gpu_occupancy import engine_subject, replica_subject
from endpoints.models import State
from endpoints.observations.observation import Restart
from endpoints.probe_policy import why_not_checked
from endpoints.snapshot import EndpointView, ReplicaView
from endpoints.state.planned_restarts import setup_of, what_differs
from endpoints.state.recovery import endpoint_serving_since, replica_serving_since
from endpoints.state.replica import CRASH_LOOP_EXITS
from endpoints.state.status import READY, WELL
from fleet.ingest.inventory import slot_of
from fleet.models import Engine, Node
from fleet.naming import describe_engine
from gpulse.alerts.rules.base import Facts
from gpulse.alerts.rules.exit_reasons import Exit
from gpulse.alerts.rules.lost_replicas import endpoint_subject
from gpulse.clients.platforms.base import Phase, Termination, Trouble
from gpulse.diagnosis.changes import Form
from gpulse.diagnosis.launch import Launch
from gpulse.protocol import report as schema
from gpulse.protocol.report import EngineExitEvent

_SAME_EXIT = timedelta(seconds=45)
# An exit is dated by its node's clock, so a check from just before it may seem to come after it.
_CLOCK_ERROR = timedelta(seconds=10)
_SUCCESSOR_WITHIN = 4  # times `pending`


@dataclass
class Server:
    """One slot on a node across its launches, a replica that only probes can see, or a platform's endpoint."""

    name: str
    node: Node | None
    replica: ReplicaView | None
    endpoint: EndpointView | None = None
    exits: list[Exit] = field(default_factory=list)  # within `stable_after`, oldest first
    looping: str = ""  # how we know that it is in a crash loop
    restarts: int = 0  # as its platform counts them
    trouble: Trouble | None = None  # where its platform has the whole story of its loop
    running: Engine | None = None  # its present launch, as an agent sees it

    @property
    def form(self) -> Form | None:
        return self.endpoint.form if self.endpoint else None

    @property
    def was_looping_when_last_read(self) -> bool:
        """Only a new reading of its platform can show that such a loop is over."""
        instances = self.endpoint.row.instances.values() if self.endpoint else ()
        return any(instance.phase is Phase.CRASH_LOOPING for instance in instances)

    def back_at(self, facts: Facts) -> datetime | None:
        """When it came back from its last exit. None until it is seen to have."""
        if self.looping or self.was_looping_when_last_read:
            return None
        if self.endpoint and self.replica is None:
            since = endpoint_serving_since(self.endpoint, facts.now)
            seen_at = self.endpoint.row.platform.read_at
        elif self.replica and not why_not_checked(self.replica.row):
            since, seen_at = replica_serving_since(self.replica, facts.now), self.replica.observation.checked_at
        elif self.running and self.running.details.listening is not False:
            since, seen_at = self.running.listening_since or self.running.started_at, facts.now
        else:
            return None
        exited_at = self.exits[-1].at if self.exits else None
        if since is None or exited_at is None:
            return since
        # Only a check made since gpulse learnt of the exit shows its successor, whatever the node's clock says.
        ends = [launch.ended_at for launch in self.replica.launches if launch.ended_at] if self.replica else []
        if seen_at is None or seen_at < max([exited_at, *ends]):
            return None
        if since >= exited_at:
            return since
        # Its state has not changed, so it was back before the next check.
        return seen_at if seen_at >= exited_at + _CLOCK_ERROR else None

    def is_stable(self, facts: Facts) -> bool:
        if self.exits:
            return False
        if self.endpoint and self.replica is None:
            return self.endpoint.row.state in WELL
        if self.replica is None or why_not_checked(self.replica.row):
            return self.node is None or self.node.is_live(facts.now)
        up_since = self.replica.observation.health_since
        is_up = self.replica.row.state in READY
        return is_up and up_since is not None and facts.now - up_since >= facts.settings.stable_after

    def is_out_of_loop(self, facts: Facts) -> bool:
        """A platform goes on calling it a loop between attempts. Otherwise only time shows that one is over."""
        if self.endpoint and self.replica is None:
            return self.endpoint.row.state in WELL and not (self.looping or self.was_looping_when_last_read)
        return self.is_stable(facts)


def servers(facts: Facts) -> dict[str, Server]:
    found = _seen_by_agents(facts)
    for subject, server in list(found.items()):
        if server.endpoint and server.endpoint.row.spec.platform:
            del found[subject]
    for endpoint in facts.picture.endpoints:
        if endpoint.row.spec.platform:
            found[endpoint_subject(endpoint)] = _on_platform(endpoint, facts)
            continue
        for replica in endpoint.replicas:
            server = found[replica_subject(replica)] = Server(replica.name, replica.node, replica, endpoint)
            for restart in replica.observation.restarts:
                if not _is_left_to_the_agent(replica, restart, facts):
                    server.exits.append(_seen_by_probes(replica, restart, facts))
    for server in found.values():
        ordered = sorted(server.exits, key=lambda exit: exit.at)
        server.exits = [exit for exit in ordered if facts.now - exit.at < facts.settings.stable_after]
        if server.looping:  # its back-off may be longer than our memory
            server.exits = server.exits or ordered[-1:]
        elif server.exits and _keeps_exiting(server):
            server.looping = "it exits as often as it is started"
    return found


def _keeps_exiting(server: Server) -> bool:
    if server.replica:
        return server.replica.row.state == State.CRASH_LOOPING
    never_ready = [exit for exit in server.exits if exit.event and not exit.event.was_ready]
    return server.endpoint is None and sum(not exit.why_deliberate for exit in never_ready) >= CRASH_LOOP_EXITS


def _seen_by_probes(replica: ReplicaView, restart: Restart, facts: Facts) -> Exit:
    seen = replica.observation
    after = next((later.setup_before for later in seen.restarts if later.at > restart.at), seen.setup)
    changed = what_differs(restart.setup_before, after)
    is_awaited = not changed and seen.identified_at is None and _may_get_successor(restart.at, facts)
    how = "its metrics showed a new process, or counters back at zero"
    last_seen_at = None if seen.gaps.unwatched(restart.after, restart.at) else restart.after
    return Exit(restart.at, how, changed=None if is_awaited else changed, last_seen_at=last_seen_at)


def _may_get_successor(ended_at: datetime, facts: Facts) -> bool:
    return facts.now - ended_at < _SUCCESSOR_WITHIN * facts.settings.pending


def _changed_since(ended: schema.Engine, at: datetime, launches: list[Engine], facts: Facts) -> list[str] | None:
    successor = next((one for one in launches if one.details.started_at > ended.started_at), None)
    if successor is None:
        return None if _may_get_successor(at, facts) else []
    return what_differs(setup_of(ended), setup_of(successor.details))


def _seen_by_agents(facts: Facts) -> dict[str, Server]:
    nodes = {node.pk: node for node in facts.picture.nodes}
    replicas = facts.picture.replicas_by_engine()
    found: dict[str, Server] = {}
    subjects: dict[tuple[int, str], str] = {}
    launches: dict[str, list[Engine]] = {}
    stopped = {(engine.node_id, engine.launch_id) for engine in facts.picture.engines if engine.was_stopped}
    for engine in facts.picture.engines:
        subject = subjects[engine.node_id, engine.launch_id] = engine_subject(engine.node_id, engine.slot)
        launches.setdefault(subject, []).append(engine)
        server = found.setdefault(subject, Server(describe_engine(engine.details), engine.node, None))
        server.running = None if engine.ended_at else engine
        if replica := replicas.get(engine.pk):
            server.name, server.replica, server.endpoint = replica.name, replica, replica.endpoint

    explained = set()
    for event in facts.exits:
        if isinstance(details := event.details, EngineExitEvent) and (node := nodes.get(event.node_id)):
            engine_details = details.engine
            explained.add(launch := (node.pk, engine_details.id))
            subject = subjects.get(launch) or engine_subject(node.pk, slot_of(engine_details))
            server = found.setdefault(subject, Server(describe_engine(engine_details), node, None))
            settings = Launch(None, engine_details.flags, engine_details.environment, engine_details.kind)
            if not details.stopped_on_purpose and launch not in stopped:
                changed = _changed_since(engine_details, event.at, _launches_of(server, launches.get(subject)), facts)
                server.exits.append(
                    Exit(event.at, _how(details), details, None, node, settings, engine_details.version, changed)
                )
    for engine in facts.picture.engines:
        launch = (engine.node_id, engine.launch_id)
        is_unexplained = launch not in explained and not engine.was_stopped
        if engine.ended_at and is_unexplained and _has_reported_since(engine.node, engine.ended_at):
            server = found[subjects[launch]]
            line = _launches_of(server, launches[subjects[launch]])
            changed = _changed_since(engine.details, engine.ended_at, line, facts)
            server.exits.append(Exit(engine.ended_at, f"{_process(engine.details.pid)} was gone", changed=changed))
    return found


def _launches_of(server: Server, in_its_slot: list[Engine] | None) -> list[Engine]:
    """A new container may have another address, and then only the replica ties it to the old one."""
    linked = server.replica.launches if server.replica else []
    return sorted({*(in_its_slot or []), *linked}, key=lambda engine: engine.started_at)


def _process(pid: int) -> str:
    """The pid is 0 where only a supervisor saw it."""
    return f"its process (pid {pid})" if pid else "its process"


def _how(event: EngineExitEvent) -> str:
    kind = "container" if event.supervisor == "docker" else "unit"
    where = f" in the {kind} {event.supervised_as}" if event.supervised_as else ""
    status = "" if event.exit_code is None else f" with status {event.exit_code}"
    return f"{_process(event.engine.pid)}{where} ended{status}"


def _on_platform(endpoint: EndpointView, facts: Facts) -> Server:
    """The platform knows which exits were meant. An agent only adds what it saw of the cards and the kernel."""
    snapshot, statuses = endpoint.row.platform.snapshot, facts.statuses_of(endpoint)
    looping = [(one, status) for one, status in statuses.replicas if status.state == State.CRASH_LOOPING]
    server = Server(endpoint.row.name, None, None, endpoint)
    if looping:
        server.looping = "; ".join(f"replica {one.row.key}: {status.reason}" for one, status in looping[:3])
        server.restarts = sum(one.instance.restarts or 0 for one, _ in looping if one.instance)
        server.node = looping[0][0].node
    elif statuses.endpoint.state == State.CRASH_LOOPING:
        server.looping, server.trouble = statuses.endpoint.reason, statuses.endpoint.trouble
    replicas = {replica.row.key: replica for replica in (*endpoint.retired, *endpoint.replicas)}
    terminations = snapshot.terminations if snapshot else []
    own = [one for one in terminations if any(one.instance == replica.row.key for replica, _ in looping)]
    server.exits = [_exit_of(one, replicas.get(one.instance), facts) for one in own or terminations]
    return server


def _exit_of(termination: Termination, replica: ReplicaView | None, facts: Facts) -> Exit:
    exit = Exit(termination.at, termination.how, termination=termination)
    if replica is None:
        return exit
    launches = {(launch.node_id, launch.launch_id) for launch in replica.launches}
    seen = (
        event.details
        for event in facts.exits
        if isinstance(event.details, EngineExitEvent)
        and (event.node_id, event.details.engine.id) in launches
        and abs(event.at - termination.at) < _SAME_EXIT
    )
    version = replica.instance.version if replica.instance else None
    return replace(
        exit, event=next(seen, None), node=replica.node, launch=replica.declared_launch or Launch(), version=version
    )


def _has_reported_since(node: Node, moment: datetime) -> bool:
    """Whether the agent has had time to send its evidence about what happened at that moment."""
    return node.last_seen is not None and node.last_seen > moment + 1.5 * node.interval


def _is_left_to_the_agent(replica: ReplicaView, restart: Restart, facts: Facts) -> bool:
    if not replica.launches:
        return False
    node = replica.launches[-1].node
    if node.enrolled_at > restart.after:  # another machine has taken over its address
        return True
    if node.is_live(facts.now) and not _has_reported_since(node, restart.at):
        return True
    return any(launch.ended_at and launch.ended_at >= restart.after - node.interval for launch in replica.launches)
