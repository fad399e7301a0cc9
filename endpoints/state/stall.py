"""Tells a stalled engine, whose queue does not move, from a saturated one, whose queue is only long."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from endpoints.observations.observation import Observation
from gpulse.clients.engines import ADAPTERS
from gpulse.clients.metrics import SchedulerMetrics

# vLLM counts a prompt's tokens only with its first output token, so a long prefill looks like a hang. While GPU
# utilization is high, a stall may last this many times `stuck_after`. It may not last longer, since a rank that spins
# in a dead collective shows the same utilization.
PREFILL_ALLOWANCE = 2.5
UTILIZATION_PERCENT = 50


@dataclass(frozen=True)
class Stall:
    """A period in which an engine had work and made no progress."""

    since: datetime
    length: timedelta  # as far as it has been observed
    load: SchedulerMetrics | None  # None if the engine exposes no counters
    scheduler: str | None = None  # which scheduler stalled, if the server has several
    unanswered_for: timedelta | None = None
    is_unresponsive: bool = False


def find_stall(observation: Observation, stuck_after: timedelta) -> Stall | None:
    """Return the longest stall that has lasted `stuck_after`, if there is one."""
    if observation.silent_since:
        return _while_unresponsive(observation, observation.silent_since, stuck_after)
    is_held_up = (
        progress.work_since and progress.moved_at != observation.metrics_at
        for progress in observation.progress.values()
    )
    if observation.unanswered is None and not any(is_held_up):
        return None
    stalls = [*_with_work_present(observation), *_with_a_probe_unanswered(observation)]
    return max((stall for stall in stalls if stall.length >= stuck_after), key=lambda stall: stall.length, default=None)


def is_saturated(observation: Observation, stuck_after: timedelta) -> bool:
    """Return whether requests have waited for half of `stuck_after` while tokens kept flowing."""
    if observation.metrics is None or observation.current_metrics is None:
        return False
    for name, progress in observation.progress.items():
        since = progress.waiting_since
        # If the engine reports no queue length, the generation probe is the only request that can be seen waiting.
        if observation.metrics.loads[name].waiting is None and progress.work_since and observation.unanswered:
            since = max(observation.unanswered.since, progress.work_since)
        if since and observation.gaps.watched(since, progress.moved_at) >= stuck_after / 2:
            return True
    return False


def _while_unresponsive(observation: Observation, since: datetime, stuck_after: timedelta) -> Stall | None:
    """Return the stall of a server that does not respond, if it has lasted long enough.

    An engine that load alone can make unresponsive is allowed `PREFILL_ALLOWANCE` times `stuck_after`.
    """
    since = max(since, observation.last_answer.at) if observation.last_answer else since
    length = observation.gaps.watched(since, observation.checked_at or since)
    allowed = stuck_after * (PREFILL_ALLOWANCE if may_block_under_load(observation) else 1)
    return Stall(since, length, None, is_unresponsive=True) if length >= allowed else None


def may_block_under_load(observation: Observation) -> bool:
    """Return whether a long batch or a burst of requests can keep this engine from responding to health checks."""
    adapter = ADAPTERS.get(observation.identity.engine) if observation.identity else None
    return adapter is None or adapter.may_time_out_under_load


def _counted_loads(observation: Observation) -> dict[str, SchedulerMetrics]:
    loads = observation.metrics.loads if observation.metrics else {}
    return {name: load for name, load in loads.items() if any(value is not None for value in load.progress)}


def _with_work_present(observation: Observation) -> list[Stall]:
    """Return, for each scheduler that has work, the time for which its counters have not moved."""
    loads, answered, stalls = _counted_loads(observation), observation.last_answer, []
    for name, load in loads.items():
        progress = observation.progress[name]
        if progress.work_since is None or observation.metrics_at is None:
            continue
        since = max(progress.moved_at, progress.work_since)
        # An answered probe is progress too, unless it may have come from another scheduler of the same server.
        if answered and len(loads) == 1:
            since = max(since, answered.at)
        scheduler = name if len(loads) > 1 else None
        length = observation.gaps.watched(since, observation.metrics_at)
        stalls.append(Stall(since, length, load, scheduler, _unanswered_for(observation, since)))
    return stalls


def _with_a_probe_unanswered(observation: Observation) -> list[Stall]:
    """Return the time for which a generation probe has waited with no sign of progress, if one is waiting."""
    if observation.unanswered is None:
        return []
    loads, answered = _counted_loads(observation), observation.last_answer
    signs_of_life = [observation.progress[name].moved_at for name in loads]
    if not (loads and observation.current_metrics and observation.metrics_at):
        since = max([observation.unanswered.since, *signs_of_life])
        length = observation.gaps.watched(since, observation.unanswered.as_of)
        return [Stall(since, length, None, None, _unanswered_for(observation, since))]
    since = max(signs_of_life + ([answered.at] if answered else []))
    waited = _unanswered_for(observation, since)
    if waited is None:
        return []
    load = max(loads.values(), key=lambda load: load.has_work)
    # An idle engine's counters are flat anyway, so the probe must have been waiting for at least half of the stall.
    return [Stall(since, min(observation.gaps.watched(since, observation.metrics_at), 2 * waited), load, None, waited)]


def _unanswered_for(observation: Observation, last_progress: datetime) -> timedelta | None:
    unanswered = observation.unanswered
    if unanswered is None or unanswered.as_of <= last_progress:
        return None
    return observation.gaps.watched(max(unanswered.since, last_progress), unanswered.as_of)
