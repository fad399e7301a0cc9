"""Adapts Celery beat: a schedule on the monotonic clock, and a shorter error log."""

import logging
import time
from typing import Any

from celery.beat import Scheduler

from gpulse.common.log_filters import LogSummary


class MonotonicScheduler(Scheduler):  # type: ignore[misc]
    """Sends each entry at its interval. It keeps no schedule file, and does not make up for missed tasks.

    When the wall clock is set back, Celery's own scheduler sends nothing until the clock has caught up.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._due_at: dict[str, float] = {}
        super().__init__(*args, **kwargs)

    def tick(self, *args: Any, **kwargs: Any) -> float:
        """Send the entries that are due, and return the seconds until the next one is."""
        for name, entry in self.schedule.items():
            now, every_seconds = time.monotonic(), entry.schedule.seconds
            if (due_at := self._due_at.setdefault(name, now)) <= now:
                self._due_at[name] = now + every_seconds - (now - due_at) % every_seconds
                self.apply_entry(entry, producer=self.producer)
        return max(min(self._due_at.values()) - time.monotonic(), 0)

    def install_default_entries(self, data: Any) -> None:
        """Skip Celery's default entry, which cleans up task results. gpulse stores none."""


def summarize_failure(record: logging.LogRecord) -> LogSummary | None:
    """Summarize the 200 lines that beat logs for each task that Redis rejects, for `OncePerMinuteFilter`."""
    return LogSummary("send", f"Beat cannot send its tasks: {record.exc_info[1]}") if record.exc_info else None
