"""Gives the outbound event loop, which times probes, priority over CPU-bound threads.

The loop releases the GIL at every system call, and beside a CPU-bound thread it waits 5 ms to get it back. A probe
makes dozens of system calls.
"""

import selectors
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
_MAX_WAIT_SECONDS = 0.1
_POLL_SECONDS = 0.002
_WAIT_TO_WORK_RATIO = 2  # a thread still runs a third of the time if the loop is never idle


class IdleTrackingSelector(selectors.DefaultSelector):
    """A selector that sets `is_idle` while its event loop is waiting for I/O."""

    def __init__(self) -> None:
        super().__init__()
        self.is_idle = threading.Event()
        self.is_idle.set()
        self._polled_at = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0:  # the loop has work ready, as it does some thirty times per request
            if (now := time.monotonic()) - self._polled_at < _POLL_SECONDS:
                return []
            self._polled_at = now
            return super().select(0)
        self.is_idle.set()
        try:
            return super().select(timeout)
        finally:
            self.is_idle.clear()
            self._polled_at = time.monotonic()


class _TimeSlice(threading.local):
    """The time until which the current thread may run without yielding again."""

    lasts_until = 0.0


_TIME_SLICE = _TimeSlice()
_outbound: IdleTrackingSelector | None = None


def create_outbound_selector() -> IdleTrackingSelector:
    global _outbound
    _outbound = IdleTrackingSelector()
    return _outbound


def yielding_to_outbound(items: Iterable[T]) -> Iterator[T]:
    """Iterate over the items, pausing while the outbound loop is busy. Never call this in the outbound thread."""
    for item in items:
        if _outbound and not _outbound.is_idle.is_set() and (began := time.monotonic()) >= _TIME_SLICE.lasts_until:
            _outbound.is_idle.wait(_MAX_WAIT_SECONDS)
            _TIME_SLICE.lasts_until = (now := time.monotonic()) + (now - began) / _WAIT_TO_WORK_RATIO
        yield item
