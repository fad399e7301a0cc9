"""Files that a worker and beat touch whenever they make progress. `gpulse health` checks their ages."""

import time
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from gpulse import environment

NOTE_SECONDS = 5  # a file is touched at most this often, to spare the disk


class LivenessFile(StrEnum):
    TASK_SENT = "task-sent"
    JOBS_RUN = "jobs-run"
    REPORTS_TAKEN = "reports-taken"
    BENCH_READY = "bench-ready"  # only by a worker that serves no other queue

    @classmethod
    def forget_worker(cls) -> None:
        """Delete the files of an earlier worker, which may have served other queues."""
        for file in (cls.JOBS_RUN, cls.REPORTS_TAKEN, cls.BENCH_READY):
            with suppress(OSError):
                file._path.unlink()

    def note(self) -> None:
        if (age := self.age_seconds()) is None or age >= NOTE_SECONDS:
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
