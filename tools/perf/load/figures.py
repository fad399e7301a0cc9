"""A measured figure beside its target, and the arithmetic behind the figures."""

import math
import operator
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

_TESTS = {"under": operator.lt, "at most": operator.le, "at least": operator.ge, "exactly": operator.eq}


@dataclass(frozen=True)
class Figure:
    name: str
    value: float | None  # None: it could not be measured, which misses any target
    unit: str = ""
    target: tuple[Literal["under", "at most", "at least", "exactly"], float] | None = None
    note: str = ""

    @property
    def is_met(self) -> bool | None:
        if self.target is None:
            return None
        return self.value is not None and _TESTS[self.target[0]](self.value, self.target[1])

    @property
    def target_text(self) -> str | None:
        return f"{self.target[0]} {_number(self.target[1])} {self.unit}".strip() if self.target else None

    def as_json(self) -> dict[str, Any]:
        judgement = {"target": self.target_text, "met": self.is_met}
        return {"name": self.name, "measured": self.value, "unit": self.unit, **judgement, "note": self.note}

    def as_text(self) -> str:
        measured = "not measured" if self.value is None else f"{_number(self.value)} {self.unit}"
        verdict = f"{'met' if self.is_met else 'MISSED'}: {self.target_text}" if self.target else ""
        return f"{self.name:<58} {measured:<16} {verdict:<28} {self.note}".rstrip()


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def percentile(values: Sequence[float], percent: float) -> float | None:
    """Return the percentile by nearest rank, so it is always a value that was measured."""
    return sorted(values)[max(0, math.ceil(len(values) * percent / 100) - 1)] if values else None


def spread(values: Sequence[float]) -> str:
    if not values:
        return "no samples"
    return f"median {_number(statistics.median(values))}, worst {_number(max(values))}, of {len(values):,}"


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def growth_a_minute(points: Sequence[tuple[float, float]]) -> float | None:
    """The median change from one minute's mean to the next's. A leak shows in it, and a single step does not.

    Each point is a time in seconds and a value. A run of under four minutes is cut into quarters instead.
    """
    if len(points) < 2:
        return None
    began, length = points[0][0], points[-1][0] - points[0][0]
    count = max(4, round(length / 60))
    parts: dict[int, list[tuple[float, float]]] = {}
    for at, value in points:
        parts.setdefault(min(int((at - began) / length * count), count - 1), []).append((at, value))
    means = [tuple(map(statistics.fmean, zip(*part, strict=True))) for part in parts.values()]
    return statistics.median(60 * (later - earlier) / (to - at) for (at, earlier), (to, later) in pairwise(means))
