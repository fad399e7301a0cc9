"""Counts the OOM kills in an engine's cgroup, and keeps those that can only have been the engine's."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from pydantic import BaseModel

from gpulse.agent.oom_kills import KernelOomKill
from gpulse.agent.process_table import ProcessTable
from gpulse.agent.procfs import ProcFs, list_directory, read_counter, read_text

# A server can take this long to notice that its core has been killed, and to end.
OOM_EVIDENCE_SECONDS = 180
_MEMBERSHIP = re.compile(r"^\d+:([^:]*):(.*)$", re.MULTILINE)
# People start what they like in these, and a process that lives between two readings is never seen.
_ALWAYS_SHARED = re.compile(r"/|.*/(?:session-[^/]*\.scope|init\.scope|(?:sshd?|crond?)\.service)|/user\.slice")
_HELPER_PROGRAMS = {"tee", "cat", "logger", "ts", "sleep", "tail", "tini", "dumb-init", "docker-init", "catatonit"}
_NO_LIMIT_BYTES = 2**60  # version 1 writes a huge number for no limit
_MAX_SIBLINGS = 200


class Cgroup(BaseModel):
    name: str  # as the kernel log spells it
    root: Path
    version: int
    inode: int | None = None  # systemd makes a new cgroup of the same name when it restarts a service
    kills: int | None = None
    limit_bytes: int | None = None
    exclusive: bool = False
    siblings: dict[str, int] = {}  # their counts, and the parent's under "."
    unclaimed: int = 0
    own_kills: list[tuple[float, int]] = []

    @classmethod
    def of(cls, proc: ProcFs, root: Path, pid: int) -> "Cgroup | None":
        names = dict(_MEMBERSHIP.findall(proc.text(pid, "cgroup")))
        name = next((name for controllers, name in names.items() if "memory" in controllers.split(",")), None)
        cgroup = cls(name=name, root=root / "memory", version=1) if name else None
        if not name and "" in names:
            cgroup = cls(name=names[""], root=root, version=2)
        # From inside another cgroup namespace the path climbs out of what is mounted.
        return cgroup if cgroup and ".." not in cgroup.name.split("/") else None

    @property
    def folder(self) -> Path:
        return self.root / self.name.lstrip("/")

    def observe(
        self, table: ProcessTable, pids: Collection[int], lost_process: bool, kills: Sequence[KernelOomKill], now: float
    ) -> None:
        """`pids` are all that the engine has had of late, and `kills` the kernel log's since the last reading."""
        count = self._own_count()
        exclusive = self._is_exclusive(table, pids)
        if count is None:
            rise, self.siblings = self._rise_in_parent(), {}
        else:
            rise = max(0, count - self.kills) if self.kills is not None else 0
            self.kills, self.limit_bytes = count, self._limit()
            self.siblings = self._read_siblings() if self.version == 2 and exclusive else {}
        if named := sum(kill.pid in pids for kill in kills):
            self.own_kills.append((now, min(named, rise)))
            rise = 0
        elif kills or not self.exclusive:
            rise = 0
        # The count rises before the victim has gone, so the two may fall on either side of a reading.
        if lost_process and rise + self.unclaimed:
            self.own_kills.append((now, rise + self.unclaimed))
        self.unclaimed = 0 if lost_process else rise
        self.own_kills = [(at, number) for at, number in self.own_kills if now - at <= OOM_EVIDENCE_SECONDS]
        self.exclusive = exclusive

    def kills_of_engine(self) -> int | None:
        """None where a kill could not have been seen, or not told from a neighbour's."""
        count = sum(number for _, number in self.own_kills)
        return count if count or (self.exclusive and self._own_count() is not None) else None

    def _own_count(self) -> int | None:
        try:
            inode = self.folder.stat().st_ino
        except OSError:
            return None
        self.inode = self.inode or inode
        return self._count(self.folder) if inode == self.inode else None

    def _count(self, folder: Path) -> int | None:
        return read_counter(folder / ("memory.events" if self.version == 2 else "memory.oom_control"), "oom_kill")

    def _limit(self) -> int | None:
        """The tightest on the way up: a pod's limit is on the parent of its containers."""
        file = "memory.max" if self.version == 2 else "memory.limit_in_bytes"
        folders = [folder for folder in (self.folder, *self.folder.parents) if folder.is_relative_to(self.root)]
        limits = [int(text) for folder in folders if (text := read_text(folder / file).strip()).isdigit()]
        return min((limit for limit in limits if limit < _NO_LIMIT_BYTES), default=None)

    def _is_exclusive(self, table: ProcessTable, pids: Collection[int]) -> bool:
        if _ALWAYS_SHARED.fullmatch(self.name):
            return False
        wrappers = {ancestor.pid for pid in pids for ancestor in table.ancestors(pid)}
        inside = (table.processes.get(int(pid)) for pid in read_text(self.folder / "cgroup.procs").split())
        return all(
            process is None or process.pid in pids or process.pid in wrappers or process.command in _HELPER_PROGRAMS
            for process in inside
        )

    def _read_siblings(self) -> dict[str, int]:
        parent = self.folder.parent
        # A child cgroup is a folder, and the rest are files named after their controller.
        files = ("cgroup.", "cpu.", "cpuset.", "memory.", "io.", "pids.", "hugetlb.", "misc.", "rdma.")
        names = [name for name in list_directory(parent) if name != self.folder.name and not name.startswith(files)]
        if len(names) > _MAX_SIBLINGS or self._count(parent) is None:
            return {}
        counts = {name: count for name in names if (count := self._count(parent / name)) is not None}
        # Our own count stays in the parent's, so the parent is read net of it.
        return {**counts, ".": (self._count(parent) or 0) - (self.kills or 0)}

    def _rise_in_parent(self) -> int:
        """A container's cgroup goes with it, but in version 2 its kills stay in the parent's count."""
        before = self.siblings
        after = self._read_siblings() if before else {}
        if not after or before.keys() - after.keys():
            return 0  # another cgroup went at the same time, and the kill may have been there
        elsewhere = sum(count - before.get(name, 0) for name, count in after.items() if name != ".")
        return max(0, after["."] - before["."] - elsewhere)
