"""Lays out stacked bars on a common scale."""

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
        """Return the length beyond this segment, which is its SVG `y` in a vertical bar."""
        return round(100 - self.start_percent - self.percent, 3)


def stacked(amounts: Iterable[tuple[str, str, float]], whole: float) -> list[BarSegment]:
    """Return a segment for each (kind, caption, amount), as percentages of `whole`."""
    parts, start = [], 0.0
    for kind, caption, amount in amounts:
        if amount > 0 and whole > 0:
            parts.append(
                BarSegment(kind, caption, amount, round(100 * start / whole, 3), round(100 * amount / whole, 3))
            )
            start += amount
    return parts
