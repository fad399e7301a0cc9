"""Beat's schedule, kept by the monotonic clock. Celery's own waits out the whole of a step back of the time of day."""

import time
from typing import Any

from celery.beat import Scheduler


class MonotonicScheduler(Scheduler):  # type: ignore[misc]
    """Sends each entry at its interval. It keeps no file, and makes up for no tick that it missed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._due_at: dict[str, float] = {}
        super().__init__(*args, **kwargs)

    def tick(self, *args: Any, **kwargs: Any) -> float:
        """Send what is due, and return the seconds until more is."""
        for name, entry in self.schedule.items():
            now, every_seconds = time.monotonic(), entry.schedule.seconds
            if (due_at := self._due_at.setdefault(name, now + every_seconds)) <= now:
                self._due_at[name] = now + every_seconds - (now - due_at) % every_seconds
                self.apply_entry(entry, producer=self.producer)
        return max(min(self._due_at.values()) - time.monotonic(), 0)

    def install_default_entries(self, data: Any) -> None:
        """Install none: Celery's only one cleans up results, which gpulse does not keep."""
