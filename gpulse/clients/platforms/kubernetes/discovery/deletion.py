"""Tells a workload that was deleted from one that has lost its pods."""

from datetime import datetime, timedelta

from gpulse.clients.platforms.base import Disappearance
from gpulse.clients.platforms.kubernetes.discovery.stacks import owner_of
from gpulse.clients.platforms.kubernetes.objects import KubernetesWorkload, Pod
from gpulse.clients.platforms.kubernetes.state import KubernetesState, LastPods

LISTED_OWNERS = ("Deployment", "StatefulSet")
_AT_ONCE = timedelta(seconds=10)
_MAX_OVERDUE = timedelta(minutes=5)


def remember_pods(state: KubernetesState, pods: list[Pod]) -> None:
    """Keep what the pods show about how they may end, for the poll that no longer finds them."""
    if not pods:
        return
    failed = {pod.identity for pod in pods if _has_failed(pod)}
    if unfinished := [pod for pod in pods if not pod.is_finished]:
        state.last_pods = describe_last_pods(unfinished, state.last_pods)
        state.were_pods_disrupted = len(state.last_pods.disrupted) == len(unfinished)
    elif failed - set(state.failed_pods):  # a pod that failed while others still served says nothing of their end
        state.were_pods_disrupted = True
    state.failed_pods = sorted(failed)
    state.has_listed_owner = all(owner_of(pod.metadata)[0] in LISTED_OWNERS for pod in pods)


def describe_last_pods(pods: list[Pod], earlier: LastPods) -> LastPods:
    """Describe pods, of which there is at least one. A disruption is remembered while its pod terminates."""
    deleted = [at for pod in pods if (at := pod.deleted_at)]
    is_at_once = len(deleted) == len(pods) and max(deleted) - min(deleted) <= _AT_ONCE
    return LastPods(
        owner_kind=owner_of(pods[0].metadata)[0],
        disrupted=[
            pod.identity
            for pod in pods
            if _is_disrupted(pod) or _has_failed(pod) or (pod.deleted_at and pod.identity in earlier.disrupted)
        ],
        # Those that have exited since the last poll were deleted together with these.
        terminated_together=max(len(pods), earlier.terminated_together) if is_at_once else 0,
        is_autoscaled=all(map(_is_autoscaled, pods)),
        has_served=earlier.has_served or any(pod.condition("Ready").status == "True" for pod in pods),
    )


def disappearance_of(last: LastPods, earlier: Disappearance | None, now: datetime) -> Disappearance:
    return earlier or Disappearance(at=now, owner_kind=last.owner_kind, terminated_together=last.terminated_together)


def is_deletion_in_doubt(state: KubernetesState, pods: list[Pod], owners: list[KubernetesWorkload] | None) -> bool:
    """Return whether a workload that seems deleted may instead be unable to replace its pods, as under a quota."""
    last = state.last_pods
    if owners or (owners is not None and state.has_listed_owner) or not all(pod.is_finished for pod in pods):
        return False
    is_own_workload = last.owner_kind == "Pod" and last.terminated_together > 0
    return last.has_served and not (last.is_autoscaled or is_own_workload)


def is_deleted(
    state: KubernetesState,
    pods: list[Pod],
    owners: list[KubernetesWorkload] | None,
    are_owners_refused: bool,
    now: datetime,
) -> bool:
    """Return whether a workload with no serving pod was deleted. `owners` is None if they could not be listed.

    A controller replaces a lost pod at once, if only with a pending one. So pods that end undisturbed, and are not
    replaced, were most likely removed on purpose.
    """
    if owners:
        return all(owner.metadata.deletion_timestamp for owner in owners)
    if owners is None and not are_owners_refused:
        return False
    # A deleted owner takes its failed pods with it.
    if owners is not None and state.has_listed_owner and all(pod.deleted_at or not _has_failed(pod) for pod in pods):
        return True
    # A pod that never finishes terminating blocks its replacement in a StatefulSet, or in a rollout with `Recreate`.
    if any(now - (pod.metadata.deletion_timestamp or now) > _MAX_OVERDUE for pod in pods):
        return False
    return not state.were_pods_disrupted and all(pod.deleted_at or pod.is_finished for pod in pods)


def _is_autoscaled(pod: Pod) -> bool:
    labels = pod.metadata.labels
    return "serving.knative.dev/service" in labels or labels.get("app.kubernetes.io/managed-by") == "kubeai"


def _has_failed(pod: Pod) -> bool:
    """Return whether the pod has ended, and not because it was deleted or had completed.

    Its phase shows only its engine's exit code, so a deleted pod may be Failed, and an evicted one Succeeded.
    """
    return pod.is_finished and (_is_disrupted(pod) or (pod.status.phase == "Failed" and pod.deleted_at is None))


def _is_disrupted(pod: Pod) -> bool:
    """Return whether the pod is being evicted or preempted, or is on a node that has stopped reporting."""
    ready, statuses = pod.condition("Ready"), pod.status.container_statuses
    are_containers_ready = bool(statuses) and all(status.ready for status in statuses)
    is_node_lost = are_containers_ready and ready.status == "False" and ready.reason != "ReadinessGatesNotReady"
    return (
        pod.condition("DisruptionTarget").status == "True"
        or pod.status.reason in ("Evicted", "Preempting", "NodeLost", "NodeShutdown", "Terminated")
        or (is_node_lost and pod.deleted_at is None)
    )
