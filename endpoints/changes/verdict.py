"""Decides from the old and the new setup's traffic whether a deploy made an endpoint better or worse.

It is asked again and again while traffic arrives. So that chance gets no extra tries, an early look uses a wider
interval, as in an O'Brien-Fleming design, and accepts only a larger loss.
"""

import math
from collections.abc import Sequence
from datetime import timedelta

import numpy as np

from endpoints.changes.like_load import compare_setups
from endpoints.changes.result import Assessment
from endpoints.latency.explain.steps import Array
from endpoints.latency.model.comparison import Ratio
from endpoints.latency.model.offered_load import Latency
from endpoints.latency.model.samples import WARM_UP, LoadSamples
from gpulse.common.durations import describe_ms
from gpulse.protocol.changes import FIGURE_TITLES, Figure, FigureName, Figures, Verdict

# These count from the first request that the new setup served.
FIRST_LOOK = timedelta(minutes=3)
PLANNED_LOOK = timedelta(minutes=9)
LOOK_INTERVAL = timedelta(seconds=30)
_LATE_LOOK_INTERVAL = timedelta(minutes=1)
_FIRST_PASS = timedelta(minutes=5)

LATENCIES: tuple[Latency, ...] = ("ttft", "itl")
MIN_LOSS: dict[Latency, float] = {"ttft": 1.10, "itl": 1.08}
_MIN_LOSS_MS: dict[Latency, float] = {"ttft": 2, "itl": 0.2}
_CERTAIN_LOSS = 1.03  # the whole interval must lie beyond this
_EARLY_LOSS = 0.5  # what the very first look would add to that
_PROBED_LOSS = 1.5
_WIDENING = 1.2
# An unchanged latency's interval ends below this: at an early look, and from the planned look on.
_EARLY_TOLERANCE = 1.10
_TOLERANCE: dict[Latency, float] = {"ttft": 1.35, "itl": 1.15}

MIN_KV_LOSS = 0.10
_MIN_ERROR_RISE = 0.005
_ERROR_TOLERANCE = 0.01
_MIN_FAILURES = 5
_ERRORS_Z = 3
_LIKE_LOAD = 1.5
_MAX_PERCENT = 400  # a larger rise reads better as a factor


def look_interval(elapsed: timedelta) -> timedelta:
    return LOOK_INTERVAL if elapsed <= PLANNED_LOOK + 2 * LOOK_INTERVAL else _LATE_LOOK_INTERVAL


def assess(old: LoadSamples, new: LoadSamples, served_for: timedelta, kv_capacity: Figure) -> Assessment:
    """Judge the new setup's samples, which have no warm-up, after it has served for this long."""
    if served_for < FIRST_LOOK:
        return Assessment(reason="It is too early: warm-up is left out.", figures=Figures(kv_capacity=kv_capacity))
    ratios, reason = compare_setups(old, new)
    latencies = {name: _latency_figure(name, ratios.get(name), reason, served_for) for name in LATENCIES}
    figures = Figures(**latencies, errors=errors_figure(old, new), kv_capacity=kv_capacity)
    if worse := names_with(figures, Verdict.WORSE):
        return Assessment(verdict=Verdict.WORSE, reason=_describe(figures, worse), figures=figures)
    # A latency that the engine does not publish cannot hold up the verdict, nor can one of a setup that only failed.
    needed: list[FigureName] = [name for name in LATENCIES if (getattr(old, name) > 0).any()]
    needed += ["errors"] * bool(np.nansum(new.failures))
    pending = [name for name in needed if figures.by_name()[name].verdict == Verdict.UNDECIDED]
    if pending or not (needed or figures.errors.verdict == Verdict.BETTER):
        return Assessment(reason=_why_undecided(old, new, figures, pending), figures=figures)
    if served_for < _FIRST_PASS:
        return Assessment(reason="No loss so far. A small one takes a few more minutes to show.", figures=figures)
    if better := names_with(figures, Verdict.BETTER):
        return Assessment(verdict=Verdict.BETTER, reason=_describe(figures, better), figures=figures)
    return Assessment(verdict=Verdict.UNCHANGED, reason="Nothing differs much at like load.", figures=figures)


