"""Tracks a replica across polls, to count its failures and detect a crash loop."""

from datetime import datetime, timedelta

from gpulse.clients.platforms.base import InstancePhase
from gpulse.clients.platforms.kubernetes.exits import ContainerExit
from gpulse.clients.platforms.kubernetes.groups import PodGroup
from gpulse.clients.platforms.kubernetes.phases import PhaseAssessment, assess_group
from gpulse.clients.platforms.kubernetes.state import ReplicaFailure, ReplicaHistory

_LOOP_FAILURES = 3
_MAX_ATTEMPT_SECONDS = 1800
_MIN_STABLE_SECONDS = 30
_MAX_STABLE_SECONDS = 600  # the kubelet resets its back-off after this long
_EVICTION_LAG = timedelta(minutes=1)
_MAX_CASCADE_DELAY = timedelta(minutes=15)  # how long after one rank fails another may exit; NCCL's timeout is 10 min


def count_failures(history: ReplicaHistory, group: PodGroup, exits: list[ContainerExit]) -> None:
    """Add new exits to the history.

    Call this before `update_history`, which overwrites what the history knows of the run that exited.
    """
    # Reset the count for a new revision, since a StatefulSet's updated pod reuses the failed pod's name.
    if history.revision != group.revision:
        history.revision, history.streak, history.is_looping = group.revision, 0, False
    for container_exit in sorted(exits, key=lambda container_exit: container_exit.at):
        counted = history.ends.get(container_exit.counter)
        if container_exit.count <= (counted or 0):
            continue
        history.ends[container_exit.counter] = container_exit.count
        if (failure := history.failure) and _is_part_of(failure, container_exit):
            failure.ends.append(container_exit.id)
            failure.pods.append(container_exit.engine_pod.name)
            failure.tries = 0
            continue
        is_attempt = (container_exit.run_seconds or 0) < _MAX_ATTEMPT_SECONDS
        history.streak = history.streak + container_exit.count - (counted or 0) if is_attempt else 1
        history.failure = ReplicaFailure(
            id=container_exit.id,
            at=container_exit.at,
            ends=[container_exit.id],
            pods=[container_exit.engine_pod.name],
            run_seconds=container_exit.run_seconds or 0,
            was_ready=_was_seen_ready(history, group, container_exit),
        )
    pods = {member.pod.identity for member in group.pods}
    history.ends = {counter: count for counter, count in history.ends.items() if counter.partition("/")[0] in pods}


def _is_part_of(failure: ReplicaFailure, container_exit: ContainerExit) -> bool:
    """Return whether an exit is part of a failure that was already counted.

    Two kinds of exit are: that of another rank that was running when the first rank failed, and the eviction of the pod
    whose container failed.
    """
    if container_exit.is_pod_removal and abs(container_exit.at - failure.at) < _EVICTION_LAG:
        return True
    started_at = container_exit.state.started_at or container_exit.at
    is_alongside = started_at <= failure.at or container_exit.at - failure.at < timedelta(seconds=5)
    return (
        container_exit.engine_pod.name not in failure.pods
        and is_alongside
        and abs(container_exit.at - failure.at) < _MAX_CASCADE_DELAY
    )


def _run_of(group: PodGroup, started_at: datetime | None) -> str:
    return f"{group.leader.pod.identity}/{started_at.isoformat() if started_at else group.leader.status.restart_count}"


def _was_seen_ready(history: ReplicaHistory, group: PodGroup, container_exit: ContainerExit) -> bool | None:
    if not container_exit.is_engine:
        return False
    is_followed = container_exit.engine_pod is not group.leader or history.run == _run_of(
        group, container_exit.state.started_at
    )
    return history.was_ready if is_followed and group.leader.has_readiness_check else None


def update_history(history: ReplicaHistory, group: PodGroup, now: datetime) -> PhaseAssessment:
    """Record the replica's current run, and return its phase with crash loops taken into account.

    A ready replica is `ready` even in a loop. `history.is_looping` stays set until it has proved stable.
    """
    running = group.leader.status.state.running
    if running and history.run != (run := _run_of(group, running.started_at)):
        history.run, history.was_ready, history.ready_since = run, False, None
        history.has_startup, history.startup_due_at = False, None
    assessment = assess_group(group, bool(running and history.was_ready))
    if assessment.phase is InstancePhase.READY:
        history.was_ready = True
        history.ready_since = history.ready_since or min(_ready_since(group) or now, now)
        if (now - history.ready_since).total_seconds() >= _stable_seconds(history, group):
            history.streak, history.is_looping = 0, False
    else:
        history.ready_since = None
    if running and running.started_at and (now - running.started_at).total_seconds() > _max_attempt_seconds(history):
        history.streak, history.is_looping = 0, False
    history.is_looping = (
        history.is_looping or assessment.phase is InstancePhase.CRASH_LOOPING or history.streak >= _LOOP_FAILURES
    )
    if not history.is_looping or assessment.phase in (
        InstancePhase.READY,
        InstancePhase.CRASH_LOOPING,
        InstancePhase.DRAINING,
        InstancePhase.BLOCKED,
    ):
        return assessment
    return PhaseAssessment(InstancePhase.CRASH_LOOPING, "it keeps exiting, and its latest attempt is not ready")


def _max_attempt_seconds(history: ReplicaHistory) -> float:
    return max(_MAX_ATTEMPT_SECONDS, 1.5 * history.failure.run_seconds if history.failure else 0)


def _ready_since(group: PodGroup) -> datetime | None:
    times = [member.pod.condition("Ready").last_transition_time for member in group.live]
    times += [running.started_at for member in group.live if (running := member.status.state.running)]
    return max(filter(None, times), default=None)


def _stable_seconds(history: ReplicaHistory, group: PodGroup) -> float:
    """Return how long the replica must stay ready before its crash loop counts as over.

    If the replica last failed while loading, a short ready period is enough. Otherwise it must stay ready for longer
    than its previous run lasted.
    """
    failure = history.failure
    if failure is None or (failure.was_ready is False and group.leader.has_readiness_check):
        return _MIN_STABLE_SECONDS
    return min(max(1.5 * failure.run_seconds, _MIN_STABLE_SECONDS), _MAX_STABLE_SECONDS)
