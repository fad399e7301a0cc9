"""Builds the cause, summary and fix for each problem that a pod's status can show."""

from gpulse.clients.platforms.base import PlatformProblem
from gpulse.clients.platforms.kubernetes.groups import PodGroup
from gpulse.clients.platforms.kubernetes.messages import filter_status_message
from gpulse.clients.platforms.kubernetes.objects import ContainerStateDetail, ObjectCondition, Pod, PodContainer

_PULL = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "RegistryUnavailable")
_CONFIG = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_EVICTION_FIXES = {
    "ephemeral": "Keep the weights and caches on a volume, or raise its ephemeral-storage request and limit.",
    "emptydir": "Raise that emptyDir's sizeLimit, or keep the weights on a persistent volume.",
    "diskpressure": "Free the node's disk, and keep the weights and caches on a volume.",
    "memory": "Set its memory request to what it really uses, and equal to its limit, so that others go first.",
}


def _status_evidence(pod: Pod, reason: str, message: str) -> list[str]:
    words = ": ".join(filter(None, [reason, filter_status_message(message)]))
    return [f"Kubernetes says of {pod.name}: {words}"] if words else []


def unschedulable(pod: Pod, condition: ObjectCondition) -> PlatformProblem:
    summary = "no node can take its pod"
    fix = "Make its requests, node selector, tolerations and volumes fit a node, as the scheduler's message says."
    if condition.reason == "SchedulingGated":
        summary, fix = "a scheduling gate holds its pod back", "See the queue or the quota that set the gate."
    elif any(f"Insufficient {maker}.com/" in condition.message for maker in ("nvidia", "amd")):
        summary = "no node has a free GPU for its pod"
        fix = (
            "Free a GPU or add a node. If `kubectl describe node` lists no GPU at all, the device plugin is not running"
            " there. In a rolling update with no spare GPU, set maxSurge to 0."
        )
    evidence = _status_evidence(pod, condition.reason, condition.message)
    return PlatformProblem(cause="unschedulable", summary=summary, fix=fix, evidence=evidence)


def cannot_start(pod: Pod, container: PodContainer, waiting: ContainerStateDetail) -> PlatformProblem | None:
    evidence = _status_evidence(pod, waiting.reason, waiting.message)
    if waiting.reason in _PULL:
        fix = "Check the image's name and tag, the pull secret, and that the node can reach the registry."
        if "no space left" in waiting.message:
            fix = "Free the node's disk, or give it a larger one: the image does not fit."
        summary = f"the image {container.image} cannot be pulled"
        return PlatformProblem(cause="image-pull-failed", summary=summary, fix=fix, evidence=evidence)
    if waiting.reason in _CONFIG:
        fix = "Create the Secret, ConfigMap or key that the message names, or correct the container's spec."
        summary = f"the container {container.name} cannot be created"
        return PlatformProblem(cause="container-config-error", summary=summary, fix=fix, evidence=evidence)
    return None


def could_not_run(pod: Pod, container: PodContainer, ended: ContainerStateDetail) -> PlatformProblem:
    return PlatformProblem(
        cause="container-config-error",
        summary=f"the runtime could not start the container {container.name}",
        fix="Correct its command, its mounts or the node's GPU runtime, as the message says.",
        evidence=_status_evidence(pod, ended.reason, ended.message),
    )


def removed(pod: Pod) -> PlatformProblem:
    """Describe a pod that the kubelet evicted or refused to admit."""
    reason, message = pod.status.reason, pod.status.message
    evidence = _status_evidence(pod, reason, message)
    if reason.startswith(("OutOf", "UnexpectedAdmission", "NodeAffinity")):
        fix = "See that the node's device plugin is running and its GPUs are healthy, then delete the failed pod."
        return PlatformProblem(
            cause="unschedulable", summary="its node turned the pod away", fix=fix, evidence=evidence
        )
    fixes = (fix for word, fix in _EVICTION_FIXES.items() if word in message.lower())
    fix = next(fixes, "See what the node was short of, or why it went away, and keep a spare replica on another.")
    return PlatformProblem(cause="evicted", summary="its pod was evicted from its node", fix=fix, evidence=evidence)


def node_lost(pod: Pod) -> PlatformProblem:
    return PlatformProblem(
        cause="node-not-ready",
        summary=f"its pod is marked not ready, as when its node {pod.spec.node_name} stops reporting".replace(
            "  ", " "
        ),
        fix="Check the node and its kubelet. Kubernetes replaces the pod in five minutes, unless in a StatefulSet.",
        evidence=_status_evidence(pod, pod.status.reason, pod.status.message),
    )


def not_restarted(pod: Pod, container: PodContainer, ended: ContainerStateDetail) -> PlatformProblem:
    return PlatformProblem(
        cause="host-oom-kill" if ended.reason == "OOMKilled" else "unhealthy",
        summary=f"the container {container.name} has ended, and has not been started again yet",
        fix="See the incident about its exit.",
        evidence=_status_evidence(pod, ended.reason, f"exit status {ended.exit_code}"),
    )


def unready(pod: Pod, container: PodContainer) -> PlatformProblem:
    return PlatformProblem(
        cause="unhealthy",
        summary=f"the container {container.name} was ready, and now fails its readiness probe",
        fix=f"Read `kubectl logs {pod.name} -c {container.name}`. If it is just busy, raise the timeoutSeconds.",
    )


def sidecar_unready(pod: Pod, container: PodContainer) -> PlatformProblem:
    waiting = pod.status_of(container).state.waiting or ContainerStateDetail()
    return PlatformProblem(
        cause="sidecar-not-ready",
        summary=f"the engine is ready, but the container {container.name} beside it is not, so it gets no traffic",
        fix=f"Read `kubectl logs {pod.name} -c {container.name}`, with --previous if it has restarted.",
        evidence=_status_evidence(pod, waiting.reason, waiting.message),
    )


def missing_ranks(group: PodGroup) -> PlatformProblem:
    count = len(group.live)
    return PlatformProblem(
        cause="rank-missing",
        summary=f"only {count} of its {group.size} ranks have a pod" if group.has_leader else "its leader has no pod",
        fix="See that the selector matches every rank, and why the other pods are not made, such as a quota.",
        evidence=[f"It has {', '.join(map(group.describe, group.live))}."],
    )