def names_with(figures: Figures, verdict: Verdict) -> list[FigureName]:
    return [name for name, figure in figures.by_name().items() if figure.verdict == verdict]


def _latency_figure(name: Latency, ratio: Ratio | None, reason: str, served_for: timedelta) -> Figure:
    if ratio is None:
        return Figure(unit="ms", reason=reason or "There are too few requests to compare.")
    progress = min((served_for - WARM_UP) / (PLANNED_LOOK - WARM_UP), 1)
    widening = _WIDENING / math.sqrt(progress)
    low, high = (ratio.value * (end / ratio.value) ** widening for end in (ratio.low, ratio.high))
    before_ms = 1000 * ratio.expected_seconds
    is_noticeable = abs(ratio.value - 1) * before_ms >= _MIN_LOSS_MS[name]
    certain = _PROBED_LOSS if ratio.is_probed else _CERTAIN_LOSS + _EARLY_LOSS * (1 - progress) ** 2
    verdict, note = Verdict.UNDECIDED, None
    if is_noticeable and low > certain and ratio.value >= MIN_LOSS[name]:
        verdict = Verdict.WORSE
    elif is_noticeable and high < 1 / certain and ratio.value <= 1 / MIN_LOSS[name]:
        verdict = Verdict.BETTER
    elif not ratio.is_probed:
        is_level = high < _TOLERANCE[name] if progress == 1 else low > 1 / _EARLY_TOLERANCE and high < _EARLY_TOLERANCE
        if is_level or (high - 1) * before_ms < _MIN_LOSS_MS[name] >= (1 - low) * before_ms:
            verdict = Verdict.UNCHANGED
    if ratio.is_probed:
        note = "There are too few requests to compare, and generation probes show only a large difference."
    return Figure(
        verdict=verdict,
        unit="ms",
        before=round(before_ms, 3),
        after=round(before_ms * ratio.value, 3),
        change_percent=_percent(ratio.value - 1),
        low_percent=_percent(low - 1),
        high_percent=_percent(high - 1),
        reason=note,
    )


def errors_figure(old: LoadSamples, new: LoadSamples) -> Figure:
    """Compare the shares of failed requests, with Newcombe's interval for their difference."""
    old, new = (side.where(side.is_serving & ~np.isnan(side.failures)) for side in (old, new))
    if _succeeded(old).any():  # failures under more load than the old setup ever had may be those of overload
        new = new.where(~(_success_rate(new) > _LIKE_LOAD * np.max(_success_rate(old))))
    (failed_before, total_before), (failed, total) = _failures(old), _failures(new)
    if not total or not total_before:
        return Figure(unit="%", reason="There are no counts of failed requests at like load to compare.")
    before, after = failed_before / total_before, failed / total
    (before_low, before_high), (after_low, after_high) = _wilson(before, total_before), _wilson(after, total)
    low = after - before - math.hypot(after - after_low, before_high - before)
    high = after - before + math.hypot(after_high - after, before - before_low)
    verdict = Verdict.UNCHANGED if after - before < _ERROR_TOLERANCE else Verdict.UNDECIDED
    if low > _MIN_ERROR_RISE and failed >= _MIN_FAILURES:
        verdict = Verdict.WORSE if _keeps_failing(new, (before + after) / 2) else Verdict.UNDECIDED
    elif high < -_MIN_ERROR_RISE:
        verdict = Verdict.BETTER
    return Figure(
        verdict=verdict,
        unit="%",
        before=_percent(before),
        after=_percent(after),
        change_percent=_percent(after - before),
        low_percent=_percent(low),
        high_percent=_percent(high),
    )


