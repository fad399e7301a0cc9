"""A benchmark's progress, on standard error: one line redrawn on a terminal, and a line now and then in a log."""

import shutil
import time
from typing import TextIO

from gpulse.bench.cli.text import verdict
from gpulse.bench.progress import RunProgress

_WIDTH = 20
_LOG_EVERY_SECONDS = 10


class ProgressBar:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._is_terminal = stream, stream.isatty()
        self._steps_shown = 0
        self._logged_at = time.monotonic()
        self._unlogged = ""

    def show(self, progress: RunProgress) -> None:
        for step in progress.steps[self._steps_shown :]:
            self._write(f"{step.rate:g} req/s {verdict(step)}\n")
        self._steps_shown = len(progress.steps)
        self._unlogged = line = _line(progress)
        if self._is_terminal:
            self._write(line[: shutil.get_terminal_size().columns - 1])
        elif time.monotonic() - self._logged_at >= _LOG_EVERY_SECONDS:
            self.close()

    def close(self) -> None:
        if self._unlogged:
            self._write(self._unlogged + "\n")
        self._logged_at, self._unlogged = time.monotonic(), ""

    def _write(self, text: str) -> None:
        print("\r\x1b[K" * self._is_terminal + text, end="", file=self._stream, flush=True)


def _line(progress: RunProgress) -> str:
    if not progress.total:
        return f"{progress.phase}, {progress.elapsed_seconds:.0f} s"
    ended = progress.completed + progress.failed
    name = f"{progress.rate:g} req/s" if progress.rate and progress.phase == "measuring" else progress.phase
    return (
        f"{name} {100 * ended // progress.total:3}% [{'#' * (_WIDTH * ended // progress.total):<{_WIDTH}}]"
        f" {ended}/{progress.total}, {progress.elapsed_seconds:.0f} s, {progress.in_flight} in flight"
        + (f", {progress.failed} failed" if progress.failed else "")
    )
