"""Remembers who owns each GPU process, because a process that faults or is killed is gone before its event is read."""

from collections.abc import Sequence
from dataclasses import asdict

from gpulse.agent.procfs import Process, ProcFs
from gpulse.protocol.report import Gpu, GpuProcess, ProcessOwner

OWNER_TTL_SECONDS = 120


class ProcessOwnerCache:
    def __init__(self, proc: ProcFs) -> None:
        self._proc = proc
        self._recent: dict[int, tuple[float, GpuProcess]] = {}
        self._read_at = 0.0
        self._slurm_jobs: dict[int, tuple[int, str | None]] = {}

    def slurm_job(self, process: Process) -> str | None:
        """Return the process's Slurm job id. It is read once per process, since the environment can be large."""
        if process.pid not in self._slurm_jobs or self._slurm_jobs[process.pid][0] != process.start_ticks:
            self._slurm_jobs[process.pid] = (process.start_ticks, self._proc.slurm_job(process.pid))
        return self._slurm_jobs[process.pid][1]

    def remember(self, gpus: Sequence[Gpu], now: float) -> None:
        # The previous scan's processes are always kept, however long the interval is.
        since, self._read_at = min(now - OWNER_TTL_SECONDS, self._read_at), now
        living = {process.pid: (now, process) for gpu in gpus for process in gpu.processes or () if process.name}
        kept = {pid: entry for pid, entry in self._recent.items() if entry[0] >= since}
        self._recent = kept | living  # replaced whole, as another thread reads it
        self._slurm_jobs = {pid: job for pid, job in self._slurm_jobs.items() if pid in self._recent}

    def complete(self, owner: ProcessOwner) -> ProcessOwner:
        """Return the owner with the user, container, job and engine that were recorded for its pid."""
        if (entry := self._recent.get(owner.pid)) is None:
            return owner
        recorded = {name: value for name, value in asdict(entry[1]).items() if value is not None}
        return ProcessOwner.model_validate(owner.model_dump() | recorded)
