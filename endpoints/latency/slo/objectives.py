"""An endpoint's objectives, and how much of some traffic misses one."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from operator import mul
from typing import Literal, NamedTuple

from endpoints.latency.served import ServedTraffic
from endpoints.spec import Objectives
from gpulse.clients.generation_probe import Generation, ProbeOutcome
from gpulse.common.histogram import SUM_TOLERANCE, Histogram

LatencyName = Literal["ttft", "itl"]
ObjectiveName = Literal["ttft", "itl", "errors"]
LATENCIES: tuple[LatencyName, ...] = ("ttft", "itl")
BEYOND_CHANCE = 3.5  # see EventCount.surprise
_ROUNDING = 1e-9


class Source(StrEnum):
    SERVED = "served"
    PROBES = "probes"


class EventCount(NamedTuple):
    """How many events missed an objective. An event is a request or a probe, or for ITL usually a token."""

    bad: float = 0
    total: float = 0

    @property
    def bad_share(self) -> float:
        return self.bad / self.total if self.total else 0

    def is_over(self, share: float) -> bool:
        return self.bad_share > share + _ROUNDING

    def surprise(self, share: float) -> float:
        """Return the log-likelihood ratio of the observed share of bad events against this one.

        At 3, the observed share explains the count about 20 times as well.
        """
        share = min(max(share, _ROUNDING), 1 - _ROUNDING)
        outcomes = ((self.bad, share), (self.total - self.bad, 1 - share))
        return sum(count * math.log(count / self.total / expected) for count, expected in outcomes if count > 0)


def summed(counts: Iterable[EventCount]) -> EventCount:
    bad = total = 0.0
    for count in counts:
        bad += count.bad
        total += count.total
    return EventCount(bad, total)


@dataclass(frozen=True, slots=True)
class Objective:
    """`target_percent` of events must be good: no slower than `threshold_seconds`, or for `errors`, not failed."""

    name: ObjectiveName
    target_percent: float
    threshold_seconds: float = 0

    @property
    def latency(self) -> LatencyName | None:
        return None if self.name == "errors" else self.name

    @property
    def allowed_share(self) -> float:
        return (100 - self.target_percent) / 100

    def estimated_count(self, traffic: ServedTraffic) -> EventCount:
        """Count the misses for a budget, estimating those in the bucket that the threshold divides."""
        return self._count(traffic, _likely_above)

    def cautious_count(self, traffic: ServedTraffic) -> EventCount:
        """Count the misses for an alert, with a low estimate in the bucket that the threshold divides."""
        return self._count(traffic, _low_count_above)

    def _count(self, traffic: ServedTraffic, estimate: Callable[[Histogram, int, float], float]) -> EventCount:
        if self.name == "errors":
            failed = traffic.counters.get("failed")
            return EventCount() if failed is None else EventCount(failed, failed + traffic.counters.get("completed", 0))
        if (distribution := traffic.distributions.get(self.name)) is None:
            return EventCount()
        bad = 0.0
        for histogram in distribution.histograms:
            index, is_whole = _first_bucket_above(histogram.bounds, self.threshold_seconds)
            is_exact = is_whole or not histogram.counts[index]
            bad += sum(histogram.counts[index:]) if is_exact else estimate(histogram, index, self.threshold_seconds)
        return EventCount(bad, distribution.count)

    def is_estimated(self, traffic: ServedTraffic) -> bool:
        """Return whether the threshold divides a bucket that is not empty, or the histogram is an estimate."""
        if self.name == "errors":
            return False
        if self.name == "ttft" and traffic.adds_prefill:
            return True
        buckets = (
            (histogram, _divided_bucket(histogram.bounds, self.threshold_seconds))
            for histogram in traffic.distribution(self.name).histograms
        )
        return any(index is not None and histogram.counts[index] for histogram, index in buckets)

    def probe_count(self, probe: Generation) -> EventCount:
        """Count one generation probe. A refused probe says nothing, since it shows a mistake in gpulse's settings."""
        if self.name == "errors":
            is_counted = probe.outcome in (ProbeOutcome.ANSWERED, ProbeOutcome.FAILED)
            return EventCount(probe.outcome == ProbeOutcome.FAILED, is_counted)
        if probe.outcome == ProbeOutcome.UNANSWERED and self.name == "ttft":
            return EventCount(1, 1)
        ms = probe.ttft_ms if self.name == "ttft" else probe.itl_ms
        if probe.outcome != ProbeOutcome.ANSWERED or ms is None:
            return EventCount()
        return EventCount(ms > 1000 * self.threshold_seconds, 1)


