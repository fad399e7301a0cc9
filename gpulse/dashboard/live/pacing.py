"""How often a live page may be rendered, going by what it cost the last time."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gpulse.core.runtime.foreground import foreground

# A busy machine stretches the time of every page, so that alone makes a page slow only when it is far longer.
_SLOW_CPU_SECONDS, _SLOW_SECONDS = 0.3, 2
_SLEEP_PER_CPU_SECOND = 3  # so that a lane takes a quarter of a core at most
_CREDIT_SECONDS = 2  # of rest that a lane may owe, so that one heavy round does not delay the next
_KEEP_WARM_SECONDS = 300
_MAX_YIELD_SECONDS = 0.4


@dataclass(frozen=True)
class RenderCost:
    seconds: float
    cpu_seconds: float

    @classmethod
    def total(cls, costs: Iterable["RenderCost"]) -> "RenderCost":
        every = list(costs)
        return cls(sum(cost.seconds for cost in every), sum(cost.cpu_seconds for cost in every))

    @property
    def slowness(self) -> float:
        """Over 1, its page is too slow to share a lane with quick ones."""
        return max(self.cpu_seconds / _SLOW_CPU_SECONDS, self.seconds / _SLOW_SECONDS)

    @property
    def rest_seconds(self) -> float:
        return _SLEEP_PER_CPU_SECOND * self.cpu_seconds

    @property
    def pace_ms(self) -> int:
        """How old a frame gets until the next one comes: its own rendering, the rest, and the next's rendering."""
        return round(1000 * (2 * self.seconds + self.rest_seconds))


class Stopwatch:
    """To be read on the thread that made it."""

    def __init__(self) -> None:
        self._began, self._cpu_began = time.monotonic(), time.thread_time()

    def read(self) -> RenderCost:
        return RenderCost(time.monotonic() - self._began, time.thread_time() - self._cpu_began)


class RequestPriority:
    """How long one round of rendering may still step aside for pages that are being loaded."""

    def __init__(self) -> None:
        self._seconds = _MAX_YIELD_SECONDS

    def give_way(self) -> None:
        self._seconds = foreground.wait(self._seconds)


class CpuBudget:
    """Holds a lane to its share of a core over a few seconds."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._paid_at = clock, -math.inf

    def rest_after(self, cost: RenderCost) -> float:
        now = self._clock()
        self._paid_at = max(self._paid_at, now - cost.seconds) + cost.cpu_seconds + cost.rest_seconds
        return max(0, self._paid_at - now - _CREDIT_SECONDS)


class RecentViewers:
    """Whether anyone has asked for a live page lately, and so may soon ask for another."""

    def __init__(self) -> None:
        self._seen_at = -math.inf

    def note(self) -> None:
        self._seen_at = time.monotonic()

    @property
    def is_near(self) -> bool:
        return time.monotonic() - self._seen_at < _KEEP_WARM_SECONDS


recent_viewers = RecentViewers()
