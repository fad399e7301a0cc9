"""The progress report that a run emits a few times a second."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from gpulse.bench.result import SweepStep

RunPhase = Literal["preparing", "warming up", "measuring"]


@dataclass(frozen=True)
class RunProgress:
    """The counts for the current phase, or for the current step of a sweep."""

    phase: RunPhase
    total: int = 0
    completed: int = 0
    failed: int = 0
    in_flight: int = 0
    output_tokens: int = 0  # of the completed requests
    elapsed_seconds: float = 0
    rate: float | None = None
    steps: tuple[SweepStep, ...] = ()  # a sweep's finished steps


OnProgress = Callable[[RunProgress], object]  # called on the event loop, so it must not block
