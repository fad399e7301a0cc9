"""The child process that sends the requests of a benchmark that was started on the gpulse server.

It is a separate process so that the benchmark does not slow the server's probes, and the server's page requests do not
slow the benchmark.
"""

import asyncio
import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from gpulse.bench.errors import BadInput, CannotStart
from gpulse.bench.messages import RunOrder, RunUpdate
from gpulse.bench.progress import RunProgress
from gpulse.bench.result import Sweep, SweepStep
from gpulse.bench.run import run

STOP_SECONDS = 5


class _ProgressReporter:
    """Sends each progress update to the parent, with the partial sweep whenever a step has ended."""

    def __init__(self, order: RunOrder) -> None:
        self._plan = order.plan
        self._started_at = datetime.now(UTC)
        self._step_count = 0

    def __call__(self, progress: RunProgress) -> None:
        so_far = self._sweep(progress.steps) if len(progress.steps) > self._step_count else None
        self._step_count = len(progress.steps)
        _send(RunUpdate(progress=replace(progress, steps=()), measured=so_far))

    def _sweep(self, steps: tuple[SweepStep, ...]) -> Sweep:
        assert self._plan.goodput is not None
        return Sweep(
            plan=self._plan,
            objective=self._plan.goodput,
            started_at=self._started_at,
            ended_at=datetime.now(UTC),
            partial=True,
            outcome="stopped",
            summary=f"Only its first {len(steps)} step(s) are known.",
            steps=list(steps),
        )


def _send(update: RunUpdate) -> None:
    with suppress(BrokenPipeError):  # the parent has died; stdin will close next
        print(update.model_dump_json(), flush=True)


def _stop_when_stdin_closes(loop: asyncio.AbstractEventLoop, stop: asyncio.Event) -> None:
    """Stop the run when the parent closes stdin or dies, and exit if the run takes too long to stop."""
    while os.read(0, 1024):
        pass
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(stop.set)
    time.sleep(STOP_SECONDS)
    os._exit(1)


async def _measure(order: RunOrder) -> RunUpdate:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    threading.Thread(target=_stop_when_stdin_closes, args=(loop, stop), daemon=True).start()
    deadline = loop.call_later(order.longest_seconds, stop.set)
    try:
        measured = await run(order.plan, order.url, order.access, on_progress=_ProgressReporter(order), stop=stop)
    except (CannotStart, BadInput) as error:
        return RunUpdate(problem=f"It could not start: {error}", is_last=True)
    is_over_time = measured.partial and loop.time() >= deadline.when()
    return RunUpdate(measured=measured, problem="It reached the time limit of a run." * is_over_time, is_last=True)


if __name__ == "__main__":
    _send(asyncio.run(_measure(RunOrder.model_validate_json(sys.stdin.buffer.readline()))))
