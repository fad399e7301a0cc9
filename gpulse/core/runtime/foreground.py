"""Lets background work pause while a page is being served.

If the two ran at once they would compete for the GIL, and both would take twice as long.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Foreground:
    """Tracks whether any GET request is in progress."""

    def __init__(self) -> None:
        self._count, self._is_idle = 0, threading.Event()
        self._is_idle.set()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Count a request as in progress during the block. Call this only on the event loop."""
        self._count += 1
        self._is_idle.clear()
        try:
            yield
        finally:
            self._count -= 1
            if not self._count:
                self._is_idle.set()

    def wait(self, seconds: float) -> float:
        """Block until no request is in progress, for at most `seconds`. Return how much of `seconds` was not used."""
        if seconds <= 0 or self._is_idle.is_set():
            return seconds
        began = time.monotonic()
        self._is_idle.wait(seconds)
        return seconds - (time.monotonic() - began)


foreground = Foreground()
