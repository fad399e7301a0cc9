"""Limits how often live pages are rendered, based on what their last rendering cost.

Pages are rendered in two lanes, each a thread with its own CPU budget: one for fast pages and one for slow pages.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gpulse.core.runtime.foreground import foreground

_SLOW_CPU_SECONDS = 0.3
_SLOW_SECONDS = 2  # far above the CPU limit, because a loaded machine stretches the wall time of every page
_SLEEP_PER_CPU_SECOND = 3  # so that a lane takes a quarter of a core at most
_CREDIT_SECONDS = 2  # sleep that a lane may owe, so that one heavy round does not delay the next
_KEEP_WARM_SECONDS = 300
_MAX_YIELD_SECONDS = 0.4


@dataclass(frozen=True)
class RenderCost:
    seconds: float
    cpu_seconds: float

    @classmethod
    def total(cls, costs: Iterable["RenderCost"]) -> "RenderCost":
        all_costs = list(costs)
        return cls(sum(cost.seconds for cost in all_costs), sum(cost.cpu_seconds for cost in all_costs))

    @property
    def slowness(self) -> float:
        """Return the cost relative to the limits. Above 1, the page belongs in the slow lane."""
        return max(self.cpu_seconds / _SLOW_CPU_SECONDS, self.seconds / _SLOW_SECONDS)

    @property
    def sleep_seconds(self) -> float:
        return _SLEEP_PER_CPU_SECOND * self.cpu_seconds

    @property
    def pace_ms(self) -> int:
        """Return how old a frame gets before the next arrives: its rendering, the sleep, and the next rendering."""
        return round(1000 * (2 * self.seconds + self.sleep_seconds))


class Stopwatch:
    """Measures wall time and the thread's CPU time. Read it on the thread that created it."""

    def __init__(self) -> None:
        self._began, self._cpu_began = time.monotonic(), time.thread_time()

    def read(self) -> RenderCost:
        return RenderCost(time.monotonic() - self._began, time.thread_time() - self._cpu_began)


class RequestPriority:
    """Lets page loads go ahead of one round of rendering, for at most _MAX_YIELD_SECONDS in total."""

    def __init__(self) -> None:
        self._seconds = _MAX_YIELD_SECONDS

    def yield_to_requests(self) -> None:
        self._seconds = foreground.wait(self._seconds)


class CpuBudget:
    """Limits a lane to its share of a core, averaged over a few seconds."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._paid_at = clock, -math.inf

    def sleep_after(self, cost: RenderCost) -> float:
        """Charge `cost` to the budget, and return how many seconds the lane must sleep."""
        now = self._clock()
        self._paid_at = max(self._paid_at, now - cost.seconds) + cost.cpu_seconds + cost.sleep_seconds
        return max(0, self._paid_at - now - _CREDIT_SECONDS)


class RecentViewers:
    """Tracks whether anyone has loaded a live page lately, and so may soon load another."""

    def __init__(self) -> None:
        self._seen_at = -math.inf

    def record(self) -> None:
        self._seen_at = time.monotonic()

    @property
    def any_recent(self) -> bool:
        return time.monotonic() - self._seen_at < _KEEP_WARM_SECONDS


recent_viewers = RecentViewers()
