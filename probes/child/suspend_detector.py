"""Detects that this process was suspended, in which case a request's timeout is not the server's fault."""

import asyncio
import time
from typing import Self

_TICK_SECONDS = 0.5
_MAX_GAP_SECONDS = 2


class SuspendDetector:
    """A context manager that watches for clock jumps. Use it on the event loop, around the requests."""

    def __init__(self) -> None:
        self._last_clocks = _clocks()
        self._suspended_at: float | None = None

    def __enter__(self) -> Self:
        self._tick()
        return self

    def __exit__(self, *exception: object) -> None:
        self._timer.cancel()

    @property
    def suspended_at(self) -> float | None:
        """Return the Unix time at which the first suspension began, or None if there was none."""
        before, self._last_clocks = self._last_clocks, _clocks()
        # Compare both clocks, because on Linux and macOS system sleep advances only the wall clock. Use the absolute
        # gap, because the wall clock can also be set back.
        gap = max(abs(now - then) for now, then in zip(self._last_clocks, before, strict=True))
        if gap > _MAX_GAP_SECONDS and self._suspended_at is None:
            self._suspended_at = before[0]
        return self._suspended_at

    def _tick(self) -> None:
        _ = self.suspended_at
        self._timer: asyncio.TimerHandle = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)


def _clocks() -> tuple[float, float]:
    return time.time(), time.monotonic()
