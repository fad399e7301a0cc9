"""Follows a replica from reading to reading: its failures, and whether they make a loop."""

from datetime import datetime, timedelta

from gpulse.clients.platforms.base import InstancePhase
from gpulse.clients.platforms.kubernetes.exits import ContainerExit
from gpulse.clients.platforms.kubernetes.groups import PodGroup
from gpulse.clients.platforms.kubernetes.phases import PhaseAssessment, assess_group
from gpulse.clients.platforms.kubernetes.state import ReplicaFailure, ReplicaHistory

_LOOP_FAILURES = 3
_MAX_ATTEMPT_SECONDS = 1800
_MIN_STABLE_SECONDS, _MAX_STABLE_SECONDS = 30, 600  # the kubelet forgets a back-off after the latter
_EVICTION_LAG = timedelta(minutes=1)
_MAX_CASCADE_DELAY = timedelta(minutes=15)  # NCCL waits for ten


def count_failures(track: ReplicaHistory, group: PodGroup, ends: list[ContainerExit]) -> None:
    """Comes before `follow`, while the track is still about the run that ended."""
    if track.revision != group.revision:  # a StatefulSet's mended pod has the name of the one that failed
        track.revision, track.streak, track.is_looping = group.revision, 0, False
    for end in sorted(ends, key=lambda end: end.at):
        counted = track.ends.get(end.counter)
        if end.count <= (counted or 0):
            continue
        track.ends[end.counter] = end.count
        if (failure := track.failure) and _is_part_of(failure, end):
            failure.ends.append(end.id)
            failure.pods.append(end.of.name)
            failure.tries = 0
            continue
        is_attempt = (end.run_seconds or 0) < _MAX_ATTEMPT_SECONDS
        track.streak = track.streak + end.count - (counted or 0) if is_attempt else 1
        track.failure = ReplicaFailure(
            id=end.id,
            at=end.at,
            ends=[end.id],
            pods=[end.of.name],
            run_seconds=end.run_seconds or 0,
            was_ready=_was_seen_ready(track, group, end),
        )
    pods = {one.pod.identity for one in group.pods}
    track.ends = {counter: count for counter, count in track.ends.items() if counter.partition("/")[0] in pods}


def _is_part_of(failure: ReplicaFailure, end: ContainerExit) -> bool:
    """Another rank, which was running when the first one failed, or the eviction for which a container was stopped."""
    if end.is_of_pod and abs(end.at - failure.at) < _EVICTION_LAG:
        return True
    began = end.state.started_at or end.at
    is_alongside = began <= failure.at or end.at - failure.at < timedelta(seconds=5)
    return end.of.name not in failure.pods and is_alongside and abs(end.at - failure.at) < _MAX_CASCADE_DELAY


def _run_of(group: PodGroup, began: datetime | None) -> str:
    return f"{group.leader.pod.identity}/{began.isoformat() if began else group.leader.status.restart_count}"


def _was_seen_ready(track: ReplicaHistory, group: PodGroup, end: ContainerExit) -> bool | None:
    if not end.is_of_engine:
        return False
    is_followed = end.of is not group.leader or track.run == _run_of(group, end.state.started_at)
    return track.was_ready if is_followed and group.leader.has_readiness_check else None


def update_history(track: ReplicaHistory, group: PodGroup, now: datetime) -> PhaseAssessment:
    running = group.leader.status.state.running
    if running and track.run != (run := _run_of(group, running.started_at)):
        track.run, track.was_ready, track.ready_since = run, False, None
        track.has_startup, track.startup_due_at = False, None
    standing = assess_group(group, bool(running and track.was_ready))
    if standing.phase is InstancePhase.READY:
        track.was_ready = True
        track.ready_since = track.ready_since or min(_ready_since(group) or now, now)
        if (now - track.ready_since).total_seconds() >= _stable_seconds(track, group):
            track.streak, track.is_looping = 0, False
    else:
        track.ready_since = None
    if running and running.started_at and (now - running.started_at).total_seconds() > _max_attempt_seconds(track):
        track.streak, track.is_looping = 0, False
    track.is_looping = (
        track.is_looping or standing.phase is InstancePhase.CRASH_LOOPING or track.streak >= _LOOP_FAILURES
    )
    if not track.is_looping or standing.phase in (
        InstancePhase.CRASH_LOOPING,
        InstancePhase.DRAINING,
        InstancePhase.BLOCKED,
    ):
        return standing
    attempt = "has not been ready for long yet" if standing.phase is InstancePhase.READY else "is not ready"
    return PhaseAssessment(InstancePhase.CRASH_LOOPING, f"it keeps exiting, and its latest attempt {attempt}")


def _max_attempt_seconds(track: ReplicaHistory) -> float:
    return max(_MAX_ATTEMPT_SECONDS, 1.5 * track.failure.run_seconds if track.failure else 0)


def _ready_since(group: PodGroup) -> datetime | None:
    moments = [one.pod.condition("Ready").last_transition_time for one in group.live]
    moments += [running.started_at for one in group.live if (running := one.status.state.running)]
    return max(filter(None, moments), default=None)


def _stable_seconds(track: ReplicaHistory, group: PodGroup) -> float:
    """Where it failed as it loaded, getting ready is most of the proof. Else it has to outlast its last run."""
    failure = track.failure
    if failure is None or (failure.was_ready is False and group.leader.has_readiness_check):
        return _MIN_STABLE_SECONDS
    return min(max(1.5 * failure.run_seconds, _MIN_STABLE_SECONDS), _MAX_STABLE_SECONDS)
