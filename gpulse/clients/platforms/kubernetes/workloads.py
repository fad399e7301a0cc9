"""Tracks the workloads behind a selector that matches several, since they may serve different models."""

from collections import defaultdict
from datetime import datetime, timedelta

from gpulse.clients.platforms.base import InstancePhase, PlatformSnapshot, SelectedWorkload
from gpulse.clients.platforms.kubernetes.discovery.stacks import owner_of, workload_of
from gpulse.clients.platforms.kubernetes.groups import PodGroup
from gpulse.clients.platforms.kubernetes.objects import Pod
from gpulse.diagnosis.launch import Launch
from gpulse.diagnosis.launch_redaction import safe_launch

_RETENTION = timedelta(hours=1)
_MAX_WORKLOADS = 20
_MAX_LABELS = 20
_KNATIVE_SERVICE = "serving.knative.dev/service"  # makes a Deployment for each revision
_PASSING_LABELS = ("hash", "revision", "pod-name", "-index", "group-key", "generation", "uid")


def _workload_name(pod: Pod) -> str:
    """Return a name that the pods of one workload share, whichever revision they have."""
    kind, owner = owner_of(pod.metadata)
    if kind == "Deployment":  # a rollout may change the very labels by which its stack names it
        return pod.metadata.labels.get(_KNATIVE_SERVICE, owner)
    if kind != "Pod":
        return str(workload_of(pod.metadata))
    return ",".join(f"{name}={value}" for name, value in sorted(_lasting_labels(pod).items()))


def _lasting_labels(pod: Pod) -> dict[str, str]:
    labels = pod.metadata.labels.items()
    return {name: value for name, value in labels if not any(word in name.lower() for word in _PASSING_LABELS)}


def add_workloads(
    snapshot: PlatformSnapshot, groups: list[PodGroup], earlier: PlatformSnapshot | None, now: datetime
) -> None:
    """List the workloads, if there are several. One whose pods are gone stays for an hour, or while it is lost."""
    staying = {instance.key for instance in snapshot.instances if instance.phase is not InstancePhase.DRAINING}
    members = defaultdict(list)
    for group in (group for group in groups if group.key in staying):
        members[_workload_name(group.leader.pod)].append(group)
    known = {workload.name: workload for workload in earlier.workloads} if earlier else {}
    current = [_described(name, own, known.get(name), now) for name, own in members.items()]
    gone = [
        workload.model_copy(update={"gone_at": workload.gone_at or now})
        for name, workload in known.items()
        if name not in members and not staying & {*workload.instances}
        if workload.is_lost or now - (workload.gone_at or now) < _RETENTION
    ]
    if len(workloads := [*current, *gone][:_MAX_WORKLOADS]) > 1:
        shared = set.intersection(*(set(workload.labels.items()) for workload in current)) if current[1:] else set()
        for workload in workloads:
            workload.labels = dict([label for label in workload.labels.items() if label not in shared][:_MAX_LABELS])
        snapshot.workloads = workloads


def _described(name: str, groups: list[PodGroup], known: SelectedWorkload | None, now: datetime) -> SelectedWorkload:
    pods = [group.leader.pod for group in groups]
    common = set.intersection(*(set(_lasting_labels(pod).items()) for pod in pods))
    times = [pod.metadata.creation_timestamp or now for pod in pods]
    launch = groups[0].leader.launch
    return SelectedWorkload(
        name=name,
        instances=[group.key for group in groups],
        labels=dict(sorted(common)),
        model=_served_name(safe_launch(launch)) if launch else None,
        created_at=min([*times, known.created_at] if known else times),
    )


def _served_name(launch: Launch) -> str | None:
    name = next(iter((launch.flags.get("served-model-name") or launch.model or "").split()), None)
    return None if name is None or "$" in name else name
