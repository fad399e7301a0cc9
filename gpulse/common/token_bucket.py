"""Token buckets, kept in this process's memory."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

_SWEEP_SECONDS = 60


@dataclass
class RateLimiter:
    """Each key may do `burst` things at once, and earns them back at `per_second`."""

    per_second: int
    burst: int
    clock: Callable[[], float] = time.monotonic
    _full_at: dict[Hashable, float] = field(default_factory=dict)
    _swept_at: float = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __str__(self) -> str:
        return f"{self.burst:,} at once, then {self.per_second:,} a second"

    def wait_for(self, key: Hashable) -> int:
        """0 if it may go ahead, which is counted. Otherwise the whole seconds until it may."""
        with self._lock:
            now = self.clock()
            if now - self._swept_at > _SWEEP_SECONDS:
                self._full_at, self._swept_at = {one: at for one, at in self._full_at.items() if at > now}, now
            full_at = max(self._full_at.get(key, now), now) + 1 / self.per_second
            if (wait := round(full_at - now - self.burst / self.per_second, 6)) > 0:
                return math.ceil(wait)
            self._full_at[key] = full_at
            return 0

    def forget(self) -> None:
        with self._lock:
            self._full_at.clear()
