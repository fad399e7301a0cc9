"""Stacked bars, as shares of a length that several of them have in common."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class BarSegment:
    kind: str
    caption: str
    amount: float
    start_percent: float
    percent: float

    @property
    def rest_percent(self) -> float:
        """What lies beyond it, which is where an upright bar's part begins."""
        return round(100 - self.start_percent - self.percent, 3)


def stacked(amounts: Iterable[tuple[str, str, float]], whole: float) -> list[BarSegment]:
    """From each part's kind, caption and amount."""
    parts, start = [], 0.0
    for kind, caption, amount in amounts:
        if amount > 0 and whole > 0:
            parts.append(
                BarSegment(kind, caption, amount, round(100 * start / whole, 3), round(100 * amount / whole, 3))
            )
            start += amount
    return parts
