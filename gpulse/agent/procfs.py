"""Reads /proc. Processes exit at any moment or belong to other users, so anything unreadable is empty or None."""

import functools
import os
import pwd
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpulse.protocol.report import Gpu

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_FORKED_WITHOUT_EXEC = 0x40
_MAX_READ_BYTES = 1024 * 1024
_CONTAINER_ID = re.compile(r"[/:-](?<!conmon-)([0-9a-f]{64})(?:\.scope)?(?=/|$)", re.MULTILINE)
_ANONYMOUS_KIB = re.compile(r"^(?:RssAnon|VmSwap):\s+(\d+) kB$", re.MULTILINE)
_SLURM_JOB = re.compile(r"slurm[^/\n]*/(?:uid_\d+/)?job_(\d+)")
# From Slurm 26.05 on, a job's cgroup is named by its SLUID, a unique id such as sEKNKTV3WPV500.
_SLUID = re.compile(r"slurmstepd\.scope/(s[0-9A-Z]{13})(?=/|$)", re.MULTILINE)
_SLURM_STEP_TITLE = re.compile(r"slurmstepd: \[(\d{1,12})\.")


@dataclass(frozen=True)
class HostPaths:
    """The host's files and directories that the agent reads. Tests replace them with fakes."""

    proc: Path = Path("/proc")
    cgroup: Path = Path("/sys/fs/cgroup")
    kmsg: Path = Path("/dev/kmsg")
    infiniband: Path = Path("/sys/class/infiniband")
    kubelet: Path = Path("/var/lib/kubelet")
    pod_logs: Path = Path("/var/log/pods")


@dataclass(frozen=True, slots=True)
class Process:
    pid: int
    parent: int
    group: int
    start_ticks: int
    command: str  # the kernel's short name
    forked: bool  # the process has forked but not called exec, so it runs its parent's program
    arguments: tuple[str, ...]
    # The kernel's state if it is T (stopped), t (traced) or D (uninterruptible). Other states change too often to keep.
    halt_state: str = ""


@dataclass(frozen=True, slots=True)
class Zombie:
    """A process that has exited, and whose status its parent has not collected."""

    pid: int
    parent: int
    start_ticks: int
    command: str
    exit_code: int | None  # 128 + N for signal N; None for success, which is also what another user's process shows


def read_text(path: str | Path) -> str:
    # This runs for every process on the host, and the built-in `open` would double its cost.
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return ""
    try:
        content = b""
        while len(content) < _MAX_READ_BYTES and (chunk := os.read(descriptor, 16384)):
            content += chunk
        return content.decode(errors="replace")
    except OSError:
        return ""
    finally:
        os.close(descriptor)


def read_counter(path: Path, name: str) -> int | None:
    """Return one counter from a file of `NAME NUMBER` lines."""
    match = re.search(rf"^{name}:? +(\d+)", read_text(path), re.MULTILINE)
    return int(match[1]) if match else None


def list_directory(path: str | Path) -> list[str]:
    try:
        return os.listdir(path)  # noqa: PTH208 (a Path for each of thousands of pids is slow)
    except OSError:
        return []


def container_of(cgroup: str) -> str | None:
    ids = _CONTAINER_ID.findall(cgroup)
    return ids[-1] if ids else None


def slurm_job_of(cgroup: str) -> str | None:
    """Return the job number or the SLUID in a cgroup's path."""
    match = _SLURM_JOB.search(cgroup) or _SLUID.search(cgroup)
    return match[1] if match else None


def slurm_job_of_step(process: Process) -> str | None:
    """Return the job number in the title of a slurmstepd process."""
    match = _SLURM_STEP_TITLE.match(" ".join(process.arguments)) if process.command == "slurmstepd" else None
    return match[1] if match else None


