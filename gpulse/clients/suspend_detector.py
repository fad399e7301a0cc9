"""Notices that this process did not run for a while, in which case a request's timeout says nothing of the server."""

import asyncio
import time
from typing import Self

_TICK_SECONDS = 0.5
_MAX_GAP_SECONDS = 2


class SuspendDetector:
    """Use it in a `with`, on an event loop, around the requests."""

    def __init__(self) -> None:
        self._seen = _clocks()
        self._slept_at: float | None = None

    def __enter__(self) -> Self:
        self._tick()
        return self

    def __exit__(self, *exception: object) -> None:
        self._timer.cancel()

    @property
    def suspended_at(self) -> float | None:
        """The time of day, in seconds, at which the first suspension began. None if there was none."""
        before, self._seen = self._seen, _clocks()
        # A machine's sleep moves only the wall clock on Linux and macOS, and that one can also be set back.
        lapse = max(abs(now - then) for now, then in zip(self._seen, before, strict=True))
        if lapse > _MAX_GAP_SECONDS and self._slept_at is None:
            self._slept_at = before[0]
        return self._slept_at

    def _tick(self) -> None:
        _ = self.suspended_at
        self._timer: asyncio.TimerHandle = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)


def _clocks() -> tuple[float, float]:
    return time.time(), time.monotonic()
