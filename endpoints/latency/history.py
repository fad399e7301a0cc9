"""Reads back what replicas served in any span of time. A health check counts in the span (start, end] of its time."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from operator import attrgetter
from typing import TypeVar, get_args

import numpy as np
from django.db.models import Q
from numpy.typing import NDArray

from endpoints.history import CHECK_FIELDS, RATES
from endpoints.latency.columns import SECONDS, Layout
from endpoints.latency.samples import OBJECTIVE_COUNTERS, OBJECTIVE_HISTOGRAMS, PROBES, detail_series, objective_series
from endpoints.latency.series import TrafficSeries
from endpoints.latency.served import ServedTraffic
from endpoints.models import Endpoint, Replica
from endpoints.roles import counted_once, prefill_before_decode
from gpulse.clients.metrics import HistogramName
from gpulse.core.timeseries.blocks import EMPTY
from gpulse.core.timeseries.codec import Table
from gpulse.core.timeseries.store import to_ms
from gpulse.core.timeseries.sums import Resolution, SumReader
from gpulse.core.timeseries.units import AT, DAY_MS, PEAK, SUMMED, WINDOW_MS

K = TypeVar("K", bound=Hashable)
_UNOBSERVED = ServedTraffic()
_CHECK_PHASE_MS = 30_000  # how far apart the last checks of replicas that run side by side may be
_MAX_RAW_SPAN = timedelta(hours=6)
_MAX_ROLLUP_SPAN = timedelta(days=62)
_RESOLUTIONS_MS: dict[Resolution, int] = {"raw": 1000, "window": WINDOW_MS, "day": DAY_MS}
# Each gauge's column in the series of health checks, and the unit of that column.
_GAUGES = {
    "running": ("running", CHECK_FIELDS["running"]),
    "waiting": ("waiting", CHECK_FIELDS["waiting"]),
    "kv_usage": ("kv_usage_percent", CHECK_FIELDS["kv_usage_percent"] / 100),
}
_CHECK_COLUMNS = {SUMMED + SECONDS, *RATES, *(name + end for name, _ in _GAUGES.values() for end in ("", PEAK))}


def serving_replicas(endpoint_ids: Iterable[int], start: datetime, *, of_each_role: bool = False) -> list[Replica]:
    """Return the replicas that may have served the endpoints since `start`, including those that have been replaced.

    A gateway counts the same requests again, so it is included only if gpulse has reached no replica behind it.
    Prefill replicas are left out for the same reason, unless the caller keeps the roles apart.
    """
    rows = list(Replica.objects.filter(Q(retired_at=None) | Q(retired_at__gt=start), endpoint_id__in=endpoint_ids))
    gateways = {row.endpoint_id for row in rows if row.is_gateway}
    reached = {
        row.endpoint_id
        for row in rows
        if row.endpoint_id in gateways and not row.is_gateway and row.observation.healthy_at
    }
    behind = defaultdict(list)
    for row in (row for row in rows if not row.is_gateway):
        behind[row.endpoint_id].append(row)
    counted = {
        row.pk for own in behind.values() for row in (own if of_each_role else counted_once(own, attrgetter("role")))
    }
    return [row for row in rows if row.pk in counted or (row.is_gateway and row.endpoint_id not in reached)]


def added_prefill_replicas(endpoint: Endpoint, start: datetime) -> list[Replica]:
    """Return the prefill replicas whose TTFT since `start` is added to that of the `serving_replicas`."""
    return prefill_before_decode(serving_replicas([endpoint.pk], start, of_each_role=True), endpoint.spec.engine)


class TrafficHistory:
    """The stored traffic of some replicas between two times, which is loaded once.

    Its start, its end and the `cuts` are exact to the health check while raw points remain. So is every time in a span
    of up to six hours, unless the caller's `step` is so long that the faster rollups will do. Other times are as exact
    as `resolution`. A span of over two months has no gauges.
    """

    def __init__(
        self,
        replica_ids: Iterable[int],
        start: datetime,
        end: datetime,
        only: Collection[HistogramName] | None = None,
        cuts: Iterable[datetime] = (),
        step: timedelta = timedelta(0),
    ) -> None:
        self._start_ms, self._end_ms = to_ms(start), to_ms(end)
        span = end - start
        is_raw = span <= _MAX_RAW_SPAN and step < timedelta(milliseconds=WINDOW_MS)
        resolution: Resolution = "raw" if is_raw else "window" if span <= _MAX_ROLLUP_SPAN else "day"
        self.resolution = timedelta(milliseconds=_RESOLUTIONS_MS[resolution])
        reader = SumReader({self._start_ms, self._end_ms, *map(to_ms, cuts)}, resolution)
        checks = {pk: Replica(pk=pk).check_series for pk in replica_ids}
        tables = dict(reader.read(list(checks.values()), _CHECK_COLUMNS))
        tables |= reader.read([series(pk) for pk in checks for series in (objective_series, detail_series)])
        histograms = get_args(HistogramName) if only is None else only
        self._replicas = {
            pk: _ReplicaRows(
                [tables.get(name, EMPTY) for name in (series, objective_series(pk), detail_series(pk))],
                histograms,
                has_gauges=resolution != "day",
            )
            for pk, series in checks.items()
        }

    def total(
        self, replica_id: int | None = None, start: datetime | None = None, end: datetime | None = None
    ) -> ServedTraffic:
        """Return the traffic of one replica or of all, in the whole span or in a part of it."""
        edges = [self._start_ms if start is None else to_ms(start), self._end_ms if end is None else to_ms(end)]
        return self._between(np.maximum.accumulate(np.clip(edges, self._start_ms, self._end_ms)), replica_id)[0]

    def steps(self, step: timedelta, replica_id: int | None = None) -> list[ServedTraffic]:
        """Return the traffic in each step from the start on. The last step may be shorter."""
        return self._between(self._edges(step), replica_id)

    def series(self, step: timedelta, replica_id: int | None = None) -> TrafficSeries:
        return TrafficSeries(self._edges(step)[1:], self.steps(step, replica_id))

    def _edges(self, step: timedelta) -> NDArray[np.int64]:
        step_ms = max(step // timedelta(milliseconds=1), 1)
        return np.append(np.arange(self._start_ms, self._end_ms, step_ms), self._end_ms)

    def _between(self, edges_ms: NDArray[np.int64], replica_id: int | None) -> list[ServedTraffic]:
        if replica_id is not None:
            return self._replicas[replica_id].between(edges_ms)
        replicas = sorted(self._replicas.values(), key=lambda replica: replica.life_ms)
        steps: list[list[ServedTraffic]] = [[] for _ in edges_ms[1:]]
        # A replica that replaces another adds to the seconds observed, and one that runs beside another does not.
        seconds, covered_until_ms = np.zeros(len(steps)), -math.inf
        for replica in replicas:
            own = replica.between(edges_ms)
            for parts, traffic in zip(steps, own, strict=True):
                if traffic is not _UNOBSERVED:
                    parts.append(traffic)
            first_ms, last_ms = replica.life_ms
            if last_ms - covered_until_ms > _CHECK_PHASE_MS:
                alive_ms = np.diff(np.clip(edges_ms, first_ms, last_ms))
                alone_ms = np.diff(np.clip(edges_ms, max(first_ms, covered_until_ms), last_ms))
                seconds += np.array([traffic.seconds for traffic in own]) * alone_ms / np.maximum(alive_ms, 1)
                covered_until_ms = last_ms
        merged = map(ServedTraffic.across_replicas, steps)
        return [
            replace(step, seconds=max(step.seconds, sum_)) for step, sum_ in zip(merged, seconds.tolist(), strict=True)
        ]


class _ReplicaRows:
    """One replica's rows, from the series of its health checks and from those of its traffic."""

    def __init__(self, tables: list[Table], histograms: Collection[HistogramName], *, has_gauges: bool) -> None:
        self._checks, self._has_gauges = tables[0], has_gauges
        self._tables = [table.take(np.argsort(table.integers(AT), kind="stable")) for table in tables if table.length]
        self._layout = Layout([name for table in self._tables for name in table.names])
        self._histograms = [name for name in histograms if name in self._layout.histograms]
        self._counters = [name for name in self._layout.counters if name != SECONDS and not name.startswith(PROBES)]
        self._idle = {counter: 0.0 for rate, counter in RATES.items() if rate in self._checks.names}
        observed = self._checks.integers(AT)[self._checks.column(SUMMED + SECONDS) > 0]
        self.life_ms = (int(observed.min()) - _CHECK_PHASE_MS, int(observed.max())) if len(observed) else (0, 0)

    def between(self, edges_ms: NDArray[np.int64]) -> list[ServedTraffic]:
        columns: dict[str, NDArray[np.int64]] = {}
        for table in self._tables:
            for name, sums in zip(table.names, _sums_between(table, edges_ms), strict=True):
                if name.startswith(SUMMED):
                    columns[name] = columns[name] + sums if name in columns else sums
        if not columns:
            return [_UNOBSERVED] * (len(edges_ms) - 1)
        rows = np.array(list(columns.values())).T.tolist()
        return [
            self._traffic(dict(zip(columns, row, strict=True)), *gauges) if any(row) else _UNOBSERVED
            for row, gauges in zip(rows, self._gauges(edges_ms), strict=True)
        ]

    def _traffic(self, sums: Mapping[str, float], means: dict[str, float], peaks: dict[str, float]) -> ServedTraffic:
        layout = self._layout
        return ServedTraffic(
            layout.counter(sums, SECONDS) if SECONDS in layout.counters else 0,
            {name: layout.distribution(sums, name) for name in self._histograms},
            self._idle | {name: layout.counter(sums, name) for name in self._counters},
            means,
            peaks,
        )

    def _gauges(self, edges_ms: NDArray[np.int64]) -> list[tuple[dict[str, float], dict[str, float]]]:
        """Return each step's means, weighted by the seconds that a row covers, and its peaks."""
        checks, count = self._checks, len(edges_ms) - 1
        found: list[tuple[dict[str, float], dict[str, float]]] = [({}, {}) for _ in range(count)]
        steps, weights = np.searchsorted(edges_ms, checks.integers(AT)) - 1, checks.column(SUMMED + SECONDS)
        for gauge, (column, unit) in _GAUGES.items() if self._has_gauges else ():
            values = checks.column(column)
            kept = np.flatnonzero((steps >= 0) & (steps < count) & (weights > 0) & ~np.isnan(values))
            seconds = np.bincount(steps[kept], weights[kept], count)
            means = np.bincount(steps[kept], weights[kept] * values[kept], count) / np.maximum(seconds, 1)
            peaks = np.zeros(count)
            np.maximum.at(peaks, steps[kept], np.fmax(values, checks.column(column + PEAK))[kept])
            for step in np.flatnonzero(seconds).tolist():
                found[step][0][gauge], found[step][1][gauge] = float(means[step] * unit), float(peaks[step] * unit)
        return found


