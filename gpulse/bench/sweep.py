"""Judges a sweep's steps, and chooses the next rate."""

import math
from collections.abc import Sequence
from statistics import fmean, median

from gpulse.bench.plan import Objective, SweepSettings
from gpulse.bench.request_record import RequestRecord
from gpulse.bench.result import Result, SweepOutcome, SweepStep

_MAX_HALVINGS = 3
_LATENCIES_PER_STEP = 4
_MAX_STRETCH = 10
# Added delays, as shares of a step's length. A queue fed 5% too fast adds 3% between the first and the last third.
_STANDING_SHARE, _GROWTH_SHARE, _BACKLOG_SHARE = 0.01, 0.03, 0.07


def evaluate_step(
    rate: float, result: Result, exchanges: Sequence[RequestRecord], objective: Objective, search: SweepSettings
) -> SweepStep:
    """A user would have waited in the client too, so here that wait counts."""
    met = 100 * sum(exchange.meets(objective, exchange.wait_seconds) for exchange in exchanges) / len(exchanges)
    passed, reason = False, f"{met:.1f}% of requests met the objective"
    if result.partial:
        reason = "stopped"
    elif met < search.attainment_percent:
        reason += f"; {result.failed} failed: {result.errors[0].message}" if result.errors else ""
    elif growth := queue_growth_seconds([exchange for exchange in exchanges if exchange.succeeded]):
        reason = f"the queue kept growing: the last requests took {1000 * growth:.0f} ms longer than the first"
    else:
        passed = True
    return SweepStep(rate=rate, passed=passed, reason=reason, attainment_percent=met, result=result)


def queue_growth_seconds(good: Sequence[RequestRecord]) -> float | None:
    """A short step can meet a lax objective at a rate that the server could not keep up."""
    third = len(good) // 3
    if third < 2:
        return None
    span = good[-1].due_at - good[0].due_at
    first_text = [exchange.wait_seconds + exchange.ttft_seconds for exchange in good]
    # An engine with seats to spare queues nothing, and slows every stream instead.
    length = fmean(exchange.output_tokens for exchange in good)
    whole = [delay + one.tpot_seconds * (length - 1) for delay, one in zip(first_text, good, strict=True)]
    for delays, noise in ((first_text, 0.1), (whole, 0.25)):
        early, late = delays[:third], delays[-third:]
        unqueued = _low_quantile(early)
        # A stable queue has bursts too, but it empties between them.
        if _low_quantile(late) - unqueued <= max(_STANDING_SHARE * span, noise * unqueued):
            continue
        growth, backlog = median(late) - median(early), median(late[-max(third // 6, 3) :]) - unqueued
        if growth > max(_GROWTH_SHARE * span, noise * median(early)):
            return growth
        if backlog > max(_BACKLOG_SHARE * span, unqueued):  # an early burst hides the trend, but not this
            return backlog
    return None


def _low_quantile(values: Sequence[float]) -> float:
    return sorted(values)[len(values) // 5]


def _bounds(steps: Sequence[SweepStep]) -> tuple[SweepStep | None, SweepStep | None]:
    """The highest that passed and the lowest that failed."""
    ordered = sorted((step for step in steps if not step.result.partial), key=lambda step: step.rate)
    passed, failed = [step for step in ordered if step.passed], [step for step in ordered if not step.passed]
    return passed[-1] if passed else None, failed[0] if failed else None


def next_rate(steps: Sequence[SweepStep], search: SweepSettings) -> float | None:
    best, failed = _bounds(steps)
    if len(steps) >= search.max_steps:
        return None
    if best and failed:
        is_close = failed.rate <= best.rate * (1 + search.precision_percent / 100)
        return None if is_close else float(f"{math.sqrt(best.rate * failed.rate):.4g}")
    if best:
        return min(2 * best.rate, search.max_rate) if best.rate < search.max_rate else None
    if failed:
        is_hopeless = not failed.result.completed or (failed.result.peak_in_flight or 0) <= 1
        return None if is_hopeless or len(steps) > _MAX_HALVINGS or failed.rate < 0.002 else failed.rate / 2
    return search.start_rate


def prompts_for_step(rate: float, steps: Sequence[SweepStep], search: SweepSettings) -> int:
    """A step no longer than its requests would end before the server had filled."""
    best, _ = _bounds(steps)
    latency_seconds = (best.result.latencies["e2el"].median_ms or 0) / 1000 if best else 0
    seconds = min(max(search.step_seconds, _LATENCIES_PER_STEP * latency_seconds), _MAX_STRETCH * search.step_seconds)
    return max(math.ceil(rate * seconds), search.least_prompts)


def conclude(
    steps: Sequence[SweepStep], objective: Objective, search: SweepSettings, stopped: bool
) -> tuple[SweepOutcome, str]:
    best, failed = _bounds(steps)
    goal = f"{objective} for {search.attainment_percent:g}% of requests"
    floor = f" {best.rate:g} req/s met {goal}, so the capacity is at least that." if best else ""
    if failed and failed.result.client_limited:
        return "client-limited", f"No limit found: at {failed.rate:g} req/s the client was the bottleneck.{floor}"
    if best and failed:
        return "limit-found", f"The highest rate that met {goal} is {best.rate:g} req/s; {failed.rate:g} did not."
    if stopped:
        return "stopped", f"Stopped before a limit was found.{floor}"
    if failed:
        return "none-passed", f"No rate met {goal}. At the lowest, {failed.rate:g} req/s, {failed.reason}."
    return "no-limit", f"No limit found: every rate passed.{floor}"
