"""Finds which cards Slurm has given to jobs. The controller is asked once a minute, and when the jobs here change."""

import re
import socket
import time
from collections.abc import Mapping, Sequence

from gpulse.agent.background import BackgroundCall
from gpulse.agent.procfs import Process, ProcFs, list_directory, read_text
from gpulse.agent.schedulers import scontrol
from gpulse.agent.schedulers.allocations import GpuAllocations
from gpulse.protocol.report import Gpu

_QUERY_INTERVAL_SECONDS, _STALE_SECONDS = 60, 180
_WAIT_SECONDS = 0.5
_MAX_JOBS_PER_QUERY = 8
_STEP = re.compile(r"slurmstepd: \[(\d{1,12})\.")


class SlurmReader:
    def __init__(self, proc: ProcFs) -> None:
        self._proc = proc
        self._asking = BackgroundCall[None]("Slurm's allocations", _WAIT_SECONDS)
        self._asked_at = self._answered_at = float("-inf")
        self._asked_of: set[str] = set()
        self._state: scontrol.SlurmNode | None = None
        self._jobs: dict[str, scontrol.SlurmJob] = {}

    def read(self, processes: Mapping[int, Process], gpus: Sequence[Gpu]) -> GpuAllocations | None:
        """None where Slurm does not run, or manages no GPU."""
        daemons = [one for one in processes.values() if one.command in ("slurmd", "slurmstepd")]
        if not daemons:
            return None
        jobs = {match[1] for one in daemons if (match := _STEP.match(" ".join(one.arguments)))}
        if jobs != self._asked_of or time.monotonic() - self._asked_at > _QUERY_INTERVAL_SECONDS:
            self._asking.run(lambda: self._ask(_node_name(daemons), jobs))
        state = self._state if time.monotonic() - self._answered_at < _STALE_SECONDS else None
        if state is None:
            return GpuAllocations("slurm", "Slurm runs here, and the agent gets no answer from `scontrol show node`")
        return self._grants(state, [gpu for gpu in gpus if gpu.index is not None]) if state.gpu_count else None

    def _ask(self, node: str, jobs: set[str]) -> None:
        self._asked_at, self._asked_of = time.monotonic(), jobs
        self._state = scontrol.parse_node(scontrol.show("node", node) or "")
        self._answered_at = time.monotonic()
        known = {number: job for number, job in self._jobs.items() if number in jobs}
        for number in sorted(jobs - known.keys())[:_MAX_JOBS_PER_QUERY] if self._state and self._state.used else ():
            # Where jobs are private the answer is a refusal, and asking again would not change it.
            known[number] = scontrol.parse_job(scontrol.show("job", number) or "", node)
        self._jobs = known

    def _grants(self, state: scontrol.SlurmNode, gpus: Sequence[Gpu]) -> GpuAllocations:
        grants = GpuAllocations("slurm", f"Slurm has this node as {state.closed_as}" if state.closed_as else None)
        if state.used == frozenset():
            return grants
        if state.used is None or not self._numbers_agree(state, gpus):
            grants.doubt = "Slurm has handed out cards here, and which they are cannot be told"
            return grants
        for gpu in gpus:
            if gpu.index in state.used:
                jobs = [(number, job.user) for number, job in self._jobs.items() if gpu.index in job.indexes]
                grants.give(gpus, gpu.uuid, *(jobs[0] if jobs else (None, None)))
        return grants

    def _numbers_agree(self, state: scontrol.SlurmNode, gpus: Sequence[Gpu]) -> bool:
        """Slurm counts in NVML's order or in that of the device files, as gres.conf has it. They can differ."""
        if state.gpu_count != len(gpus) or any(gpu.mig_enabled for gpu in gpus):
            return False
        folder, minors = self._proc.root / "driver/nvidia/gpus", {}
        for address in list_directory(folder):
            if match := re.search(r"Device Minor:\s*(\d+)", read_text(folder / address / "information")):
                minors[address[-10:].lower()] = int(match[1])
        by_file = sorted(gpus, key=lambda gpu: minors.get((gpu.pci_bus_id or "")[-10:].lower(), gpu.index or 0))
        used = state.used or frozenset()
        return all((place in used) == (gpu.index in used) for place, gpu in enumerate(by_file))


def _node_name(daemons: Sequence[Process]) -> str:
    given = (re.search(r" -N ?(\w[\w.-]*)", " ".join(daemon.arguments)) for daemon in daemons)
    return next((match[1] for match in given if match), socket.gethostname().partition(".")[0])
