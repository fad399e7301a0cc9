"""Adds the Kubernetes and Slurm allocations to a report's GPUs."""

from collections.abc import Mapping
from dataclasses import replace

from gpulse.agent.procfs import HostPaths, Process, ProcFs
from gpulse.agent.schedulers.kubelet import KubeletReader
from gpulse.agent.schedulers.slurm import SlurmReader
from gpulse.protocol.report import MAX_ALLOCATIONS, Gpu, Scheduler


class SchedulerReader:
    def __init__(self, proc: ProcFs, roots: HostPaths) -> None:
        self._sources = (KubeletReader(proc, roots), SlurmReader(proc))
        self.schedulers: list[Scheduler] | None = None

    def with_allocations(self, gpus: list[Gpu], processes: Mapping[int, Process]) -> list[Gpu]:
        found = [result for source in self._sources if gpus and (result := source.read(processes, gpus))]
        self.schedulers = [Scheduler(name=result.scheduler, doubt=result.doubt) for result in found] or None
        if not found:
            return gpus
        per_gpu = [[allocation for result in found for allocation in result.by_gpu.get(gpu.uuid, [])] for gpu in gpus]
        return [
            replace(gpu, allocations=allocations[:MAX_ALLOCATIONS] or None)
            for gpu, allocations in zip(gpus, per_gpu, strict=True)
        ]

    def unread(self) -> list[Scheduler] | None:
        """Return the known schedulers, with their allocations marked as uncertain.

        This is for a report whose process scan timed out.
        """
        doubt = "the agent could not read the node's processes in time"
        return [Scheduler(name=scheduler.name, doubt=doubt) for scheduler in self.schedulers or []] or None
