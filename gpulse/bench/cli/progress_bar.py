"""Shows a benchmark's progress on standard error: a live bar on a terminal, or a plain line now and then in a log."""

import os
import time
from typing import TextIO

from gpulse.bench.cli.text import verdict
from gpulse.bench.progress import RunProgress

_BAR_WIDTH = 20
_LOG_EVERY_SECONDS = 10


class ProgressLog:
    """Writes plain lines, for a pipe or a file."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._steps_shown = 0
        self._logged_at = time.monotonic()
        self._pending: RunProgress | None = None

    def show(self, progress: RunProgress) -> None:
        """Print whether each sweep step that has just ended passed, and update the status line."""
        for step in progress.steps[self._steps_shown :]:
            self._print(f"{step.rate:g} req/s {verdict(step)}")
        self._steps_shown = len(progress.steps)
        self._update(progress)

    def close(self) -> None:
        self._log_pending()

    def _update(self, progress: RunProgress) -> None:
        self._pending = progress
        if time.monotonic() - self._logged_at >= _LOG_EVERY_SECONDS:
            self._log_pending()

    def _log_pending(self) -> None:
        if self._pending:
            self._print(f"{_title(self._pending)} {_counts(self._pending)}")
        self._logged_at, self._pending = time.monotonic(), None

    def _print(self, line: str) -> None:
        print(line, file=self._stream, flush=True)


class ProgressBar(ProgressLog):
    """Redraws a Rich progress bar in place, for a terminal."""

    def __init__(self, stream: TextIO) -> None:
        # Imported here, so that a run without a terminal does not wait for Rich before its first request.
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        super().__init__(stream)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(_BAR_WIDTH),
            TextColumn("{task.fields[counts]}", markup=False),
            console=Console(file=stream, force_terminal=True, markup=False, emoji=False, highlight=False),
            auto_refresh=False,  # a refresh thread would take the GIL while tokens are being timed
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=None, counts="")

    def close(self) -> None:
        self._bar.stop()

    def _update(self, progress: RunProgress) -> None:
        self._bar.update(
            self._task,
            description=_title(progress),
            total=progress.total or 1,
            completed=progress.completed + progress.failed,
            counts=_counts(progress),
        )
        if self._bar.live.is_started:
            self._bar.refresh()
        else:
            self._bar.start()

    def _print(self, line: str) -> None:
        self._bar.console.print(line, soft_wrap=True)


def progress_display(stream: TextIO) -> ProgressLog:
    """Return a bar if the stream is a terminal that can redraw a line, or else a log."""
    can_redraw = stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    return ProgressBar(stream) if can_redraw else ProgressLog(stream)


def _title(progress: RunProgress) -> str:
    is_paced = progress.total and progress.rate and progress.phase == "measuring"
    return f"{progress.rate:g} req/s" if is_paced else progress.phase


def _counts(progress: RunProgress) -> str:
    elapsed = f"{progress.elapsed_seconds:.0f} s"
    if not progress.total:
        return elapsed
    ended = progress.completed + progress.failed
    counts = f"{100 * ended // progress.total:3}% {ended}/{progress.total}, {elapsed}, {progress.in_flight} in flight"
    return f"{counts}, {progress.failed} failed" if progress.failed else counts
