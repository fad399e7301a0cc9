"""`disk-space` and `host-memory`: a disk or the host's RAM is nearly full, or is filling fast."""

import re
import shlex
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise

from pydantic import BaseModel

from fleet.models import Node
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules.base import AlertFinding, NoFinding, Rule, RuleContext, RuleVerdict
from gpulse.alerts.rules.hardware.readings import readable_gpus, report_of
from gpulse.common.sizes import GIB, describe_size, gib

_SAMPLE_EVERY = timedelta(minutes=2)
_SAMPLES = 3
_MIN_DISK_BYTES = 4 * GIB  # smaller file systems, such as /boot, are ignored
_UNIFIED = re.compile(r"\b(?:GB10|Orin|Thor|Tegra)\b")


class _FreeSpaceTrend(BaseModel):
    marks: list[tuple[datetime, int]] = []

    def minutes_left(self, free: int, total: int, now: datetime) -> float | None:
        """Return the minutes until the disk or RAM is full, or None if it is not steadily filling.

        The slowest of the recent rates is used, so that a single download does not count as a trend.
        """
        if free > total / 2:  # no trend is kept while half is free, so a healthy node causes no writes
            self.marks = []
        elif not self.marks or now - self.marks[-1][0] >= _SAMPLE_EVERY:
            self.marks = [*self.marks, (now, free)][-_SAMPLES:]
        if len(self.marks) < _SAMPLES:
            return None
        rate = min((was - left) / (to - since).total_seconds() for (since, was), (to, left) in pairwise(self.marks))
        return free / rate / 60 if rate > 0 else None


class _Disks(BaseModel):
    trends: dict[str, _FreeSpaceTrend] = {}


class _Ram(_FreeSpaceTrend):
    is_unified: bool = False


@dataclass(frozen=True)
class _FreeSpace:
    node: Node
    title: str
    free: int
    total: int
    fix: str
    snippet: str


def _thresholds(free_gib: float, minutes: float) -> dict[str, Threshold]:
    return {
        "free_percent": Threshold(
            5, "It is low when less than this share is free, and also less than the limit in GiB", most=100
        ),
        "free_gib": Threshold(free_gib, "More than this is never low"),
        "critical_free_gib": Threshold(1, "Low and under this is critical"),
        "full_within_minutes": Threshold(minutes, "How soon a steady fall may use up what is left", most=1440),
    }


def _judge_free_space(rule: Rule, room: _FreeSpace, trend: _FreeSpaceTrend, context: RuleContext) -> RuleVerdict:
    def limit(name: str) -> float:
        return context.limit(rule, name, node=room.node.name) or 0

    minutes = trend.minutes_left(room.free, room.total, context.now)
    is_low = room.free < min(room.total * limit("free_percent") / 100, limit("free_gib") * GIB)
    if not is_low and (minutes is None or minutes >= limit("full_within_minutes")):
        return NoFinding.CLEAR
    evidence = [f"{describe_size(room.free)} of {describe_size(room.total)} is free."]
    if minutes is not None and minutes < limit("full_within_minutes"):
        evidence.append(f"At the rate of the last few minutes, that lasts about {max(1, round(minutes))} min.")
    return AlertFinding(
        "nearly-full" if is_low else "filling-fast",
        Severity.CRITICAL if is_low and room.free < limit("critical_free_gib") * GIB else Severity.WARNING,
        f"{room.title} on {room.node.name} is {'nearly full' if is_low else 'filling fast'}",
        evidence,
        room.fix,
        room.snippet,
        figures={"free_gib": gib(room.free), "total_gib": gib(room.total)},
        node=room.node.name,
    )


class DiskSpace:
    name = "disk-space"
    waits_for_pending = True
    pending = timedelta(minutes=2)
    thresholds = _thresholds(free_gib=50, minutes=30)

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        verdicts: dict[str, RuleVerdict] = {}
        fix = "Delete what is not needed. Model caches, container images and logs are the usual bulk."
        for node in context.snapshot.nodes:
            report, state = report_of(node, context), context.rule_state.recall(self.name, f"node:{node.pk}", _Disks)
            if report is None or not report.host.disks:
                verdicts |= {f"node:{node.pk}:{path}": NoFinding.CANNOT_TELL for path in state.trends}
                continue
            disks = [
                reading
                for reading in report.host.disks
                if reading.total_bytes >= _MIN_DISK_BYTES and not reading.read_only
            ]
            state.trends = {disk.path: state.trends.get(disk.path) or _FreeSpaceTrend() for disk in disks}
            for disk in disks:
                snippet = f"sudo du -xh -d2 {shlex.quote(disk.path)} | sort -h | tail"
                room = _FreeSpace(node, f"The disk {disk.path}", disk.free_bytes, disk.total_bytes, fix, snippet)
                verdicts[f"node:{node.pk}:{disk.path}"] = _judge_free_space(
                    self, room, state.trends[disk.path], context
                )
        return verdicts


class HostMemory:
    name = "host-memory"
    waits_for_pending = True
    pending = timedelta(minutes=2)
    thresholds = _thresholds(free_gib=16, minutes=10)

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        return {f"node:{node.pk}": self._verdict(node, context) for node in context.snapshot.nodes}

    def _verdict(self, node: Node, context: RuleContext) -> RuleVerdict:
        report, state = report_of(node, context), context.rule_state.recall(self.name, f"node:{node.pk}", _Ram)
        if report is None or report.host.memory_available_bytes is None or not report.host.memory_total_bytes:
            return NoFinding.CANNOT_TELL
        if gpu_readings := [reading for _, reading in readable_gpus(node, context) if reading]:
            # A GPU with unified memory reports no memory size. A MIG parent may also report none, but it has its own
            # memory.
            state.is_unified = any(
                _UNIFIED.search(gpu_reading.name or "")
                or (gpu_reading.memory_total_bytes is None and not gpu_reading.mig_enabled)
                for gpu_reading in gpu_readings
            )
        if state.is_unified:
            return NoFinding.CLEAR
        fix = "Stop or limit what is growing, before the kernel kills something. An engine's CPU offload counts too."
        snippet = "ps -eo pid,user,rss,comm --sort=-rss | head; df -h /dev/shm"
        room = _FreeSpace(
            node, "The RAM", report.host.memory_available_bytes, report.host.memory_total_bytes, fix, snippet
        )
        return _judge_free_space(self, room, state, context)
