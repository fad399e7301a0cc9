"""Files that a worker and beat touch each time they get something done, for `gpulse health` to look at."""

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
        with suppress(OSError):  # a full disk fails the check, and must not fail the work
            self._path.touch()

    def age_seconds(self) -> float | None:
        try:
            return abs(time.time() - self._path.stat().st_mtime)  # a future time is from before a step back
        except OSError:
            return None

    @property
    def _path(self) -> Path:
        return environment.data_dir() / f"pulse-{self}"
