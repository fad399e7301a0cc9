"""Turns the history of users' requests into chart lines, each over all of an endpoint's replicas."""

import math
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import compress
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from endpoints.latency.history import TrafficHistory, added_prefill_replicas, serving_replicas
from endpoints.latency.prefill import steps_with_prefill, with_prefill
from endpoints.latency.series import TrafficSeries
from endpoints.latency.summary import served_latency
from endpoints.snapshot import EndpointView
from gpulse.clients.metrics import CounterName, HistogramName
from gpulse.core.timeseries.query import HistoryLine, find_gaps
from gpulse.protocol.latency import LATENCY_TITLES, PERCENTS, Latency

SUBJECT = "all replicas"
PHASES: tuple[HistogramName, ...] = ("queue", "prefill", "decode", "kv_transfer")
PERCENTILE_METRICS = {f"served_{name}_{percentile}_ms" for name in LATENCY_TITLES for percentile in PERCENTS}
PHASE_METRICS = {f"served_{phase}_ms" for phase in PHASES}
_LENGTHS: tuple[HistogramName, ...] = ("prompt_length", "output_length")
_FINISH_COUNTERS = [name for name in get_args(CounterName) if name.startswith("finished_")]
_MAX_STEPS = 120
_MIN_STEP = timedelta(seconds=10)
_MIN_CHECKS_PER_STEP = 2  # so that a check which is a little late leaves no step empty
_LATE_SHARE = 0.75

Values = NDArray[np.float64]


class ServedCharts:
    """The history of an endpoint's served traffic in one span, read once."""

    def __init__(self, endpoint: EndpointView, start: datetime, end: datetime) -> None:
        self._start, self._end, self._interval = start, end, endpoint.timing.interval
        replicas = serving_replicas([endpoint.row.pk], start)
        prefill = added_prefill_replicas(endpoint.row, start) if any(replica.role for replica in replicas) else []
        self._replica_ids, self._prefill_ids = [replica.pk for replica in replicas], [replica.pk for replica in prefill]
        self._history, self._prefill = self._histories(start)

    def _histories(self, start: datetime) -> tuple[TrafficHistory, TrafficHistory | None]:
        prefill = TrafficHistory(self._prefill_ids, start, self._end, ["ttft"]) if self._prefill_ids else None
        return TrafficHistory(self._replica_ids, start, self._end), prefill

    def latency(self) -> Latency:
        """Return the percentiles of the whole span."""
        total = self._history.total()
        return served_latency(with_prefill(total, self._prefill.total()) if self._prefill else total)

    def lines(self) -> list[HistoryLine]:
        """Return every line. One that has no value in the span has no points."""
        series = _without_short_gaps(self._series(self._history, self._prefill, self._start))
        return [_line(metric, series.times_ms, values) for metric, values in _values(series)]

    def _series(self, history: TrafficHistory, prefill: TrafficHistory | None, start: datetime) -> TrafficSeries:
        """Return the steps from `start` on, or finer ones if the history begins late in that span."""
        finest = max(_MIN_CHECKS_PER_STEP * self._interval, _MIN_STEP)
        least = max((self._end - start) / _MAX_STEPS, finest)
        step = _step(self._end - start, least, history.resolution)
        series = history.series(step)
        observed = np.flatnonzero(series.seconds)
        if least == finest or not len(observed) or observed[0] < _LATE_SHARE * len(series.steps):
            steps = steps_with_prefill(series.steps, prefill.steps(step)) if prefill else series.steps
            return TrafficSeries(series.times_ms, list(steps))
        later = start + int(observed[0]) * step
        return self._series(*self._histories(later), later)


def _step(span: timedelta, least: timedelta, resolution: timedelta) -> timedelta:
    """Return a step of whole rollups or, for raw points, one that leaves no short and noisy step at the end."""
    if resolution >= _MIN_STEP:
        return resolution * math.ceil(least / resolution)
    return timedelta(milliseconds=math.ceil(span / timedelta(milliseconds=1) / max(round(span / least), 1)))


def _without_short_gaps(series: TrafficSeries) -> TrafficSeries:
    """Leave out the empty steps between readings that are the usual time apart, as old ten-minute rollups are."""
    keep = series.seconds > 0
    observed = np.flatnonzero(keep)
    keep[observed[:-1][find_gaps(np.diff(observed).astype(np.float64), 1)] + 1] = True
    return TrafficSeries(series.times_ms[keep], list(compress(series.steps, keep)))


def _values(series: TrafficSeries) -> Iterator[tuple[str, Values]]:
    for name in LATENCY_TITLES:
        for percentile, percent in PERCENTS.items():
            yield f"served_{name}_{percentile}_ms", 1000 * series.percentile(name, percent)
    for phase in PHASES:
        yield f"served_{phase}_ms", 1000 * series.mean(phase)
    for length in _LENGTHS:
        yield f"{length}_mean_tokens", series.mean(length)
        yield f"{length}_p95_tokens", series.percentile(length, 95)
    failed = series.counter("failed")
    yield "errors_per_second", series.rate("failed")
    yield "error_percent", _percent(failed, failed + series.counter("completed"))
    yield "prefix_cache_hit_percent", _percent(*map(series.counter, ("prefix_cache_hits", "prefix_cache_queries")))
    yield "speculative_acceptance_percent", _percent(*map(series.counter, ("accepted_tokens", "draft_tokens")))
    for counter in _FINISH_COUNTERS:
        yield f"{counter}_per_second", series.rate(counter)


def _percent(part: Values, whole: Values) -> Values:
    return np.minimum(100 * part / np.where(whole > 0, whole, np.nan), 100)


def _line(metric: str, times_ms: NDArray[np.int64], values: Values) -> HistoryLine:
    """Return the line from its first value on, with one null for each gap."""
    is_known = ~np.isnan(values)
    keep = is_known.copy()
    keep[1:] |= is_known[:-1]
    drawn = [None if value != value else value for value in values[keep].round(3).tolist()]
    return HistoryLine.model_construct(metric=metric, subject=SUBJECT, times_ms=times_ms[keep].tolist(), values=drawn)
