"""Tracks whether rule evaluation is still running, by whether the time of its last pass keeps changing.

That time is never compared with this machine's clock, so a clock jump is not taken for an outage.
"""

from collections import deque
from datetime import datetime

MAX_STALL_SECONDS = 60
_MAX_STEADY_PAUSE_SECONDS = MAX_STALL_SECONDS / 2
_ADVANCES_TO_RECOVER = 3


class EvaluationProgress:
    def __init__(self) -> None:
        self.stalled_seconds = 0.0
        self.steady_seconds = 0.0  # the time since evaluation began its current run of steady passes
        self._advances = 0
        self._seen: deque[datetime | None] = deque([None], maxlen=10)

    @property
    def is_stopped(self) -> bool:
        return self.stalled_seconds >= MAX_STALL_SECONDS

    @property
    def is_steady(self) -> bool:
        """Return whether several new passes have been seen. A single one may be the last from before the outage."""
        return self._advances >= _ADVANCES_TO_RECOVER

    def observe(self, evaluated_at: datetime | None, elapsed_seconds: float) -> None:
        # Cap the elapsed time, so that a process which was suspended must read the database again before it pages.
        elapsed_seconds = min(elapsed_seconds, _MAX_STEADY_PAUSE_SECONDS)
        self.steady_seconds = self.steady_seconds + elapsed_seconds if self._advances else 0
        if evaluated_at is None or evaluated_at in self._seen:
            self.stalled_seconds += elapsed_seconds
            if self.stalled_seconds >= _MAX_STEADY_PAUSE_SECONDS:
                self._advances = 0
        else:
            self._seen.append(evaluated_at)
            self.stalled_seconds = 0
            self._advances += 1
