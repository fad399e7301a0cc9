"""One state and one reason for a server that is probed. Pure functions of a Picture."""

from datetime import datetime, timedelta

from endpoints.models import State
from endpoints.observations.observation import Observation, ProbeResult
from endpoints.probe_policy import why_no_generation, why_not_checked
from endpoints.snapshot import ReplicaView
from endpoints.state.impact import ended_since_healthy, stopped_answering_at, unplanned_restart_since
from endpoints.state.planned_restarts import crashes_among
from endpoints.state.stall import PREFILL_ALLOWANCE, UTILIZATION_PERCENT, Stall, find_stall, is_saturated
from endpoints.state.status import Status, UnknownCause
from gpulse.clients.engines.openai import OpenAiCompatible
from gpulse.clients.engines.plain import PlainHttp
from gpulse.clients.generation_probe import ProbeOutcome
from gpulse.clients.health_check import Health
from gpulse.clients.http import Fault
from gpulse.clients.output_checks import OutputFlaw
from gpulse.common.durations import describe_duration

CRASH_LOOP_EXITS = 3
_CRASH_LOOP_WINDOW = timedelta(minutes=15)
_FAILED_PROBES_FOR_DOWN = 2
_MAX_CHECK_DURATION = timedelta(seconds=40)
_INTERVALS_STILL_DOWN = 2.5
UNVERIFIED = "generation is unverified"
_FLAWS = {
    OutputFlaw.WRONG_ANSWER: "giving a wrong answer to our probe",
    OutputFlaw.DEGENERATE: "giving degenerate output",
}


def replica_status(replica: ReplicaView, now: datetime) -> Status:
    seen, timing = replica.observation, replica.endpoint.timing
    if reason := why_not_checked(replica.row):
        return Status(State.UNKNOWN, reason)
    if seen.checked_at is None:
        return Status(State.UNKNOWN, "not checked yet")
    if now - seen.checked_at > 2 * timing.interval + _MAX_CHECK_DURATION:
        return Status(
            State.UNKNOWN, "gpulse has not checked it lately", UnknownCause.NOT_CHECKED, since=seen.checked_at
        )
    if seen.health == Health.OFFLINE:
        return _inconclusive(replica, UnknownCause.NO_ROUTE, now)
    if seen.silent_since:
        return _unresponsive(replica)
    if not seen.is_answering:
        return _not_answering(replica, now)
    if seen.current_metrics and seen.current_metrics.asleep:
        return Status(State.SLEEPING, "the engine is in sleep mode")
    if stall := find_stall(seen, timing.stuck_after):
        return _stalled(replica, stall, now)

    recent = [probe.result for probe in seen.probes[-_FAILED_PROBES_FOR_DOWN:]]
    failing = (
        sum(_has_failed(probe, seen) for probe in seen.probes[-_FAILED_PROBES_FOR_DOWN:]) == _FAILED_PROBES_FOR_DOWN
    )
    if not failing and (flawed := seen.lasting_flaw) and (flaw := flawed.result.flaw):
        return Status(State.DEGRADED, f'{_FLAWS[flaw]}: "{flawed.result.excerpt}"', flaw, since=seen.flawed[0].at)
    if is_saturated(seen, timing.stuck_after):
        return Status(State.SATURATED, "requests keep waiting, but tokens are flowing")
    if failing and _has_moved_since(seen, seen.probes[-_FAILED_PROBES_FOR_DOWN].at):
        return Status(State.SERVING, f"tokens are flowing, but our probe fails: {recent[-1].detail}")
    if failing:
        reason, since = (
            f"it answers, but generating fails: {recent[-1].detail}",
            seen.probes[-_FAILED_PROBES_FOR_DOWN].at,
        )
        return Status(State.DOWN, reason, "generation-fails", since=since)
    if seen.health == Health.UNCLEAR and not (recent and recent[-1].outcome == ProbeOutcome.ANSWERED):
        return _inconclusive(replica, UnknownCause.HEALTH_UNCLEAR, now)
    return _serving(replica)


def _has_failed(probe: ProbeResult, seen: Observation) -> bool:
    """A dropped connection counts if the health checks passed all the while. Otherwise they tell the story."""
    if probe.result.outcome == ProbeOutcome.UNREACHABLE:
        return probe.result.fault != Fault.OFFLINE and seen.health_since is not None and seen.health_since < probe.at
    return probe.result.outcome == ProbeOutcome.FAILED


def has_been_healthy(seen: Observation) -> bool:
    """Whether a check or a generation probe has ever found it well."""
    return seen.healthy_at is not None or seen.last_answer is not None


def is_verified(seen: Observation) -> bool:
    """Whether a hang would show: a probe got text, token counters can be read, or it is a plain HTTP server."""
    is_plain = seen.identity is not None and seen.identity.engine == PlainHttp.name
    has_answered = seen.last_probe is not None and seen.last_probe.result.outcome == ProbeOutcome.ANSWERED
    return is_plain or has_answered or bool(seen.metrics_at == seen.checked_at and seen.metrics and seen.metrics.loads)


