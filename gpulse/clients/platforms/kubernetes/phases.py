"""What a pod, and then a replica, is doing now. `status.phase` says Running through all of a crash loop."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from gpulse.clients.platforms.base import Phase, Trouble
from gpulse.clients.platforms.kubernetes import troubles
from gpulse.clients.platforms.kubernetes.engines import EnginePod
from gpulse.clients.platforms.kubernetes.groups import Group
from gpulse.clients.platforms.kubernetes.messages import filter_status_message
from gpulse.clients.platforms.kubernetes.objects import Container, Pod

_WORST_FIRST = (Phase.CRASH_LOOPING, Phase.BLOCKED, Phase.FAILED, Phase.STARTING, Phase.READY)
_STATUS_LAG = timedelta(seconds=30)


@dataclass(frozen=True)
class Standing:
    phase: Phase
    reason: str = ""
    trouble: Trouble | None = None
    since: datetime | None = None


def _troubled(phase: Phase, trouble: Trouble, since: datetime | None = None) -> Standing:
    return Standing(phase, trouble.summary, trouble, since)


def vital_containers(one: EnginePod) -> list[Container]:
    """Those whose end is the replica's. A sidecar among the init containers matters until the engine runs."""
    is_running = one.status.state.running is not None
    before = [init for init in one.pod.spec.init_containers if not (is_running and init.restart_policy == "Always")]
    return [*before, one.container]


def standing_of(group: Group, was_ready: bool) -> Standing:
    """`was_ready` is whether the leader's present container has been seen ready."""
    live = group.live
    if live[0].pod.deleted_at and (group.has_leader or all(one.pod.deleted_at for one in live)):
        return Standing(Phase.DRAINING, "its pod is terminating", since=live[0].pod.deleted_at)
    ranks = [(one, _of_pod(one, was_ready and one is group.leader)) for one in live]
    if group.is_elastic and any(standing.phase is Phase.READY for _, standing in ranks[1:]):
        ranks = ranks[:1]
    # A leader that is not ready is most often waiting for a worker, so a worker has the first say.
    one, worst = min(reversed(ranks), key=lambda pair: _WORST_FIRST.index(pair[1].phase))
    is_short = not group.has_leader or (len(live) < group.size and worst.phase is not Phase.READY)
    if is_short and worst.phase in (Phase.STARTING, Phase.READY):
        # A leader that is loading may well have workers that the selector leaves out.
        return _troubled(Phase.STARTING if group.has_leader else Phase.BLOCKED, troubles.missing_ranks(group))
    if len(live) == 1 or worst.phase is Phase.READY:
        return worst
    trouble = worst.trouble and worst.trouble.model_copy(update={"summary": f"{group.describe(one)}: {worst.reason}"})
    return replace(worst, reason=f"{group.describe(one)}: {worst.reason}", trouble=trouble)


def _of_pod(one: EnginePod, was_ready: bool) -> Standing:
    pod, status, ready = one.pod, one.status, one.pod.condition("Ready")
    if pod.deleted_at:
        return Standing(Phase.STARTING, "its pod is being replaced")
    if (scheduled := pod.condition("PodScheduled")).status == "False":
        since = scheduled.last_transition_time or pod.metadata.creation_timestamp
        return _troubled(Phase.BLOCKED, troubles.unschedulable(pod, scheduled), since)
    if pod.status.phase == "Unknown" or pod.status.reason == "NodeLost":
        return _troubled(Phase.FAILED, troubles.node_lost(pod))
    if held := _held_up(one):
        return held
    if status.state.terminated:
        return _troubled(Phase.FAILED, troubles.not_restarted(pod, one.container, status.state.terminated))
    if status.ready and ready.status in ("True", ""):
        return Standing(Phase.READY)
    if status.ready:
        return _unready_around_the_engine(pod, was_ready)
    if not (running := status.state.running):
        return Standing(Phase.READY) if ready.status == "True" and not status.name else _before_the_engine(pod)
    began, fell = running.started_at, ready.last_transition_time
    if was_ready or (began and fell and ready.status == "False" and fell - began > _STATUS_LAG):
        return _troubled(Phase.FAILED, troubles.unready(pod, one.container))
    return Standing(Phase.STARTING, "its container runs, and is not ready yet", since=began)


def _held_up(one: EnginePod) -> Standing | None:
    pod, vital = one.pod, vital_containers(one)
    for container in (*vital, *pod.spec.containers):
        status = pod.status_of(container)
        if not (waiting := status.state.waiting):
            continue
        if waiting.reason == "CrashLoopBackOff" and container in vital:
            said = f"the container {container.name} is in CrashLoopBackOff after {status.restart_count} restart(s)"
            return Standing(Phase.CRASH_LOOPING, said)
        if trouble := troubles.cannot_start(pod, container, waiting):
            return _troubled(Phase.BLOCKED, trouble)
    return None


def _unready_around_the_engine(pod: Pod, was_ready: bool) -> Standing:
    sidecars = [init for init in pod.spec.init_containers if init.restart_policy == "Always"]
    for container in (*pod.spec.containers, *sidecars):
        if not (status := pod.status_of(container)).ready:
            phase = Phase.FAILED if was_ready or status.restart_count else Phase.STARTING
            return _troubled(phase, troubles.sidecar_unready(pod, container))
    if (ready := pod.condition("Ready")).reason == "ReadinessGatesNotReady":
        return Standing(Phase.STARTING, f"it waits for a readiness gate: {filter_status_message(ready.message)}")
    # The control plane marks the pods of a silent node so, and leaves their containers as they last were.
    return _troubled(Phase.FAILED, troubles.node_lost(pod))


def _before_the_engine(pod: Pod) -> Standing:
    for init in pod.spec.init_containers:
        if (running := pod.status_of(init).state.running) and init.restart_policy != "Always":
            return Standing(Phase.STARTING, f"the init container {init.name} is running", since=running.started_at)
    if not (pod.spec.node_name or pod.status.container_statuses):
        return Standing(Phase.STARTING, "it waits to be scheduled")
    return Standing(Phase.STARTING, "its image is being pulled, or its volumes mounted")