class ProcFs:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.boot_id = read_text(root / "sys/kernel/random/boot_id").strip() or None

    def path(self, pid: int, name: str) -> Path:
        return Path(f"{self.root}/{pid}/{name}")

    def text(self, pid: int, name: str) -> str:
        return read_text(f"{self.root}/{pid}/{name}")

    def pids(self) -> set[int]:
        return {int(name) for name in list_directory(self.root) if name.isdigit()}

    def process(self, pid: int) -> Process | None:
        """Return the process, or None if it has exited or is a zombie."""
        command, fields = self._stat(pid)
        if not fields:
            return None
        arguments = tuple(self.text(pid, "cmdline").rstrip("\0").split("\0"))
        forked = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
        halt_state = fields[0] if fields[0] in "TtD" else ""
        return Process(pid, int(fields[1]), int(fields[2]), int(fields[19]), command, forked, arguments, halt_state)

    def is_alive(self, pid: int, start_ticks: int) -> bool:
        fields = self._stat(pid)[1]
        return bool(fields) and int(fields[19]) == start_ticks

    def child_page_faults(self, pid: int) -> int | None:
        """Return the page faults of the children that the process has waited for. It rises whenever one exits."""
        fields = self._stat(pid)[1]
        return int(fields[8]) if fields else None

    def is_zombie(self, pid: int, start_ticks: int) -> bool:
        fields = self._stat(pid, with_exited=True)[1]
        return bool(fields) and fields[0] == "Z" and int(fields[19]) == start_ticks

    def zombie(self, pid: int) -> Zombie | None:
        head, _, tail = self.text(pid, "stat").rpartition(")")
        fields = tail.split()
        if len(fields) < 50 or fields[0] != "Z":
            return None
        status = int(fields[49])
        code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        return Zombie(pid, int(fields[1]), int(fields[19]), head.partition("(")[2], code or None)

    def started_at(self, process: Process) -> float:
        """Return the start time, computed as Prometheus clients do, so that it matches process_start_time_seconds."""
        return (read_counter(self.root / "stat", "btime") or 0) + process.start_ticks / _TICKS_PER_SECOND

    def user(self, pid: int) -> str | None:
        uids = self._status(pid, "Uid")
        return user_name(uids[0]) if uids else None

    def inner_pid(self, pid: int) -> int:
        """Return the process's pid in its own PID namespace, which is the pid that it prints in its log."""
        return (self._status(pid, "NSpid") or [pid])[-1]

    def anonymous_bytes(self, pid: int) -> int | None:
        """Return the process's anonymous memory, resident or swapped out, which leaves out files and shared memory.

        The kernel keeps these counts, whereas reading `smaps_rollup` walks the page tables and stalls the process.
        """
        sizes = _ANONYMOUS_KIB.findall(self.text(pid, "status"))
        return 1024 * sum(map(int, sizes)) if sizes else None

    def container_id(self, pid: int) -> str | None:
        return container_of(self.text(pid, "cgroup"))

    def slurm_job(self, pid: int) -> str | None:
        """Return the number of the process's Slurm job or, if only that is known, its SLUID."""
        of_cgroup = slurm_job_of(self.text(pid, "cgroup"))
        job = of_cgroup if of_cgroup and of_cgroup.isdecimal() else self.environment(pid).get("SLURM_JOB_ID", "")
        return job if job.isdecimal() else of_cgroup

    def device_minors(self, gpus: Iterable[Gpu]) -> dict[str, int]:
        """Return the N of each GPU's /dev/nvidiaN, by UUID, leaving out those for which the driver does not say."""
        directory, minors = self.root / "driver/nvidia/gpus", {}
        for address in list_directory(directory):
            if match := re.search(r"Device Minor:\s*(\d+)", read_text(directory / address / "information")):
                minors[address[-12:].lower()] = int(match[1])
        addresses = {gpu.uuid: (gpu.pci_bus_id or "")[-12:].lower() for gpu in gpus}
        return {uuid: minors[address] for uuid, address in addresses.items() if address in minors}

    def environment(self, pid: int) -> dict[str, str]:
        pairs = (entry.partition("=") for entry in self.text(pid, "environ").split("\0"))
        return {name: value for name, equals, value in pairs if equals}

    def link(self, pid: int, name: str) -> str | None:
        try:
            return str(self.path(pid, name).readlink())
        except OSError:
            return None

    def _stat(self, pid: int, with_exited: bool = False) -> tuple[str, list[str]]:
        head, _, tail = self.text(pid, "stat").rpartition(")")  # the name may hold brackets and spaces
        fields = tail.split(maxsplit=20)
        is_wanted = len(fields) >= 20 and (with_exited or fields[0] not in "ZX")
        return head.partition("(")[2], fields if is_wanted else []

    def _status(self, pid: int, name: str) -> list[int]:
        match = re.search(rf"^{name}:([\t\d ]+)$", self.text(pid, "status"), re.MULTILINE)
        return [int(number) for number in match[1].split()] if match else []


@functools.lru_cache(maxsize=256)
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