def _serving(replica: ReplicaView) -> Status:
    seen = replica.observation
    notes, is_unverified = [seen.detail if seen.health == Health.OK else ""], False
    if (probe := seen.last_probe) and probe.result.outcome == ProbeOutcome.REFUSED:
        notes = [f"our probe is refused ({probe.result.detail}): check api_key and model"]
        is_unverified = not is_verified(seen)
    elif not is_verified(seen) and why_no_generation(replica.row):
        is_unverified = True
    if is_unverified:
        is_list = seen.identity and seen.identity.engine == OpenAiCompatible.name
        route = "model list" if is_list and not replica.endpoint.row.spec.health_path else "health route"
        notes.append(f"{UNVERIFIED}: only its {route} was seen")
    return Status(State.SERVING, "; ".join(filter(None, notes)), is_unverified=is_unverified)


def _inconclusive(replica: ReplicaView, cause: UnknownCause, now: datetime) -> Status:
    """Stay `down` for a moment, or checks that alternate between failing and inconclusive would never page."""
    seen, row = replica.observation, replica.row
    lasted = now - (seen.health_since or now)
    if row.state == State.DOWN and lasted < _INTERVALS_STILL_DOWN * replica.endpoint.timing.interval:
        return Status(State.DOWN, row.state_reason, row.state_cause)
    return Status(State.UNKNOWN, seen.detail, cause, since=seen.health_since)


def _unresponsive(replica: ReplicaView) -> Status:
    seen = replica.observation
    what = "its inference loop does not answer" if seen.is_answering else "it takes connections, and answers nothing"
    if stall := find_stall(seen, replica.endpoint.timing.stuck_after):
        return Status(State.STUCK, what, stall=stall, since=stall.since)
    return Status(State.SATURATED, f"{what}: a long prompt or a burst of requests, unless it lasts")


def _has_moved_since(seen: Observation, moment: datetime) -> bool:
    return any(progress.moved_at > moment for progress in seen.progress.values())


def _not_answering(replica: ReplicaView, now: datetime) -> Status:
    seen, timing = replica.observation, replica.endpoint.timing
    crashed = (launch for launch in replica.launches if not launch.was_stopped)
    exits = [launch for launch in crashed if launch.ended_at and now - launch.ended_at < _CRASH_LOOP_WINDOW]
    if len(exits) >= CRASH_LOOP_EXITS and len(exits := crashes_among(exits, replica.launches)) >= CRASH_LOOP_EXITS:
        reason = f"its engine has exited {len(exits)} times in {describe_duration(_CRASH_LOOP_WINDOW)}"
        return Status(State.CRASH_LOOPING, reason, "crash-looping", since=stopped_answering_at(replica))
    if seen.health == Health.LOADING and seen.health_since:
        loading_for = seen.gaps.watched(seen.health_since, seen.checked_at or now)
        # With no exit to explain it, no other rule would tell of a server that has stopped serving.
        if seen.healthy_at and loading_for >= timing.stuck_after and not ended_since_healthy(replica):
            reason = f"it has stopped serving, and says that {seen.detail or 'it is loading'}"
            return Status(State.DOWN, reason, "reloading", since=seen.health_since)
        if loading_for < timing.start_timeout:
            return Status(State.STARTING, seen.detail, since=unplanned_restart_since(replica))
        return Status(State.DOWN, f"it has not loaded within {describe_duration(timing.start_timeout)}", "slow-start")
    for engine in replica.engines:
        # A start time is good to a second or two, too rough for a quick restart. It decides only where it must.
        is_unseen = engine.details.listening is None
        has_served = is_unseen and seen.healthy_at is not None and seen.healthy_at > engine.started_at
        # The agent may see the port open before our next check does.
        opened = engine.listening_since
        is_open = opened is not None and seen.checked_at is not None and seen.checked_at > opened + timing.interval
        if has_served or is_open or not engine.node.is_live(now):
            continue
        if seen.gaps.watched(engine.started_at, now) < timing.start_timeout:
            reason = f"its process is running on {engine.node.name}, and its port is not open yet"
            return Status(State.STARTING, reason, since=unplanned_restart_since(replica))
        reason = f"its process has not opened its port within {describe_duration(timing.start_timeout)}"
        return Status(State.DOWN, reason, "slow-start")
    return Status(State.DOWN, seen.detail, seen.fault or "unhealthy", since=stopped_answering_at(replica))


def _stalled(replica: ReplicaView, stall: Stall, now: datetime) -> Status:
    if stall.load is None:
        reason = "stuck or overloaded: our probe gets no text, and no metrics tell which"
        return Status(State.STUCK, reason, stall=stall, since=stall.since)
    if replica.observation.current_metrics is None:
        reason = "its counters had stopped, and now its metrics cannot be read"
        return Status(State.UNKNOWN, reason, UnknownCause.METRICS_UNREADABLE, since=stall.since)
    within_allowance = stall.length < PREFILL_ALLOWANCE * replica.endpoint.timing.stuck_after
    if within_allowance and replica.row.state != State.STUCK and gpus_are_busy(replica, now):
        return Status(State.SERVING, "no tokens lately, but its GPU is busy: probably a long prefill")
    waiting = "while it has work" if stall.load.has_work else "and our probe gets no text"
    return Status(State.STUCK, f"no token counter moves, {waiting}", stall=stall, since=stall.since)


def gpus_are_busy(replica: ReplicaView, now: datetime) -> bool:
    readings = [gpu.reading for gpu in replica.gpus if gpu.node.is_live(now)]
    return any(reading and (reading.utilization_percent or 0) >= UTILIZATION_PERCENT for reading in readings)
