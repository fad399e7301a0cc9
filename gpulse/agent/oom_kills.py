"""Detects OOM kills from /dev/kmsg, or from the kernel's kill counter if /dev/kmsg is not readable."""

import re
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from gpulse.agent.kmsg import Kmsg
from gpulse.agent.procfs import ProcFs, container_of, read_counter, slurm_job_of, user_name
from gpulse.protocol.report import OomKillEvent, ProcessOwner

_VICTIM = re.compile(r"oom-kill:.*task_memcg=([^,]*),task=.*,pid=(\d+)")
_KILLED = re.compile(r"Killed process (\d+) \((.*?)\)(?:,? total-vm|$)")
_UID = re.compile(r"(?:,uid=| UID:)(\d{1,10})\b")
_MAX_KILLS = 200


@dataclass(frozen=True)
class KernelOomKill:
    at: float
    pid: int
    cgroup: str | None
    lines: tuple[str, ...]


class OomKillWatcher:
    def __init__(self, proc: ProcFs, kmsg: Path) -> None:
        self._proc = proc
        self._count = read_counter(proc.root / "vmstat", "oom_kill")
        self._victim: re.Match[str] | None = None
        self.kills: deque[KernelOomKill] = deque(maxlen=_MAX_KILLS)
        self._kmsg = Kmsg(kmsg)
        # Earlier kills emit no event, but are kept: one may explain an engine that exited while the agent was stopped.
        self._read_kills(now=None)

    def new_events(self, now: float) -> list[OomKillEvent]:
        before, self._count = self._count, read_counter(self._proc.root / "vmstat", "oom_kill")
        if self._kmsg.is_open:
            return self._read_kills(now)
        if before is None or self._count is None:
            return []
        numbers = range(before + 1, self._count + 1)[-_MAX_KILLS:]
        return [OomKillEvent(id=f"oom:{self._proc.boot_id}:count-{number}", at=now) for number in numbers]

    def close(self) -> None:
        self._kmsg.close()

    def _read_kills(self, now: float | None) -> list[OomKillEvent]:
        events = []
        for sequence, printed_at, line in self._kmsg.records():
            self._victim = _VICTIM.match(line) or self._victim
            if killed := _KILLED.search(line):
                at = now or printed_at
                pid = int(killed[1])
                victim = self._victim if self._victim and int(self._victim[2]) == pid else None
                lines = (victim.string, line) if victim else (line,)
                self.kills.append(kill := KernelOomKill(at, pid, victim[1] if victim else None, lines))
                event_id = f"oom:{self._proc.boot_id}:{sequence}"
                owner = _owner(kill, killed[2])
                events.append(OomKillEvent(id=event_id, at=at, pid=pid, name=killed[2], line=line, owner=owner))
        return events[-_MAX_KILLS:]


def _owner(kill: KernelOomKill, name: str) -> ProcessOwner:
    uid, cgroup = _UID.search(" ".join(kill.lines)), kill.cgroup or ""
    user = user_name(int(uid[1])) if uid else None
    return ProcessOwner(
        pid=kill.pid, name=name, user=user, container_id=container_of(cgroup), slurm_job=slurm_job_of(cgroup)
    )
