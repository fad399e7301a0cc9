"""Finds the unplanned exits of containers and pods in a pod's status."""

import signal
from dataclasses import dataclass
from datetime import datetime

from gpulse.clients.platforms.kubernetes.engines import EnginePod
from gpulse.clients.platforms.kubernetes.objects import ContainerStateDetail, PodContainer
from gpulse.clients.platforms.kubernetes.phases import essential_containers

_SIGNALS = {128 + number: number.name for number in signal.Signals}


@dataclass(frozen=True)
class ContainerExit:
    """One exit of a container, or the removal of its whole pod."""

    engine_pod: EnginePod
    container: PodContainer
    state: ContainerStateDetail
    count: int  # the container's number of exits, including this one
    at: datetime
    is_previous: bool = False  # the container has restarted since, so its log must be requested with `previous=true`
    is_pod_removal: bool = False  # the kubelet ended the whole pod, as in an eviction

    @property
    def counter(self) -> str:
        """Return the key under which this container's exits are counted."""
        return f"{self.engine_pod.pod.identity}/{'' if self.is_pod_removal else self.container.name}"

    @property
    def id(self) -> str:
        return f"{self.counter}/{self.count}"

    @property
    def is_engine(self) -> bool:
        return self.container is self.engine_pod.container

    @property
    def is_oom_kill(self) -> bool:
        """Return whether the reason is OOMKilled. Status 137 is not enough: any SIGKILL causes it."""
        return self.state.reason == "OOMKilled"

    @property
    def run_seconds(self) -> float | None:
        started_at, finished = self.state.started_at, self.state.finished_at
        # Kubernetes gives a container that never ran a start time in 1970.
        return (
            max((finished - started_at).total_seconds(), 0)
            if started_at and finished and started_at.year > 1970
            else None
        )

    def how(self, pod: str) -> str:
        if self.is_pod_removal:
            return f"Kubernetes ended the pod {pod}: {self.engine_pod.pod.status.reason}"
        which, code = (
            f"the {'init ' * (not self.is_engine)}container {self.container.name} of {pod}",
            self.state.exit_code,
        )
        if code is None and not self.is_oom_kill:
            return f"{which} was restarted"
        if self.is_oom_kill:
            limit = self.container.resources.limits.get("memory")
            return f"{which} was OOMKilled{f', with a memory limit of {limit}' if limit else ''}"
        return f"{which} exited with status {code}{f' ({_SIGNALS[code]})' if code in _SIGNALS else ''}"


def last_exits(engine_pod: EnginePod, now: datetime) -> list[ContainerExit]:
    """Return the latest exit of each container whose exit fails the replica. Kubernetes keeps no earlier exits."""
    pod = engine_pod.pod
    if pod.status.phase == "Succeeded":
        return []
    if pod.status.phase == "Failed" and pod.status.reason:
        state = engine_pod.status.state.terminated or ContainerStateDetail()
        changes = [condition.last_transition_time for condition in pod.status.conditions]
        at = state.finished_at or max(filter(None, changes), default=pod.metadata.creation_timestamp or now)
        exits = [ContainerExit(engine_pod, engine_pod.container, state, 1, at, is_pod_removal=True)]
    else:
        exits = [
            container_exit
            for container in essential_containers(engine_pod)
            if (container_exit := _last_exit(engine_pod, container, now))
        ]
    deleted_at = pod.deleted_at
    return [
        container_exit
        for container_exit in exits
        if not deleted_at
        or container_exit.at < deleted_at
        or (container_exit.is_previous and container_exit.at == deleted_at)
    ]


def _last_exit(engine_pod: EnginePod, container: PodContainer, now: datetime) -> ContainerExit | None:
    status = engine_pod.pod.status_of(container)
    state = status.state.terminated or status.last_state.terminated
    started_at = status.state.running and status.state.running.started_at
    if state is None and started_at and status.restart_count and container is engine_pod.container:
        state = ContainerStateDetail(
            finishedAt=started_at
        )  # the kubelet has garbage-collected the old container and its status
    if state is None or (container is not engine_pod.container and state.exit_code == 0):
        return None
    # `restartCount` rises when the container restarts, not when it exits.
    count = max(status.restart_count + (status.state.running is None), 1)
    return ContainerExit(
        engine_pod, container, state, count, state.finished_at or now, is_previous=status.state.terminated is None
    )
