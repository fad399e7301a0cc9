"""Events repeat in reports for a while, so that a lost report does not delay them until it is resent."""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from gpulse.protocol.report import Event

REPEAT_SECONDS = 120
REPEAT_REPORTS = 3
_MAX_BUFFERED = 1000
_PRIORITY = {"engine-exit": 0, "xid": 1, "oom-kill": 2}


@dataclass
class _BufferedEvent:
    event: Event
    since: float
    reports: int = 0


class EventBuffer:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._held: dict[str, _BufferedEvent] = {}
        self._lock = threading.Lock()

    def add(self, event: Event) -> None:
        with self._lock:
            self._held.setdefault(event.id, _BufferedEvent(event, self._clock()))
            if len(self._held) > _MAX_BUFFERED:
                least = max(self._held.values(), key=lambda held: (held.reports > 0, _PRIORITY[held.event.kind]))
                del self._held[least.event.id]

    def due(self) -> list[Event]:
        """The least often sent first, so that what does not fit in one report leads the next."""
        with self._lock:
            recent = self._clock() - REPEAT_SECONDS
            self._held = {
                key: held for key, held in self._held.items() if held.reports < REPEAT_REPORTS or held.since > recent
            }
            ordered = sorted(self._held.values(), key=lambda held: (held.reports, _PRIORITY[held.event.kind]))
            return [held.event for held in ordered]

    def mark_reported(self, events: Collection[Event]) -> None:
        with self._lock:
            for event in events:
                if held := self._held.get(event.id):
                    held.reports += 1
