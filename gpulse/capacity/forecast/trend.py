"""Fits daily peaks as weekday x level x growth, by least squares on their logarithms.

One-off days are set aside first, and a step gets a term of its own, so that neither is taken for growth.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpulse.capacity.forecast.daily_peaks import Values

Indices = NDArray[np.int64]
WEEK = 7
_FLOOR_SHARE = 0.01  # of the busiest days. Below it a peak is taken to be this, since zero has no logarithm
_MIN_NOISE = 0.005
_OUTLIER_SIGMAS, _MIN_OUTLIER = 4, np.log(1.25)
_MAX_STEPS, _MIN_STEP, _MIN_DAYS_AROUND_STEP = 3, np.log(1.1), 3
# Gains in twice the log-likelihood. A step is the best of many tries, so it has to earn much.
_STEP_BESIDE_GROWTH, _STEP_INSTEAD_OF_GROWTH = 14, 3
_SIGNIFICANT_SIGMAS = 3


@dataclass(frozen=True)
class _Points:
    days: Indices
    logs: Values
    weights: Values  # a quiet weekend says little about a busy Tuesday


@dataclass(frozen=True)
class GrowthCurve:
    """With `bend` 0 growth compounds. Above 0 it is a straight line that rises by that share a day."""

    bend: float
    centre: float

    def at(self, days: Indices) -> Values:
        since = days - self.centre
        return np.log(np.maximum(1 + self.bend * since, 0.05)) / self.bend if self.bend else since.astype(np.float64)


@dataclass(frozen=True)
class Regression:
    curve: GrowthCurve | None  # None for level traffic
    steps: tuple[int, ...]
    weekdays: Indices  # those that were seen, as a day's index modulo 7
    terms: Values  # one for each weekday, then each step, then the curve
    spread: Values  # times its transpose, the covariance of the terms
    squares: float
    freedom: int

    @property
    def noise(self) -> float:
        return max(float(np.sqrt(self.squares / self.freedom)), _MIN_NOISE)

    def rows(self, days: Indices) -> Values:
        """NaN for a weekday that was never seen."""
        rows = _design(days, self.weekdays, self.steps, self.curve)
        return np.where(np.isin(days % WEEK, self.weekdays)[:, None], rows, np.nan)


@dataclass(frozen=True)
class Trend:
    growing: list[Regression]  # one for each curve that the peaks might follow, the best first
    level: Regression
    outliers: list[int]

    @property
    def is_significant(self) -> bool:
        """Whether growth or decline can be told from noise."""
        best, z = self.growing[0], _SIGNIFICANT_SIGMAS
        # Student's quantile, by the first terms of its expansion around the normal one.
        needed = z + (z**3 + z) / (4 * best.freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * best.freedom**2)
        return bool(abs(best.terms[-1]) > needed * np.linalg.norm(best.spread[-1]))

    @property
    def steps(self) -> list[tuple[int, float]]:
        """The first day of each new level, and the factor by which it changed."""
        model = self.growing[0] if self.is_significant else self.level
        return sorted(zip(model.steps, np.exp(model.terms[len(model.weekdays) :]).tolist(), strict=False))


def fit(peaks: Values) -> Trend:
    """There must be ten known peaks, and traffic on some. The first day is day 0."""
    days = np.flatnonzero(np.isfinite(peaks))
    logs = np.log(np.maximum(peaks[days], _FLOOR_SHARE * np.quantile(peaks[days], 0.9)))
    weekday = _weekday_terms(days, logs)
    every = _Points(days, logs, np.minimum(2 * np.exp(weekday - weekday.max()), 1))
    usual = ~_find_outliers(every, logs - weekday)
    if usual.sum() < len(set(days[usual] % WEEK)) + 3:  # too few would be left to tell the noise
        usual[:] = True
    points = _Points(days[usual], logs[usual], every.weights[usual])
    curves = _curves(points, np.exp(logs - weekday)[usual])
    steps = _steps(points, curves)
    growing = sorted((_solve(points, steps, curve) for curve in curves), key=lambda model: model.squares)
    return Trend(growing, _solve(points, steps, None), days[~usual].tolist())


def _running_median(values: Values, width: int) -> Values:
    medians = np.median(np.lib.stride_tricks.sliding_window_view(values, width), axis=1)
    return np.pad(medians, width // 2, mode="edge")


def _weekday_terms(days: Indices, logs: Values) -> Values:
    terms = np.zeros(len(days))
    for _ in range(2):
        above = logs - _running_median(logs - terms, WEEK)
        for weekday in range(WEEK):
            own = np.sort(above[days % WEEK == weekday])
            if len(own):  # of two in the middle, the more ordinary one: the other may be a spike
                terms[days % WEEK == weekday] = min(own[(len(own) - 1) // 2], own[len(own) // 2], key=abs)
    return terms


def _find_outliers(points: _Points, levels: Values) -> NDArray[np.bool_]:
    """Up to two days in a row. Three are a new level."""
    sigma = np.median(np.abs(np.diff(levels))) / 0.954  # the median difference of two normal draws
    away = np.abs(levels - _running_median(levels, 5)) * points.weights
    return np.asarray(away > max(_OUTLIER_SIGMAS * sigma, _MIN_OUTLIER))


def _curves(points: _Points, levels: Values) -> list[GrowthCurve]:
    centre = float(points.days.mean())
    rise, middle = np.polyfit(points.days - centre, levels, 1, w=points.weights / _running_median(levels, 5))
    return [GrowthCurve(0, centre)] + ([GrowthCurve(float(rise / middle), centre)] if rise > 0 and middle > 0 else [])


def _steps(points: _Points, curves: list[GrowthCurve]) -> tuple[int, ...]:
    steps: tuple[int, ...] = ()
    while len(steps) < _MAX_STEPS:
        smooth = min((_solve(points, steps, curve) for curve in curves), key=lambda model: model.squares)
        if smooth.freedom < 4:
            break
        beside = min((_with_best_step(points, steps, curve) for curve in curves), key=lambda model: model.squares)
        tries = ((beside, _STEP_BESIDE_GROWTH), (_with_best_step(points, steps, None), _STEP_INSTEAD_OF_GROWTH))
        for model, needed in tries:
            gain = smooth.freedom * np.log(smooth.squares / model.squares)
            if gain > needed and abs(model.terms[len(model.weekdays) + len(steps)]) > _MIN_STEP:
                steps = model.steps
                break
        else:
            break
    return steps


def _with_best_step(points: _Points, steps: tuple[int, ...], curve: GrowthCurve | None) -> Regression:
    """At the day where one helps most."""
    days, weights = points.days, points.weights[:, None]
    firsts = days[_MIN_DAYS_AROUND_STEP : len(days) - _MIN_DAYS_AROUND_STEP + 1]
    design = _design(days, np.unique(days % WEEK), steps, curve) * weights
    columns = np.column_stack([points.logs, days[:, None] >= firsts]) * weights
    left = columns - design @ np.linalg.lstsq(design, columns, rcond=None)[0]
    gains = (left[:, 0] @ left[:, 1:]) ** 2 / np.maximum((left[:, 1:] ** 2).sum(axis=0), 1e-9)
    return _solve(points, (*steps, int(firsts[np.argmax(gains)])), curve)


def _design(days: Indices, weekdays: Indices, steps: tuple[int, ...], curve: GrowthCurve | None) -> Values:
    columns = [days[:, None] % WEEK == weekdays, days[:, None] >= np.array(steps, np.int64)]
    return np.column_stack([*columns, *([curve.at(days)] if curve else [])]).astype(np.float64)


def _solve(points: _Points, steps: tuple[int, ...], curve: GrowthCurve | None) -> Regression:
    weekdays = np.unique(points.days % WEEK)
    design, logs = _design(points.days, weekdays, steps, curve) * points.weights[:, None], points.logs * points.weights
    inverse = np.linalg.pinv(design)
    terms = inverse @ logs
    left, freedom = logs - design @ terms, max(len(logs) - len(terms), 1)
    squares = max(float(left @ left), freedom * _MIN_NOISE**2)
    # A busy day tends to follow a busy day, so the days say less than as many independent ones would.
    # The plain estimate of that likeness runs low on few days.
    likeness = np.clip(left[1:] @ left[:-1] / squares + 2 / len(logs), 0, 0.7)
    spread = inverse * np.sqrt(squares / freedom * (1 + likeness) / (1 - likeness))
    return Regression(curve, steps, weekdays, terms, spread, squares, freedom)
