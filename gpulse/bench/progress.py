"""What a run says of itself, a few times a second."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from gpulse.bench.result import SweepStep

RunPhase = Literal["preparing", "warming up", "measuring"]


@dataclass(frozen=True)
class RunProgress:
    """Counts are of the phase, or of the sweep's present step."""

    phase: RunPhase
    total: int = 0
    completed: int = 0
    failed: int = 0
    in_flight: int = 0
    output_tokens: int = 0  # of the completed requests
    elapsed_seconds: float = 0
    rate: float | None = None
    steps: tuple[SweepStep, ...] = ()  # those of a sweep that have ended


OnProgress = Callable[[RunProgress], object]  # called on the event loop, so it must not block
