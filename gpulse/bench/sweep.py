"""Evaluates the steps of a sweep, and chooses the next rate."""

import math
from collections.abc import Sequence
from statistics import fmean, median

from gpulse.bench.plan import Objective, SweepSettings
from gpulse.bench.request_record import RequestRecord
from gpulse.bench.result import Result, SweepOutcome, SweepStep

_MAX_HALVINGS = 3
_LATENCIES_PER_STEP = 4
_MAX_STRETCH = 10
# Thresholds for the growth of requests' delay, as fractions of a step's duration. If requests arrive 5% faster than
# they are served, the delay grows by 3% of the step's duration between the step's first third and its last.
_STANDING_SHARE = 0.01
_GROWTH_SHARE = 0.03
_BACKLOG_SHARE = 0.07


def evaluate_step(
    rate: float, result: Result, records: Sequence[RequestRecord], objective: Objective, settings: SweepSettings
) -> SweepStep:
    """Decide whether a sweep step passed.

    Time that a request waited in the client counts as latency, because a real user would have waited too.
    """
    met = 100 * sum(record.meets(objective, record.wait_seconds) for record in records) / len(records)
    passed, reason = False, f"{met:.1f}% of requests met the SLO"
    if result.partial:
        reason = "stopped"
    elif met < settings.attainment_percent:
        reason += f"; {result.failed} failed: {result.errors[0].message}" if result.errors else ""
    elif growth := queue_growth_seconds([record for record in records if record.succeeded]):
        reason = f"the queue kept growing: the last requests took {1000 * growth:.0f} ms longer than the first"
    else:
        passed = True
    return SweepStep(rate=rate, passed=passed, reason=reason, attainment_percent=met, result=result)


def queue_growth_seconds(successful: Sequence[RequestRecord]) -> float | None:
    """Return how much the requests' delay grew during a step, or None if the queue was stable.

    This is checked because a short step can meet a lax SLO at a rate that the server could not sustain.
    """
    third = len(successful) // 3
    if third < 2:
        return None
    span = successful[-1].due_at - successful[0].due_at
    ttfts = [record.wait_seconds + record.ttft_seconds for record in successful]
    # An engine with free batch slots queues nothing and slows every stream instead, so check total time too.
    length = fmean(record.output_tokens for record in successful)
    totals = [delay + record.tpot_seconds * (length - 1) for delay, record in zip(ttfts, successful, strict=True)]
    for delays, noise in ((ttfts, 0.1), (totals, 0.25)):
        early, late = delays[:third], delays[-third:]
        unqueued = _low_quantile(early)
        # A stable queue has bursts too, but it empties between them.
        if _low_quantile(late) - unqueued <= max(_STANDING_SHARE * span, noise * unqueued):
            continue
        growth, backlog = median(late) - median(early), median(late[-max(third // 6, 3) :]) - unqueued
        if growth > max(_GROWTH_SHARE * span, noise * median(early)):
            return growth
        # Also check the last requests' delay, because a burst early in the step can hide the growth of the median.
        if backlog > max(_BACKLOG_SHARE * span, unqueued):
            return backlog
    return None


def _low_quantile(values: Sequence[float]) -> float:
    """Return the 20th percentile."""
    return sorted(values)[len(values) // 5]


def _bounds(steps: Sequence[SweepStep]) -> tuple[SweepStep | None, SweepStep | None]:
    """Return the highest step that passed and the lowest that failed."""
    ordered = sorted((step for step in steps if not step.result.partial), key=lambda step: step.rate)
    passed, failed = [step for step in ordered if step.passed], [step for step in ordered if not step.passed]
    return passed[-1] if passed else None, failed[0] if failed else None


def next_rate(steps: Sequence[SweepStep], settings: SweepSettings) -> float | None:
    """Return the next rate to try, or None when the sweep is over."""
    best, failed = _bounds(steps)
    if len(steps) >= settings.max_steps:
        return None
    if best and failed:
        is_close = failed.rate <= best.rate * (1 + settings.precision_percent / 100)
        return None if is_close else float(f"{math.sqrt(best.rate * failed.rate):.4g}")
    if best:
        return min(2 * best.rate, settings.max_rate) if best.rate < settings.max_rate else None
    if failed:
        is_hopeless = not failed.result.completed or (failed.result.peak_in_flight or 0) <= 1
        return None if is_hopeless or len(steps) > _MAX_HALVINGS or failed.rate < 0.002 else failed.rate / 2
    return settings.start_rate


def prompts_for_step(rate: float, steps: Sequence[SweepStep], settings: SweepSettings) -> int:
    """Return how many requests a step sends.

    A step must last several times a request's latency, or the server never reaches its full load.
    """
    best, _ = _bounds(steps)
    latency_seconds = (best.result.latencies["e2el"].median_ms or 0) / 1000 if best else 0
    seconds = min(
        max(settings.step_seconds, _LATENCIES_PER_STEP * latency_seconds), _MAX_STRETCH * settings.step_seconds
    )
    return max(math.ceil(rate * seconds), settings.least_prompts)


def conclude(
    steps: Sequence[SweepStep], objective: Objective, settings: SweepSettings, stopped: bool
) -> tuple[SweepOutcome, str]:
    """Return the sweep's outcome, and a sentence that summarises it."""
    best, failed = _bounds(steps)
    goal = f"{objective} for {settings.attainment_percent:g}% of requests"
    lower_bound = f" {best.rate:g} req/s met {goal}, so the capacity is at least that." if best else ""
    if failed and failed.result.client_limited:
        return "client-limited", f"No limit found: at {failed.rate:g} req/s the client was the bottleneck.{lower_bound}"
    if best and failed:
        return "limit-found", f"The highest rate that met {goal} is {best.rate:g} req/s; {failed.rate:g} did not."
    if stopped:
        return "stopped", f"Stopped before a limit was found.{lower_bound}"
    if failed:
        return "none-passed", f"No rate met {goal}. At the lowest, {failed.rate:g} req/s, {failed.reason}."
    return "no-limit", f"No limit found: every rate passed.{lower_bound}"
