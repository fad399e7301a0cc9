"""Decides whether `gpulse check` must keep waiting, because more monitoring could still change an endpoint's state."""

from endpoints.models import State
from endpoints.observations.observation import Observation
from endpoints.probe_policy import model_to_probe, why_not_checked
from endpoints.snapshot import EndpointView, ReplicaView
from endpoints.state.status import OUTAGE_STATES
from gpulse.clients.generation_probe import ProbeOutcome
from gpulse.clients.platforms.base import InstancePhase, QueueCounts

_FINAL_STATES = (*OUTAGE_STATES, State.SLEEPING, State.SATURATED)


def pending_reason(endpoint: EndpointView, first_queue: QueueCounts | None) -> str | None:
    """Return what the endpoint's state is still waiting for, or None if the state is final.

    `first_queue` holds the platform's queue counts at the first poll.
    """
    record = endpoint.row.platform
    if endpoint.row.spec.platform and record.tried_at is None:
        return f"{endpoint.platform_title} has not responded"
    if not record.error and _is_queue_undecided(endpoint, first_queue):
        return "requests are waiting, and none has finished"
    servers = [*endpoint.replicas, *filter(None, [endpoint.gateway])]
    for server in servers:
        if reason := _replica_pending_reason(server):
            return f"{server.row.key}: {reason}" if len(servers) > 1 else reason
    return None


def _is_queue_undecided(endpoint: EndpointView, first: QueueCounts | None) -> bool:
    record, timing = endpoint.row.platform, endpoint.timing
    queue = record.snapshot.queue if record.snapshot else None
    if not (queue and first and queue.waiting and record.read_at and record.watched_since):
        return False
    has_moved = (queue.completed or 0) > (first.completed or 0)
    is_long_enough = record.read_at - record.watched_since > timing.stuck_after + timing.interval
    return not (endpoint.row.state in _FINAL_STATES or has_moved or is_long_enough)


def _replica_pending_reason(server: ReplicaView) -> str | None:
    observation, instance = server.observation, server.instance
    # A replica that times out is saturated only at first. If the timeouts last, it becomes stuck or down.
    if observation.silent_since and server.row.state == State.SATURATED:
        return "it accepts connections, but does not respond"
    if server.row.state in (*_FINAL_STATES, State.DEGRADED):
        return None
    if instance and instance.phase is InstancePhase.BLOCKED:
        return instance.reason or "it cannot begin to start"
    if why_not_checked(server.row):
        return None
    if observation.checked_at is None:
        return "it has not responded"
    if not observation.is_answering:
        return None
    if model_to_probe(server.row) and (reason := _probe_pending_reason(observation)):
        return reason
    # Skip a gateway, whose counters come from a different replica at each scrape.
    return (
        "it has work, and no token counter has moved"
        if not server.row.is_gateway and _has_work_without_progress(observation)
        else None
    )


def _probe_pending_reason(observation: Observation) -> str | None:
    if observation.last_probe is None:
        return "the generation probe has received no token"
    if needs_second_probe(observation):
        return (
            f"the generation probe failed: {observation.last_probe.result.flaw or observation.last_probe.result.detail}"
        )
    if observation.last_probe.result.outcome != ProbeOutcome.UNANSWERED:
        return None
    is_busy = any(progress.moved_at > observation.last_probe.at for progress in observation.progress.values())
    return None if is_busy else "the generation probe has received no token"


def needs_second_probe(observation: Observation) -> bool:
    """Return whether the last generation probe must be repeated before the replica's state is final.

    The state does not change after only one failed probe or one flawed output, nor when a probe cannot connect while
    health checks can.
    """
    if observation.flawed and not observation.lasting_flaw:
        return True
    outcomes = [probe.result.outcome for probe in observation.probes[-2:]]
    return (
        outcomes[-1:] in ([ProbeOutcome.FAILED], [ProbeOutcome.UNREACHABLE]) and outcomes != [ProbeOutcome.FAILED] * 2
    )


def _has_work_without_progress(observation: Observation) -> bool:
    """Return whether one of the engine's schedulers has requests but shows no progress.

    A successful generation probe proves progress only if the engine has a single scheduler.
    """
    loads = observation.current_metrics.loads if observation.current_metrics else {}
    if len(loads) == 1 and observation.last_probe and observation.last_probe.result.outcome == ProbeOutcome.ANSWERED:
        return False
    counted = [
        observation.progress[name]
        for name, load in loads.items()
        if any(counter is not None for counter in load.progress)
    ]
    return any(progress.work_since and progress.moved_at <= progress.work_since for progress in counted)
