"""Adds the schedulers' word to the cards of a reading."""

from collections.abc import Mapping

from gpulse.agent.procfs import HostPaths, Process, ProcFs
from gpulse.agent.schedulers.kubelet import KubeletReader
from gpulse.agent.schedulers.slurm import SlurmReader
from gpulse.protocol.report import MAX_ALLOCATIONS, Gpu, Scheduler


class SchedulerReader:
    def __init__(self, proc: ProcFs, roots: HostPaths) -> None:
        self._sources = (KubeletReader(proc, roots), SlurmReader(proc))
        self.schedulers: list[Scheduler] | None = None

    def with_allocations(self, gpus: list[Gpu], processes: Mapping[int, Process]) -> list[Gpu]:
        found = [grants for source in self._sources if gpus and (grants := source.read(processes, gpus))]
        self.schedulers = [Scheduler(name=grants.scheduler, doubt=grants.doubt) for grants in found] or None
        if not found:
            return gpus
        given = [[one for grants in found for one in grants.by_gpu.get(gpu.uuid, [])] for gpu in gpus]
        return [
            gpu.model_copy(update={"allocations": allocations[:MAX_ALLOCATIONS] or None})
            for gpu, allocations in zip(gpus, given, strict=True)
        ]

    def unread(self) -> list[Scheduler] | None:
        """For a report that had to go without its processes, and so without allocations."""
        doubt = "the agent could not read the node's processes in time"
        return [Scheduler(name=one.name, doubt=doubt) for one in self.schedulers or []] or None
