"""Whether watching an endpoint for longer could still change its state. It judges nothing itself."""

from endpoints.models import State
from endpoints.observations.observation import Observation
from endpoints.probe_policy import model_to_probe, why_not_checked
from endpoints.snapshot import EndpointView, ReplicaView
from endpoints.state.status import OUTAGE_STATES
from gpulse.clients.generation_probe import ProbeOutcome
from gpulse.clients.platforms.base import InstancePhase, QueueCounts

_FINAL_STATES = (*OUTAGE_STATES, State.SLEEPING, State.SATURATED)


def pending_reason(endpoint: EndpointView, first_queue: QueueCounts | None) -> str | None:
    """What its verdict still waits for, or None once it is settled. `first_queue` is from its first reading."""
    record = endpoint.row.platform
    if endpoint.row.spec.platform and record.tried_at is None:
        return f"{endpoint.platform_title} has not answered"
    if not record.error and _is_queue_undecided(endpoint, first_queue):
        return "requests are waiting, and none has finished"
    servers = [*endpoint.replicas, *filter(None, [endpoint.gateway])]
    for server in servers:
        if doubt := _replica_pending_reason(server):
            return f"{server.row.key}: {doubt}" if len(servers) > 1 else doubt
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
    seen, instance = server.observation, server.instance
    if seen.silent_since and server.row.state == State.SATURATED:  # which it is only until that has lasted
        return "it takes connections, and does not answer"
    if server.row.state in (*_FINAL_STATES, State.DEGRADED):
        return None
    if instance and instance.phase is InstancePhase.BLOCKED:
        return instance.reason or "it cannot begin to start"
    if why_not_checked(server.row):
        return None
    if seen.checked_at is None:
        return "it has not answered"
    if not seen.is_answering:
        return None
    if model_to_probe(server.row) and (doubt := _probe_pending_reason(seen)):
        return doubt
    # A gateway's counters are those of one replica after another.
    return (
        "it has work, and no token counter has moved"
        if not server.row.is_gateway and _has_work_without_progress(seen)
        else None
    )


def _probe_pending_reason(seen: Observation) -> str | None:
    if seen.last_probe is None:
        return "our probe has had no text"
    if needs_second_probe(seen):
        return f"our probe failed: {seen.last_probe.result.flaw or seen.last_probe.result.detail}"
    if seen.last_probe.result.outcome != ProbeOutcome.UNANSWERED:
        return None
    is_busy = any(progress.moved_at > seen.last_probe.at for progress in seen.progress.values())
    return None if is_busy else "our probe has had no text"


def needs_second_probe(seen: Observation) -> bool:
    """One failure or flaw makes no state, and neither does a probe that cannot connect while the checks can."""
    if seen.flawed and not seen.lasting_flaw:
        return True
    outcomes = [probe.result.outcome for probe in seen.probes[-2:]]
    return (
        outcomes[-1:] in ([ProbeOutcome.FAILED], [ProbeOutcome.UNREACHABLE]) and outcomes != [ProbeOutcome.FAILED] * 2
    )


def _has_work_without_progress(seen: Observation) -> bool:
    """Whether some scheduler has work and has shown no progress. Our own answer vouches for a sole scheduler only."""
    loads = seen.current_metrics.loads if seen.current_metrics else {}
    if len(loads) == 1 and seen.last_probe and seen.last_probe.result.outcome == ProbeOutcome.ANSWERED:
        return False
    counted = [seen.progress[name] for name, load in loads.items() if any(n is not None for n in load.progress)]
    return any(progress.work_since and progress.moved_at <= progress.work_since for progress in counted)
