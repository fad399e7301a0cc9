"""Lets the outbound loop go before work that only computes.

The loop gives up the GIL at every system call, and beside such work waits 5 ms to have it back. A probe makes dozens.
"""

import selectors
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
_MAX_WAIT_SECONDS, _POLL_SECONDS = 0.1, 0.002
_WAIT_TO_WORK_RATIO = 2  # so that a loop which never rests still leaves a thread a third of the time


class IdleTrackingSelector(selectors.DefaultSelector):
    """Its loop is at rest while it waits in here."""

    def __init__(self) -> None:
        super().__init__()
        self.is_idle = threading.Event()
        self.is_idle.set()
        self._looked_at = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0:  # it has work already, as it has some thirty times in one request
            if (now := time.monotonic()) - self._looked_at < _POLL_SECONDS:
                return []
            self._looked_at = now
            return super().select(0)
        self.is_idle.set()
        try:
            return super().select(timeout)
        finally:
            self.is_idle.clear()
            self._looked_at = time.monotonic()


class _TimeSlice(threading.local):
    lasts_until = 0.0


_TIME_SLICE = _TimeSlice()
_outbound: IdleTrackingSelector | None = None


def create_outbound_selector() -> IdleTrackingSelector:
    global _outbound
    _outbound = IdleTrackingSelector()
    return _outbound


def yielding_to_outbound(items: Iterable[T]) -> Iterator[T]:
    """For a long loop, in any thread but the outbound one."""
    for item in items:
        if _outbound and not _outbound.is_idle.is_set() and (began := time.monotonic()) >= _TIME_SLICE.lasts_until:
            _outbound.is_idle.wait(_MAX_WAIT_SECONDS)
            _TIME_SLICE.lasts_until = (now := time.monotonic()) + (now - began) / _WAIT_TO_WORK_RATIO
        yield item
