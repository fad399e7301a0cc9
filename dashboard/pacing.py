"""How often a live page may be rendered, going by what it cost the last time."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

SLOW_SECONDS = 0.3
_RESTS_A_WORK = 3  # so that a lane takes a quarter of a core at most


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float

    @classmethod
    def total(cls, costs: Iterable["Cost"]) -> "Cost":
        every = list(costs)
        return cls(sum(cost.seconds for cost in every), sum(cost.cpu_seconds for cost in every))

    @property
    def rest_seconds(self) -> float:
        return _RESTS_A_WORK * self.cpu_seconds

    @property
    def pace_ms(self) -> int:
        """How old a frame gets until the next one comes: its own rendering, the rest, and the next's rendering."""
        return round(1000 * (2 * self.seconds + self.rest_seconds))


class Stopwatch:
    """To be read on the thread that made it."""

    def __init__(self) -> None:
        self._began, self._cpu_began = time.monotonic(), time.thread_time()

    def read(self) -> Cost:
        return Cost(time.monotonic() - self._began, time.thread_time() - self._cpu_began)
