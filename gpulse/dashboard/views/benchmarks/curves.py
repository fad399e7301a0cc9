"""Lays out a sweep's latency and throughput against request rate, for `benchmarks/curve.html` to draw as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpulse.bench.plan import METRICS
from gpulse.bench.result import LatencyStats, Sweep, SweepStep
from gpulse.dashboard.views.benchmarks.tables import LATENCY_NAMES

# The edges of the plot area, in the coordinates of the template's viewBox.
_LEFT = 52
_RIGHT = 388
_TOP = 12
_BOTTOM = 182
# The y axis ends at this multiple of the SLO. An overloaded step can be 100 times over, and would flatten the rest.
_MAX_SLO_MULTIPLE = 4


@dataclass(frozen=True)
class CurvePoint:
    x: float
    y: float
    step: SweepStep
    value: float
    is_off_scale: bool


@dataclass(frozen=True)
class SweepCurve:
    title: str
    unit: str
    lines: dict[str, list[CurvePoint]]  # by name; only the first line gets markers
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    slo_y: float | None
    best_x: float | None


def curves_of(sweep: Sweep) -> list[SweepCurve]:
    steps = sorted(sweep.steps, key=lambda step: step.rate)
    limits, curves = sweep.objective.limits, []
    for metric in (metric for metric in METRICS if metric == "ttft" or metric in limits):
        step_stats = [step.result.latencies.get(metric, LatencyStats()) for step in steps]
        lines = {"median": [stats.median_ms for stats in step_stats]}
        if known := {name for stats in step_stats for name in stats.percentiles_ms}:
            tail = min(known, key=lambda name: abs(float(name) - _target_attainment(sweep)))
            lines = {f"p{tail}": [stats.percentiles_ms.get(tail) for stats in step_stats], **lines}
        curves.append(_curve(LATENCY_NAMES[metric], "ms", sweep, steps, lines, limits.get(metric)))
    within = {"of those sent": [step.attainment_percent for step in steps]}
    tokens = {"all requests": [step.result.output_throughput for step in steps]}
    curves.append(_curve("Requests within the SLO", "%", sweep, steps, within, _target_attainment(sweep)))
    curves.append(_curve("Output tokens/s", "", sweep, steps, tokens, None))
    return [curve for curve in curves if any(curve.lines.values())]


def _target_attainment(sweep: Sweep) -> float:
    return sweep.plan.sweep.attainment_percent if sweep.plan.sweep else 100


def _curve(
    title: str,
    unit: str,
    sweep: Sweep,
    steps: list[SweepStep],
    lines: Mapping[str, Sequence[float | None]],
    slo: float | None,
) -> SweepCurve:
    highest = max((value for values in lines.values() for value in values if value is not None), default=0)
    xs = _ticks(max((step.rate for step in steps), default=0))
    ys = _ticks(max(min(highest, _MAX_SLO_MULTIPLE * slo), slo) if slo else highest)

    def x_of(rate: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * rate / xs[-1], 1)

    def y_of(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * min(value / ys[-1], 1), 1)

    points = {
        name: [
            CurvePoint(x_of(step.rate), y_of(value), step, value, value > ys[-1])
            for step, value in zip(steps, values, strict=True)
            if value is not None
        ]
        for name, values in lines.items()
    }
    return SweepCurve(
        title,
        unit,
        points,
        x_ticks=[(x_of(tick), f"{tick:,g}") for tick in xs],
        y_ticks=[(y_of(tick), f"{tick:,g}") for tick in ys],
        slo_y=y_of(slo) if slo else None,
        best_x=x_of(sweep.best.rate) if sweep.best else None,
    )


def _ticks(highest: float) -> list[float]:
    """Return round numbers from zero to at least `highest`."""
    highest = max(highest, 0.001)
    magnitude = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(factor * magnitude for factor in (1, 2, 5, 10, 20) if highest / (factor * magnitude) <= 5)
    return [index * step for index in range(math.ceil(highest / step) + 1)]
