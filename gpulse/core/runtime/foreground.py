"""Lets background work step aside while someone waits for a page. Sharing the GIL, both would take twice as long."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Foreground:
    def __init__(self) -> None:
        self._count, self._is_idle = 0, threading.Event()
        self._is_idle.set()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Only on the event loop."""
        self._count += 1
        self._is_idle.clear()
        try:
            yield
        finally:
            self._count -= 1
            if not self._count:
                self._is_idle.set()

    def wait(self, seconds: float) -> float:
        """Until it is idle, or for that long at most. Gives the time that is left."""
        if seconds <= 0 or self._is_idle.is_set():
            return seconds
        began = time.monotonic()
        self._is_idle.wait(seconds)
        return seconds - (time.monotonic() - began)


foreground = Foreground()
