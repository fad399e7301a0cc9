"""What a pod, and then a replica, is doing now. `status.phase` says Running through all of a crash loop."""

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


def _with_problem(phase: InstancePhase, trouble: PlatformProblem, since: datetime | None = None) -> PhaseAssessment:
    return PhaseAssessment(phase, trouble.summary, trouble, since)


def essential_containers(one: EnginePod) -> list[PodContainer]:
    """Those whose end is the replica's. A sidecar among the init containers matters until the engine runs."""
    is_running = one.status.state.running is not None
    before = [init for init in one.pod.spec.init_containers if not (is_running and init.restart_policy == "Always")]
    return [*before, one.container]


def assess_group(group: PodGroup, was_ready: bool) -> PhaseAssessment:
    """`was_ready` is whether the leader's present container has been seen ready."""
    live = group.live
    if live[0].pod.deleted_at and (group.has_leader or all(one.pod.deleted_at for one in live)):
        return PhaseAssessment(InstancePhase.DRAINING, "its pod is terminating", since=live[0].pod.deleted_at)
    ranks = [(one, _assess_pod(one, was_ready and one is group.leader)) for one in live]
    if group.is_elastic and any(standing.phase is InstancePhase.READY for _, standing in ranks[1:]):
        ranks = ranks[:1]
    # A leader that is not ready is most often waiting for a worker, so a worker has the first say.
    one, worst = min(reversed(ranks), key=lambda pair: _WORST_FIRST.index(pair[1].phase))
    is_short = not group.has_leader or (len(live) < group.size and worst.phase is not InstancePhase.READY)
    if is_short and worst.phase in (InstancePhase.STARTING, InstancePhase.READY):
        # A leader that is loading may well have workers that the selector leaves out.
        return _with_problem(
            InstancePhase.STARTING if group.has_leader else InstancePhase.BLOCKED, problems.missing_ranks(group)
        )
    if len(live) == 1 or worst.phase is InstancePhase.READY:
        return worst
    trouble = worst.trouble and worst.trouble.model_copy(update={"summary": f"{group.describe(one)}: {worst.reason}"})
    return replace(worst, reason=f"{group.describe(one)}: {worst.reason}", trouble=trouble)


def _assess_pod(one: EnginePod, was_ready: bool) -> PhaseAssessment:
    pod, status, ready = one.pod, one.status, one.pod.condition("Ready")
    if pod.deleted_at:
        return PhaseAssessment(InstancePhase.STARTING, "its pod is being replaced")
    if (scheduled := pod.condition("PodScheduled")).status == "False":
        since = scheduled.last_transition_time or pod.metadata.creation_timestamp
        return _with_problem(InstancePhase.BLOCKED, problems.unschedulable(pod, scheduled), since)
    if pod.status.phase == "Unknown" or pod.status.reason == "NodeLost":
        return _with_problem(InstancePhase.FAILED, problems.node_lost(pod))
    if held := _assess_waiting_containers(one):
        return held
    if status.state.terminated:
        return _with_problem(InstancePhase.FAILED, problems.not_restarted(pod, one.container, status.state.terminated))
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
    began, fell = running.started_at, ready.last_transition_time
    if was_ready or (began and fell and ready.status == "False" and fell - began > _STATUS_LAG):
        return _with_problem(InstancePhase.FAILED, problems.unready(pod, one.container))
    return PhaseAssessment(InstancePhase.STARTING, "its container runs, and is not ready yet", since=began)


def _assess_waiting_containers(one: EnginePod) -> PhaseAssessment | None:
    pod, vital = one.pod, essential_containers(one)
    for container in (*vital, *pod.spec.containers):
        status = pod.status_of(container)
        if not (waiting := status.state.waiting):
            continue
        if waiting.reason == "CrashLoopBackOff" and container in vital:
            said = f"the container {container.name} is in CrashLoopBackOff after {status.restart_count} restart(s)"
            return PhaseAssessment(InstancePhase.CRASH_LOOPING, said)
        if trouble := problems.cannot_start(pod, container, waiting):
            return _with_problem(InstancePhase.BLOCKED, trouble)
    return None


def _assess_unready_pod(pod: Pod, was_ready: bool) -> PhaseAssessment:
    sidecars = [init for init in pod.spec.init_containers if init.restart_policy == "Always"]
    for container in (*pod.spec.containers, *sidecars):
        if not (status := pod.status_of(container)).ready:
            phase = InstancePhase.FAILED if was_ready or status.restart_count else InstancePhase.STARTING
            return _with_problem(phase, problems.sidecar_unready(pod, container))
    if (ready := pod.condition("Ready")).reason == "ReadinessGatesNotReady":
        return PhaseAssessment(
            InstancePhase.STARTING, f"it waits for a readiness gate: {filter_status_message(ready.message)}"
        )
    # The control plane marks the pods of a silent node so, and leaves their containers as they last were.
    return _with_problem(InstancePhase.FAILED, problems.node_lost(pod))


def _assess_pending_engine(pod: Pod) -> PhaseAssessment:
    for init in pod.spec.init_containers:
        if (running := pod.status_of(init).state.running) and init.restart_policy != "Always":
            return PhaseAssessment(
                InstancePhase.STARTING, f"the init container {init.name} is running", since=running.started_at
            )
    if not (pod.spec.node_name or pod.status.container_statuses):
        return PhaseAssessment(InstancePhase.STARTING, "it waits to be scheduled")
    return PhaseAssessment(InstancePhase.STARTING, "its image is being pulled, or its volumes mounted")
