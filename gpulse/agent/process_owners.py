"""Remembers whose each GPU process is, since one that faults or is killed is gone by the time we hear of it."""

from collections.abc import Sequence

from gpulse.agent.procfs import Process, ProcFs
from gpulse.protocol.report import Gpu, GpuProcess, ProcessOwner

OWNER_TTL_SECONDS = 120


class ProcessOwnerCache:
    def __init__(self, proc: ProcFs) -> None:
        self._proc = proc
        self._seen: dict[int, tuple[float, GpuProcess]] = {}
        self._read_at = 0.0
        self._jobs: dict[int, tuple[int, str | None]] = {}

    def slurm_job(self, process: Process) -> str | None:
        """Read once for each process, since its environment can be large."""
        if process.pid not in self._jobs or self._jobs[process.pid][0] != process.start_ticks:
            self._jobs[process.pid] = (process.start_ticks, self._proc.slurm_job(process.pid))
        return self._jobs[process.pid][1]

    def remember(self, gpus: Sequence[Gpu], now: float) -> None:
        # Those of the last reading are kept however long the interval is.
        since, self._read_at = min(now - OWNER_TTL_SECONDS, self._read_at), now
        living = {one.pid: (now, one) for gpu in gpus for one in gpu.processes or () if one.name}
        kept = {pid: seen for pid, seen in self._seen.items() if seen[0] >= since}
        self._seen = kept | living  # replaced whole, as another thread reads it
        self._jobs = {pid: job for pid, job in self._jobs.items() if pid in self._seen}

    def complete(self, owner: ProcessOwner) -> ProcessOwner:
        if (seen := self._seen.get(owner.pid)) is None:
            return owner
        return ProcessOwner.model_validate(owner.model_dump() | seen[1].model_dump(exclude_none=True))
