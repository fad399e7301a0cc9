"""Estimates, as a likely value between two bounds."""

from dataclasses import dataclass
from enum import Enum, StrEnum


class FigureBasis(StrEnum):
    MEASURED = "measured"
    LOGGED = "logged"
    ESTIMATED = "estimated"


class Bound(Enum):
    """Which end of every estimate to take."""

    BEST = "best"
    LIKELY = "likely"
    WORST = "worst"


@dataclass(frozen=True)
class Estimate:
    """Bytes that something takes, so the low end is the best."""

    low: float
    expected: float
    high: float

    @classmethod
    def exactly(cls, size: float) -> "Estimate":
        return cls(size, size, size)

    @classmethod
    def around(cls, size: float, share: float) -> "Estimate":
        return cls(size * (1 - share), size, size * (1 + share))

    def at(self, lean: Bound) -> float:
        if lean is Bound.BEST:  # half-way, since the parts of one launch are never all at their least
            return (self.low + self.expected) / 2
        return self.high if lean is Bound.WORST else self.expected

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.low + other.low, self.expected + other.expected, self.high + other.high)

    def __mul__(self, factor: float) -> "Estimate":
        return Estimate(self.low * factor, self.expected * factor, self.high * factor)


ZERO = Estimate.exactly(0)
