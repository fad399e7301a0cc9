"""`disk-space` and `host-memory`: a disk or the host's RAM is nearly full, or is filling fast."""

import re
import shlex
from collections.abc import Sequence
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
from gpulse.protocol import report as schema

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


def _is_low(rule: Rule, node: Node, free: int, total: int, context: RuleContext) -> bool:
    if free >= total * (context.limit(rule, "free_percent", node=node.name) or 0) / 100:
        return False
    return free < (context.limit(rule, "free_gib", node=node.name) or 0) * GIB


def _may_run_out(rule: Rule, node: Node, free: int, total: int, context: RuleContext) -> bool:
    return free <= total / 2 or _is_low(rule, node, free, total, context)


def _judge_free_space(rule: Rule, room: _FreeSpace, trend: _FreeSpaceTrend, context: RuleContext) -> RuleVerdict:
    def limit(name: str) -> float:
        return context.limit(rule, name, node=room.node.name) or 0

    minutes = trend.minutes_left(room.free, room.total, context.now)
    is_low = _is_low(rule, room.node, room.free, room.total, context)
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
        for node in context.nodes_to_check(self, lambda node: self._may_fill_a_disk(node, context)):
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

    def _may_fill_a_disk(self, node: Node, context: RuleContext) -> bool:
        disks = node.report.host.disks if node.report else ()
        return any(_may_run_out(self, node, disk.free_bytes, disk.total_bytes, context) for disk in disks)


class HostMemory:
    name = "host-memory"
    waits_for_pending = True
    pending = timedelta(minutes=2)
    thresholds = _thresholds(free_gib=16, minutes=10)

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        nodes = context.nodes_to_check(self, lambda node: self._may_fill_its_ram(node, context))
        return {f"node:{node.pk}": self._verdict(node, context) for node in nodes}

    def _may_fill_its_ram(self, node: Node, context: RuleContext) -> bool:
        if (report := node.report) is None:
            return False
        state = context.rule_state.peek(self.name, f"node:{node.id}", _Ram)
        # Unified memory is recorded while the GPUs can be read, in case they cannot be when the RAM runs low.
        if state.marks or state.is_unified or _has_unified_memory(report.gpus):
            return True
        free, total = report.host.memory_available_bytes or 0, report.host.memory_total_bytes or 0
        return _may_run_out(self, node, free, total, context)

    def _verdict(self, node: Node, context: RuleContext) -> RuleVerdict:
        report, state = report_of(node, context), context.rule_state.recall(self.name, f"node:{node.pk}", _Ram)
        if report is None or report.host.memory_available_bytes is None or not report.host.memory_total_bytes:
            return NoFinding.CANNOT_TELL
        if gpu_readings := [reading for _, reading in readable_gpus(node, context) if reading]:
            state.is_unified = _has_unified_memory(gpu_readings)
        if state.is_unified:
            return NoFinding.CLEAR
        fix = "Stop or limit what is growing, before the kernel kills something. An engine's CPU offload counts too."
        snippet = "ps -eo pid,user,rss,comm --sort=-rss | head; df -h /dev/shm"
        room = _FreeSpace(
            node, "The RAM", report.host.memory_available_bytes, report.host.memory_total_bytes, fix, snippet
        )
        return _judge_free_space(self, room, state, context)


def _has_unified_memory(gpus: Sequence[schema.Gpu]) -> bool:
    """Return whether a GPU shares the host's RAM.

    Such a GPU reports no memory size. A MIG parent may also report none, but it has its own memory.
    """
    has_no_size = any(gpu.memory_total_bytes is None and not gpu.mig_enabled for gpu in gpus)
    return has_no_size or any(map(_UNIFIED.search, {gpu.name or "" for gpu in gpus}))