def _succeeded(samples: LoadSamples) -> Array:
    return np.where(np.isnan(samples.completed), samples.requests, samples.completed)


def _success_rate(samples: LoadSamples) -> Array:
    """Return each row's load without its failures, so that their retries count as no load."""
    return _succeeded(samples) / np.maximum(samples.seconds, 1)


def _failures(samples: LoadSamples) -> tuple[float, float]:
    """Return the numbers of failed requests and of all requests."""
    failed = float(samples.failures.sum())
    return failed, failed + float(_succeeded(samples).sum())


def _keeps_failing(new: LoadSamples, least_share: float) -> bool:
    """Return whether the failures go on in the later half of the samples, which those of one burst do not."""
    later = new.where(new.time >= np.median(new.time))
    failed, total = _failures(later)
    return failed >= least_share * total and len(np.unique(later.time[later.failures > 0])) > 1


def _wilson(share: float, total: float) -> tuple[float, float]:
    extra = _ERRORS_Z**2 / total
    margin = math.sqrt(share * (1 - share) * extra + extra**2 / 4)
    return (share + extra / 2 - margin) / (1 + extra), (share + extra / 2 + margin) / (1 + extra)


def kv_figure(pairs: Sequence[tuple[int, int]], min_loss: float = MIN_KV_LOSS) -> Figure:
    """Compare KV capacities, given as pairs of old and new tokens. The interval is the range over the pairs."""
    if not pairs:
        return Figure(unit="tokens", reason="The engine has not reported its KV capacity both before and after.")
    before, after = np.mean(pairs, axis=0).tolist()
    changes = [new / old - 1 for old, new in pairs]
    low, high = min(changes), max(changes)
    verdict = Verdict.WORSE if high <= -min_loss else Verdict.BETTER if low >= min_loss else Verdict.UNCHANGED
    return Figure(
        verdict=verdict,
        unit="tokens",
        before=round(before),
        after=round(after),
        change_percent=_percent(after / before - 1),
        low_percent=_percent(low),
        high_percent=_percent(high),
    )


def _percent(share: float) -> float:
    return round(100 * share, 2)


def _why_undecided(old: LoadSamples, new: LoadSamples, figures: Figures, pending: Sequence[FigureName]) -> str:
    if not old.is_serving.any():
        return "There are no requests from before the change to compare with."
    if not new.is_serving.any():
        return "There have been no requests since the warm-up."
    if not pending:
        return "The engine publishes neither TTFT nor ITL."
    reasons = (figures.by_name()[name].reason for name in pending)
    titles = " and ".join(FIGURE_TITLES[name] for name in pending)
    return next(filter(None, reasons), f"The traffic so far neither shows nor rules out a loss in {titles}.")


def _describe(figures: Figures, names: Sequence[FigureName]) -> str:
    return " ".join(describe_figure(name, figures.by_name()[name]) for name in names)


def describe_size(change_percent: float) -> str:
    if change_percent >= _MAX_PERCENT:
        return f"{1 + change_percent / 100:,.0f} times as high"
    return f"{abs(change_percent):.0f}% {'higher' if change_percent > 0 else 'lower'}"


def describe_figure(name: FigureName, figure: Figure) -> str:
    """Return a sentence about a figure that has been measured."""
    before, after, change = figure.before or 0, figure.after or 0, figure.change_percent or 0
    if name == "errors":
        return f"{after:.3g}% of requests fail, against {before:.3g}% before."
    size = f"{FIGURE_TITLES[name]} is {describe_size(change)}"
    if name == "kv_capacity":
        return f"{size}: {after:,.0f} tokens against {before:,.0f}."
    interval = f" ({figure.low_percent:+.0f} to {figure.high_percent:+.0f}%)" * (change < _MAX_PERCENT)
    source = " on generation probes" * bool(figure.reason)
    return f"{size}{source} at like load{interval}: {describe_ms(after)} against {describe_ms(before)}."
