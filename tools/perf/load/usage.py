"""The CPU and memory of processes with their descendants, sampled over a stretch of time."""

import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

from tools.perf.load.figures import growth_a_minute

_MAX_STEP_SECONDS = 10


def cpu_seconds(pid: int, *, descendants: bool = True) -> float:
    """Return the CPU seconds of the processes and their descendants, including children that have ended."""
    root = psutil.Process(pid)
    if not descendants:
        return sum(root.cpu_times()[:2])
    while True:
        # A child that is reaped in between would be counted twice or never, so then everything is read again.
        before = root.cpu_times()
        with suppress(psutil.NoSuchProcess):
            children = sum(sum(child.cpu_times()[:4]) for child in root.children(recursive=True))
            if (after := root.cpu_times())[2:4] == before[2:4]:
                return children + sum(after[:4])
        time.sleep(0.01)


def written_bytes(pid: int) -> int:
    """Return the bytes that the processes have caused to be written to disk, including children that have ended."""
    root, total = psutil.Process(pid), 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.io_counters().write_bytes
    return total


def memory_mb(pid: int) -> tuple[float, float]:
    """Return the PSS and the RSS of the processes."""
    root, pss, rss = psutil.Process(pid), 0, 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_full_info()
            pss, rss = pss + memory.pss, rss + memory.rss
    return pss / 1e6, rss / 1e6


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: dict[str, float]
    pss_mb: dict[str, list[tuple[float, float]]]  # over time
    peak_rss_mb: dict[str, float]

    def cores(self, *names: str) -> float:
        """Return the mean cores used by the named processes, or by all if none is named."""
        return sum(self.cpu_seconds[name] for name in names or self.cpu_seconds) / self.seconds

    def total_pss_mb(self, *names: str) -> list[tuple[float, float]]:
        moments = zip(*(self.pss_mb[name] for name in names or self.pss_mb), strict=True)
        return [(moment[0][0], sum(size for _, size in moment)) for moment in moments]

    def growth_mb_a_minute(self, *names: str) -> float | None:
        return growth_a_minute(self.total_pss_mb(*names))


def watch(pids: Mapping[str, int], seconds: float) -> Usage:
    steps = max(4, round(seconds / _MAX_STEP_SECONDS))
    pss: dict[str, list[tuple[float, float]]] = {name: [] for name in pids}
    rss = dict.fromkeys(pids, 0.0)
    began, before = time.monotonic(), {name: cpu_seconds(pid) for name, pid in pids.items()}
    for step in range(steps + 1):
        time.sleep(max(0, began + step * seconds / steps - time.monotonic()))
        at = time.monotonic() - began
        if step == steps:
            used = {name: cpu_seconds(pid) - before[name] for name, pid in pids.items()}
        for name, pid in pids.items():
            proportional, resident = memory_mb(pid)
            pss[name].append((at, proportional))
            rss[name] = max(rss[name], resident)
    return Usage(at, used, pss, rss)


def unshared_mb(pid: int) -> float:
    """Return what PSS would be if no other program had the same libraries loaded."""
    root, own, files = psutil.Process(pid), 0, defaultdict[str, int](int)
    for process in [root, *root.children(recursive=True)]:
        for mapping in process.memory_maps():
            own += mapping.anonymous
            files[mapping.path] = max(files[mapping.path], mapping.rss - mapping.anonymous)
    return (own + sum(files.values())) / 1e6
