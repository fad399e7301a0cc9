"""Estimates, as a likely value between two bounds."""

from dataclasses import dataclass
from enum import Enum, StrEnum


class Basis(StrEnum):
    MEASURED = "measured"
    LOGGED = "logged"
    ESTIMATED = "estimated"


class Lean(Enum):
    """Which end of every estimate to take."""

    BEST = "best"
    LIKELY = "likely"
    WORST = "worst"


@dataclass(frozen=True)
class Span:
    """Bytes that something takes, so the low end is the best."""

    low: float
    expected: float
    high: float

    @classmethod
    def exactly(cls, size: float) -> "Span":
        return cls(size, size, size)

    @classmethod
    def around(cls, size: float, share: float) -> "Span":
        return cls(size * (1 - share), size, size * (1 + share))

    def at(self, lean: Lean) -> float:
        if lean is Lean.BEST:  # half-way, since the parts of one launch are never all at their least
            return (self.low + self.expected) / 2
        return self.high if lean is Lean.WORST else self.expected

    def __add__(self, other: "Span") -> "Span":
        return Span(self.low + other.low, self.expected + other.expected, self.high + other.high)

    def __mul__(self, factor: float) -> "Span":
        return Span(self.low * factor, self.expected * factor, self.high * factor)


NOTHING = Span.exactly(0)