def objectives_of(settings: Objectives | None) -> list[Objective]:
    if settings is None:
        return []
    thresholds = zip(LATENCIES, (settings.ttft, settings.itl), strict=True)
    found = [Objective(name, settings.percentile, limit.total_seconds()) for name, limit in thresholds if limit]
    if settings.error_percent is not None:
        found.append(Objective("errors", round(100 - settings.error_percent, 9)))
    return found


@lru_cache(maxsize=1024)
def _first_bucket_above(bounds: tuple[float, ...], threshold: float) -> tuple[int, bool]:
    """Return the first bucket that may hold values above the threshold, and whether all of its values are."""
    index = bisect_left(bounds, threshold * (1 - 1e-6))  # some engines print their bounds from 32-bit floats
    is_at_bound = index < len(bounds) and bounds[index] <= threshold * (1 + 1e-6)
    return index + is_at_bound, is_at_bound


def _divided_bucket(bounds: tuple[float, ...], threshold: float) -> int | None:
    index, is_whole = _first_bucket_above(bounds, threshold)
    return None if is_whole else index


def _likely_above(histogram: Histogram, index: int, threshold: float) -> float:
    """Return about how many values are above the threshold, which divides the bucket at `index`."""
    if _has_tail(histogram, index):
        return _low_count_above(histogram, index, threshold)
    return max(histogram.count - histogram.count_at_most(threshold), _fewest_above(histogram, index, threshold))


def _low_count_above(histogram: Histogram, index: int, threshold: float) -> float:
    """Return how many values are above the threshold if they thin out as a power law across its bucket.

    That is slightly too few for lognormal, gamma and Weibull latencies, where an even spread gives far too many.
    """
    fewest = _fewest_above(histogram, index, threshold)
    if not _has_tail(histogram, index):
        return fewest
    low, high, above = histogram.bounds[index - 1], histogram.bounds[index], sum(histogram.counts[index + 1 :])
    position = math.log(threshold / low) / math.log(high / low)
    tail = math.pow(above + histogram.counts[index], 1 - position) * math.pow(above, position)
    return max(fewest, min(tail, histogram.count - histogram.count_at_most(threshold)))


def _has_tail(histogram: Histogram, index: int) -> bool:
    """Return whether the bucket starts above zero, and some values lie beyond it."""
    return index > 0 and histogram.bounds[index - 1] > 0 and any(histogram.counts[index + 1 :])


def _fewest_above(histogram: Histogram, index: int, threshold: float) -> float:
    """Return the fewest values that can be above the threshold, which divides this bucket, given the exact sum.

    The last bucket has no upper bound. If the threshold is in it, it is judged by the least mean that it can have.
    """
    bounds, counts = histogram.bounds, histogram.counts
    # The part of the sum that is left if every value is as large as its bucket allows.
    excess = histogram.sum - sum(map(mul, counts, bounds))
    if index == len(bounds):
        return counts[index] if excess > counts[index] * threshold else 0
    above = sum(counts[index + 1 :])
    if counts[-1] or excess > SUM_TOLERANCE * histogram.sum:  # a sum that the buckets rule out proves nothing
        return above
    # Each value that is within the threshold takes at least this much from the greatest possible sum.
    shortfall = bounds[index] - threshold
    return above + min(max(counts[index] + excess / shortfall, 0), counts[index])
