"""Files that a worker and beat touch whenever they make progress. `gpulse health` checks their ages."""

import time
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from gpulse import environment


class LivenessFile(StrEnum):
    TASK_SENT = "task-sent"
    TASK_DONE = "task-done"
    REPORTS_TAKEN = "reports-taken"

    def note(self) -> None:
        with suppress(OSError):  # a full disk should fail the health check, but not the work
            self._path.touch()

    def age_seconds(self) -> float | None:
        """Return the seconds since the file was touched, or None if it cannot be read."""
        try:
            return abs(time.time() - self._path.stat().st_mtime)  # the time is in the future if the clock was set back
        except OSError:
            return None

    @property
    def _path(self) -> Path:
        return environment.data_dir() / f"pulse-{self}"
