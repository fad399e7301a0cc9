"""Schedules the arrival time of each request."""

from itertools import accumulate
from random import Random

from gpulse.bench.plan import Plan, RampUp


def ramp_rates(ramp: RampUp, count: int) -> list[float]:
    """Return the request rate in effect for each of `count` requests."""
    fractions = [index / max(count - 1, 1) for index in range(count)]
    if ramp.strategy == "linear":
        return [ramp.start_rps + (ramp.end_rps - ramp.start_rps) * fraction for fraction in fractions]
    return [ramp.start_rps * (ramp.end_rps / ramp.start_rps) ** fraction for fraction in fractions]


def arrivals(plan: Plan, random: Random) -> list[float]:
    """Return when each request is due, in seconds from the start. Gaps are gamma-distributed, as in vLLM."""
    count, shape = plan.num_prompts, plan.burstiness
    if not plan.ramp_up and not plan.request_rate:
        return [0.0] * count
    gaps = [random.gammavariate(shape, 1 / shape) if shape else 1.0 for _ in range(count)]
    if plan.ramp_up:
        return list(accumulate(gap / rate for gap, rate in zip(gaps, ramp_rates(plan.ramp_up, count), strict=True)))
    # Scale the random gaps so that the mean rate is exactly the requested one.
    gaps[-1] = gaps[-1] or 1e-300
    total, seconds = sum(gaps), count / (plan.request_rate or 1)
    return [offset / total * seconds for offset in accumulate(gaps)]