def _sums_between(table: Table, edges_ms: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each column's sum in each step, for a table in time order."""
    rows = np.searchsorted(table.integers(AT), edges_ms, side="right")
    sums, filled = np.zeros((len(table.names), len(rows) - 1), np.int64), np.flatnonzero(np.diff(rows))
    if len(filled):
        sums[:, filled] = np.add.reduceat(table.cells[:, : rows[-1]], rows[filled], axis=1)
    return sums


@dataclass(frozen=True, slots=True)
class ObjectiveTraffic(ServedTraffic):
    """Users' TTFT, ITL, completed and failed requests, and the same of the probes of replicas that lack any of them."""

    probes: ServedTraffic | None = None


def objective_totals(
    replica_ids_by_key: Mapping[K, Sequence[int]], spans: Sequence[tuple[datetime, datetime]]
) -> dict[K, list[ObjectiveTraffic]]:
    """Return what SLOs need, for each group of replicas and each span. It reads little however long the spans are."""
    keys = {objective_series(pk): key for key, ids in replica_ids_by_key.items() for pk in ids}
    sums: dict[K, list[dict[str, float]]] = defaultdict(lambda: [{} for _ in spans])
    if spans_ms := [(to_ms(start), to_ms(end)) for start, end in spans]:
        reader = SumReader({cut for span in spans_ms for cut in span}, "day")
        for series, span, part in reader.add_up(list(keys), spans_ms):
            totals = sums[keys[series]][span]
            for column, value in part:
                totals[column] = totals.get(column, 0) + value
    return {key: [_objective_traffic(totals) for totals in sums[key]] for key in replica_ids_by_key}


def _objective_traffic(sums: Mapping[str, float]) -> ObjectiveTraffic:
    layout = Layout(list(sums))

    def traffic(prefix: str) -> ServedTraffic:
        histograms = (name for name in OBJECTIVE_HISTOGRAMS if prefix + name in layout.histograms)
        counters = (name for name in OBJECTIVE_COUNTERS if prefix + name in layout.counters)
        return ServedTraffic(
            distributions={name: layout.distribution(sums, prefix + name) for name in histograms},
            counters={name: layout.counter(sums, prefix + name) for name in counters},
        )

    users, probes = traffic(""), traffic(PROBES)
    return ObjectiveTraffic(0, users.distributions, users.counters, probes=probes if probes.counters else None)
