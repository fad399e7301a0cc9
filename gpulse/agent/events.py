"""Buffers events and repeats them in several reports, so that one lost report does not delay an event."""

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
        self._buffered: dict[str, _BufferedEvent] = {}
        self._lock = threading.Lock()

    def add(self, event: Event) -> None:
        with self._lock:
            self._buffered.setdefault(event.id, _BufferedEvent(event, self._clock()))
            if len(self._buffered) > _MAX_BUFFERED:
                least_important = max(
                    self._buffered.values(), key=lambda entry: (entry.reports > 0, _PRIORITY[entry.event.kind])
                )
                del self._buffered[least_important.event.id]

    def due(self) -> list[Event]:
        """Return the events to report, least often sent first.

        With this order, events that do not fit in one report come first in the next.
        """
        with self._lock:
            recent = self._clock() - REPEAT_SECONDS
            self._buffered = {
                key: entry
                for key, entry in self._buffered.items()
                if entry.reports < REPEAT_REPORTS or entry.since > recent
            }
            ordered = sorted(self._buffered.values(), key=lambda entry: (entry.reports, _PRIORITY[entry.event.kind]))
            return [entry.event for entry in ordered]

    def mark_reported(self, events: Collection[Event]) -> None:
        with self._lock:
            for event in events:
                if entry := self._buffered.get(event.id):
                    entry.reports += 1
