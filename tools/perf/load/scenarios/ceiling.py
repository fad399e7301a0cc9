"""The same nodes report ever faster, with the probes and browsers going on, until the queue grows."""

import os
import statistics
from collections.abc import Iterator

from tools.perf.load import findings
from tools.perf.load.figures import Figure
from tools.perf.load.nodes import GPUS, INTERVAL_SECONDS
from tools.perf.load.run import Period, Run

_FIRST_FACTOR, _STEP = 1.25, 1.25
_BACKLOG_SECONDS = 1.5
_SATURATED_CORES = 0.85  # a Python process cannot use much more than one


def ceiling(run: Run) -> Iterator[Figure]:
    rate, held = _FIRST_FACTOR * len(run.nodes) / INTERVAL_SECONDS, None
    while True:
        run.reporters.interval_seconds = len(run.nodes) / rate
        period = run.measure(run.options.step_seconds)
        waits, sent = findings.queue_seconds(run, period), period.reports / period.usage.seconds
        backlog = statistics.fmean(waits[-len(waits) // 5 :] or [0])
        shares = ", ".join(f"{name} {period.usage.cores(name):.2f}" for name in period.usage.cpu_seconds)
        yield Figure(f"backlog at {sent:,.0f} reports a second", backlog, "s", note=f"cores: {shares}")
        if backlog > _BACKLOG_SECONDS or sent < 0.95 * rate or run.reporters.refusals:
            break
        rate, held = rate * _STEP, sent
    run.reporters.interval_seconds = INTERVAL_SECONDS
    note = f"as many as {held * INTERVAL_SECONDS * GPUS:,.0f} GPUs would send" if held else "the first step failed"
    if backlog <= _BACKLOG_SECONDS and not run.reporters.refusals:
        note += "; the ceiling is higher, since it was the load generator that fell behind"
    yield Figure("highest rate with no backlog", held, "reports/s", note=note)
    busiest = max(period.usage.cpu_seconds, key=period.usage.cores)
    yield Figure(f"CPU of the busiest process beyond it, {busiest}", period.usage.cores(busiest), "cores")
    yield Figure("CPU of everything beyond it", period.usage.cores() + period.load_cores, "cores", note=_why(period))


def _why(period: Period) -> str:
    busiest = max(period.usage.cpu_seconds, key=period.usage.cores)
    if period.usage.cores(busiest) >= _SATURATED_CORES:
        return f"{busiest} is saturated"
    if period.usage.cores() + period.load_cores >= _SATURATED_CORES * len(os.sched_getaffinity(0)):
        return f"the machine is saturated, with {period.load_cores:.2f} for the load generator"
    return "no process is saturated: they wait for each other, for the disk, or for another program's CPU"
