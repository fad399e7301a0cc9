"""The ends of containers and pods that nobody asked for."""

import signal
from dataclasses import dataclass
from datetime import datetime

from gpulse.clients.platforms.kubernetes.engines import EnginePod
from gpulse.clients.platforms.kubernetes.objects import ContainerStateDetail, PodContainer
from gpulse.clients.platforms.kubernetes.phases import essential_containers

_SIGNALS = {128 + number: number.name for number in signal.Signals}


@dataclass(frozen=True)
class ContainerExit:
    of: EnginePod
    container: PodContainer
    state: ContainerStateDetail
    count: int  # how often this container has ended, with this time
    at: datetime
    is_previous: bool = False  # as the log's route calls it
    is_of_pod: bool = False  # the kubelet removed all of it

    @property
    def counter(self) -> str:
        return f"{self.of.pod.identity}/{'' if self.is_of_pod else self.container.name}"

    @property
    def id(self) -> str:
        return f"{self.counter}/{self.count}"

    @property
    def is_of_engine(self) -> bool:
        return self.container is self.of.container

    @property
    def is_oom_kill(self) -> bool:
        """Status 137 is any SIGKILL, a probe's among them."""
        return self.state.reason == "OOMKilled"

    @property
    def run_seconds(self) -> float | None:
        began, finished = self.state.started_at, self.state.finished_at
        # A container that never ran is dated 1970.
        return max((finished - began).total_seconds(), 0) if began and finished and began.year > 1970 else None

    def how(self, pod: str) -> str:
        if self.is_of_pod:
            return f"Kubernetes ended the pod {pod}: {self.of.pod.status.reason}"
        which, code = (
            f"the {'init ' * (not self.is_of_engine)}container {self.container.name} of {pod}",
            self.state.exit_code,
        )
        if code is None and not self.is_oom_kill:
            return f"{which} was restarted"
        if self.is_oom_kill:
            limit = self.container.resources.limits.get("memory")
            return f"{which} was OOMKilled{f', with a memory limit of {limit}' if limit else ''}"
        return f"{which} exited with status {code}{f' ({_SIGNALS[code]})' if code in _SIGNALS else ''}"


def last_exits(one: EnginePod, now: datetime) -> list[ContainerExit]:
    """Kubernetes keeps only the last of each container."""
    pod = one.pod
    if pod.status.phase == "Succeeded":
        return []
    if pod.status.phase == "Failed" and pod.status.reason:
        state = one.status.state.terminated or ContainerStateDetail()
        changes = [condition.last_transition_time for condition in pod.status.conditions]
        at = state.finished_at or max(filter(None, changes), default=pod.metadata.creation_timestamp or now)
        ends = [ContainerExit(one, one.container, state, 1, at, is_of_pod=True)]
    else:
        ends = [end for container in essential_containers(one) if (end := _last_exit(one, container, now))]
    deleted_at = pod.deleted_at
    return [end for end in ends if not deleted_at or end.at < deleted_at or (end.is_previous and end.at == deleted_at)]


def _last_exit(one: EnginePod, container: PodContainer, now: datetime) -> ContainerExit | None:
    status = one.pod.status_of(container)
    state = status.state.terminated or status.last_state.terminated
    began = status.state.running and status.state.running.started_at
    if state is None and began and status.restart_count and container is one.container:
        state = ContainerStateDetail(
            finishedAt=began
        )  # the kubelet has cleared the old container away, and its status with it
    if state is None or (container is not one.container and state.exit_code == 0):
        return None
    # The count rises when the container is started again, and not when it ends.
    count = max(status.restart_count + (status.state.running is None), 1)
    return ContainerExit(
        one, container, state, count, state.finished_at or now, is_previous=status.state.terminated is None
    )
