"""Lets the outbound loop go before work that only computes.

The loop gives up the GIL at every system call, and beside such work waits 5 ms to have it back. A probe makes dozens.
"""

import selectors
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
_LONGEST_WAIT_SECONDS, _LOOK_SECONDS = 0.1, 0.002
_WAITS_A_WORK = 2  # so that a loop which never rests still leaves a thread a third of the time


class Selector(selectors.DefaultSelector):
    """Its loop is at rest while it waits in here."""

    def __init__(self) -> None:
        super().__init__()
        self.is_at_rest = threading.Event()
        self.is_at_rest.set()
        self._looked_at = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0:  # it has work already, as it has some thirty times in one request
            if (now := time.monotonic()) - self._looked_at < _LOOK_SECONDS:
                return []
            self._looked_at = now
            return super().select(0)
        self.is_at_rest.set()
        try:
            return super().select(timeout)
        finally:
            self.is_at_rest.clear()
            self._looked_at = time.monotonic()


class _Turn(threading.local):
    lasts_until = 0.0


_TURN = _Turn()
_outbound: Selector | None = None


def for_the_outbound_loop() -> Selector:
    global _outbound
    _outbound = Selector()
    return _outbound


def giving_way(items: Iterable[T]) -> Iterator[T]:
    """For a long loop, in any thread but the outbound one."""
    for item in items:
        if _outbound and not _outbound.is_at_rest.is_set() and (began := time.monotonic()) >= _TURN.lasts_until:
            _outbound.is_at_rest.wait(_LONGEST_WAIT_SECONDS)
            _TURN.lasts_until = (now := time.monotonic()) + (now - began) / _WAITS_A_WORK
        yield item
