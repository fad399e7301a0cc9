"""Works out the current phase of each pod, and from those the phase of the replica.

A pod's `status.phase` is not enough: it stays Running throughout a crash loop.
"""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from gpulse.clients.platforms.base import InstancePhase, PlatformProblem
from gpulse.clients.platforms.kubernetes import problems
from gpulse.clients.platforms.kubernetes.engines import EnginePod
from gpulse.clients.platforms.kubernetes.groups import PodGroup
from gpulse.clients.platforms.kubernetes.messages import filter_status_message
from gpulse.clients.platforms.kubernetes.objects import Pod, PodContainer

_WORST_FIRST = (
    InstancePhase.CRASH_LOOPING,
    InstancePhase.BLOCKED,
    InstancePhase.FAILED,
    InstancePhase.STARTING,
    InstancePhase.READY,
)
_STATUS_LAG = timedelta(seconds=30)


@dataclass(frozen=True)
class PhaseAssessment:
    phase: InstancePhase
    reason: str = ""
    trouble: PlatformProblem | None = None
    since: datetime | None = None


def _with_problem(phase: InstancePhase, problem: PlatformProblem, since: datetime | None = None) -> PhaseAssessment:
    return PhaseAssessment(phase, problem.summary, problem, since)


def essential_containers(member: EnginePod) -> list[PodContainer]:
    """Return the containers whose exit fails the replica: the engine's container and the init containers.

    A sidecar init container is included only until the engine is running.
    """
    is_running = member.status.state.running is not None
    init_containers = [
        init for init in member.pod.spec.init_containers if not (is_running and init.restart_policy == "Always")
    ]
    return [*init_containers, member.container]


def assess_group(group: PodGroup, was_ready: bool) -> PhaseAssessment:
    """Return the replica's phase. `was_ready` is whether the leader's current container has been seen ready."""
    live = group.live
    if live[0].pod.deleted_at and (group.has_leader or all(member.pod.deleted_at for member in live)):
        return PhaseAssessment(InstancePhase.DRAINING, "its pod is terminating", since=live[0].pod.deleted_at)
    ranks = [(member, _assess_pod(member, was_ready and member is group.leader)) for member in live]
    if group.is_elastic and any(assessment.phase is InstancePhase.READY for _, assessment in ranks[1:]):
        ranks = ranks[:1]
    # An unready leader is usually waiting for a worker, so if both are in the worst phase, report the worker.
    member, worst = min(reversed(ranks), key=lambda pair: _WORST_FIRST.index(pair[1].phase))
    lacks_ranks = not group.has_leader or (len(live) < group.size and worst.phase is not InstancePhase.READY)
    if lacks_ranks and worst.phase in (InstancePhase.STARTING, InstancePhase.READY):
        # A loading leader counts as starting rather than blocked, because its workers may exist without matching the
        # selector.
        return _with_problem(
            InstancePhase.STARTING if group.has_leader else InstancePhase.BLOCKED, problems.missing_ranks(group)
        )
    if len(live) == 1 or worst.phase is InstancePhase.READY:
        return worst
    problem = worst.trouble and worst.trouble.model_copy(
        update={"summary": f"{group.describe(member)}: {worst.reason}"}
    )
    return replace(worst, reason=f"{group.describe(member)}: {worst.reason}", trouble=problem)


def _assess_pod(member: EnginePod, was_ready: bool) -> PhaseAssessment:
    pod, status, ready = member.pod, member.status, member.pod.condition("Ready")
    if pod.deleted_at:
        return PhaseAssessment(InstancePhase.STARTING, "its pod is being replaced")
    if (scheduled := pod.condition("PodScheduled")).status == "False":
        since = scheduled.last_transition_time or pod.metadata.creation_timestamp
        return _with_problem(InstancePhase.BLOCKED, problems.unschedulable(pod, scheduled), since)
    if pod.status.phase == "Unknown" or pod.status.reason == "NodeLost":
        return _with_problem(InstancePhase.FAILED, problems.node_lost(pod))
    if waiting := _assess_waiting_containers(member):
        return waiting
    if status.state.terminated:
        return _with_problem(
            InstancePhase.FAILED, problems.not_restarted(pod, member.container, status.state.terminated)
        )
    if status.ready and ready.status in ("True", ""):
        return PhaseAssessment(InstancePhase.READY)
    if status.ready:
        return _assess_unready_pod(pod, was_ready)
    if not (running := status.state.running):
        return (
            PhaseAssessment(InstancePhase.READY)
            if ready.status == "True" and not status.name
            else _assess_pending_engine(pod)
        )
    started_at, unready_at = running.started_at, ready.last_transition_time
    if was_ready or (started_at and unready_at and ready.status == "False" and unready_at - started_at > _STATUS_LAG):
        return _with_problem(InstancePhase.FAILED, problems.unready(pod, member.container))
    return PhaseAssessment(InstancePhase.STARTING, "its container runs, and is not ready yet", since=started_at)


def _assess_waiting_containers(member: EnginePod) -> PhaseAssessment | None:
    pod, essential = member.pod, essential_containers(member)
    for container in (*essential, *pod.spec.containers):
        status = pod.status_of(container)
        if not (waiting := status.state.waiting):
            continue
        if waiting.reason == "CrashLoopBackOff" and container in essential:
            reason = f"the container {container.name} is in CrashLoopBackOff after {status.restart_count} restart(s)"
            return PhaseAssessment(InstancePhase.CRASH_LOOPING, reason)
        if problem := problems.cannot_start(pod, container, waiting):
            return _with_problem(InstancePhase.BLOCKED, problem)
    return None


def _assess_unready_pod(pod: Pod, was_ready: bool) -> PhaseAssessment:
    """Explain why a pod is not ready although its engine container is."""
    sidecars = [init for init in pod.spec.init_containers if init.restart_policy == "Always"]
    for container in (*pod.spec.containers, *sidecars):
        if not (status := pod.status_of(container)).ready:
            phase = InstancePhase.FAILED if was_ready or status.restart_count else InstancePhase.STARTING
            return _with_problem(phase, problems.sidecar_unready(pod, container))
    if (ready := pod.condition("Ready")).reason == "ReadinessGatesNotReady":
        return PhaseAssessment(
            InstancePhase.STARTING, f"it waits for a readiness gate: {filter_status_message(ready.message)}"
        )
    # When a node stops reporting, the control plane marks its pods unready but leaves their container statuses.
    return _with_problem(InstancePhase.FAILED, problems.node_lost(pod))


def _assess_pending_engine(pod: Pod) -> PhaseAssessment:
    """Explain what a pod is doing before its engine container has started."""
    for init in pod.spec.init_containers:
        if (running := pod.status_of(init).state.running) and init.restart_policy != "Always":
            return PhaseAssessment(
                InstancePhase.STARTING, f"the init container {init.name} is running", since=running.started_at
            )
    if not (pod.spec.node_name or pod.status.container_statuses):
        return PhaseAssessment(InstancePhase.STARTING, "it waits to be scheduled")
    return PhaseAssessment(InstancePhase.STARTING, "its image is being pulled, or its volumes mounted")
