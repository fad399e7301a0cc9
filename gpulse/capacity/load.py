"""Reads each endpoint's served load, summed over its replicas, in ten-minute windows."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from math import isnan
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from endpoints.history import CHECK_FIELDS, IMPORTED_FIELDS, QUEUE_FIELDS, REPLICAS, imported_series, queue_series
from endpoints.models import Endpoint, Replica
from endpoints.roles import counted_once
from gpulse.capacity.benchmarks.queries import benchmark_periods
from gpulse.core.timeseries.rollups import Rollup, RollupReader
from gpulse.core.timeseries.store import to_ms
from gpulse.core.timeseries.units import FIRST, LAST, PEAK, WINDOW_MS

Values = NDArray[np.float64]
STEP_SECONDS = WINDOW_MS // 1000
# Maps each field of LoadHistory to its stored column.
_COLUMNS = {
    "requests_per_second": "requests_per_second",
    "prompt_tokens_per_second": "prompt_tokens_per_second",
    "output_tokens_per_second": "tokens_per_second",
    "running": "running",
    "waiting": "waiting",
    "waiting_peak": "waiting" + PEAK,
}
_FIELDS = (*_COLUMNS, "replicas_up")
_UP = "up"
_BILLED = "billed_workers"
_READ_COLUMNS = [*_COLUMNS.values(), _UP, _BILLED, REPLICAS, FIRST, LAST]
_UNITS = CHECK_FIELDS | QUEUE_FIELDS | IMPORTED_FIELDS
# A replica that spans this share of a window counts as present throughout. Health checks are staggered, so even a
# replica that never left spans a little less than the whole window.
_WHOLE_WINDOW_SHARE = 0.8


@dataclass(frozen=True)
class LoadHistory:
    """An endpoint's load, with one mean per window in each array.

    NaN means unknown: not monitored, down, or an engine without that metric. gpulse's own probes are excluded, and so
    is any window in which a benchmark ran. The last window may be incomplete.
    """

    start_ms: int
    requests_per_second: Values
    prompt_tokens_per_second: Values
    output_tokens_per_second: Values
    running: Values
    waiting: Values
    waiting_peak: Values
    replicas_up: Values  # for a serverless queue, the workers billed
    is_imported: NDArray[np.bool_]
    is_benchmark: NDArray[np.bool_]  # a benchmark ran, so users' load is unknown
    unmetered_replicas: int = 0  # replicas without metrics, while others had them; left out of every sum
    partial_sums: dict[str, Values] | None = None  # each field summed over the replicas that have it
    monitored_from_ms: int | None = None  # the first health check in the range

    @property
    def end(self) -> datetime:
        return datetime.fromtimestamp(self.start_ms / 1000 + STEP_SECONDS * len(self.running), UTC)

    @property
    def times_ms(self) -> NDArray[np.int64]:
        """Return the start time of each window."""
        return self.start_ms + WINDOW_MS * np.arange(len(self.running), dtype=np.int64)


class _Measured(NamedTuple):
    fields: dict[str, Values]
    unmetered_replicas: int = 0
    partial_sums: dict[str, Values] | None = None


def iter_loads(endpoints: Sequence[Endpoint], start: datetime, end: datetime) -> Iterator[tuple[Endpoint, LoadHistory]]:
    """Yield each endpoint with its load, for every window that overlaps the range.

    A replica with no metrics in the whole range is left out, so that the others still give a trend.
    """
    return _iter_loads(endpoints, start, end, _measured_over_range)


def iter_window_loads(
    endpoints: Sequence[Endpoint], start: datetime, end: datetime
) -> Iterator[tuple[Endpoint, LoadHistory]]:
    """Yield each endpoint with a load in which no window depends on another, so that ranges can be added up.

    Every replica that was up counts. A window's load is unknown if one of them had no metrics in it.
    """
    return _iter_loads(endpoints, start, end, _measured_by_window)


def _iter_loads(
    endpoints: Sequence[Endpoint],
    start: datetime,
    end: datetime,
    measure: Callable[[Rollup, list[tuple[Replica, Rollup]], int], _Measured],
) -> Iterator[tuple[Endpoint, LoadHistory]]:
    """Yield one load at a time, since weeks of a large fleet take many megabytes. The number of queries is fixed."""
    start_ms, end_ms = to_ms(start) // WINDOW_MS * WINDOW_MS, -(-to_ms(end) // WINDOW_MS) * WINDOW_MS
    replicas = defaultdict(list)
    rows = Replica.objects.filter(endpoint__in=endpoints).exclude(retired_at__lt=start)
    for row in rows.only("endpoint_id", "is_gateway", "role", "retired_at"):
        replicas[row.endpoint_id].append(row)
    for own in replicas.values():
        behind = counted_once([row for row in own if not row.is_gateway], lambda row: row.role)
        own[:] = [*behind, *(row for row in own if row.is_gateway)]
    series = [row.check_series for own in replicas.values() for row in own]
    series += [name(endpoint) for endpoint in endpoints for name in (queue_series, imported_series)]
    rollups = RollupReader(series, _READ_COLUMNS, start_ms, end_ms)
    length = max(0, (end_ms - start_ms) // WINDOW_MS)
    benchmarks = benchmark_periods(endpoints, start)
    for endpoint in endpoints:
        checks = [(row, rollups.of(row.check_series)) for row in replicas[endpoint.pk]]
        fields, unmetered, partial_sums = measure(rollups.of(queue_series(endpoint)), checks, length)
        is_imported, is_benchmark = np.zeros(length, np.bool_), np.zeros(length, np.bool_)
        if len((imported := rollups.of(imported_series(endpoint))).windows):
            is_imported = _fill_from_imported(fields, _total([imported], length, up=REPLICAS))
        for began, ended in benchmarks[endpoint.pk]:
            first, last = ((to_ms(moment) - start_ms) // WINDOW_MS for moment in (max(began, start), ended or end))
            is_benchmark[first : last + 1] = True
            for name in _COLUMNS:
                fields[name][first : last + 1] = np.nan
        load = LoadHistory(
            start_ms,
            **fields,
            is_imported=is_imported,
            is_benchmark=is_benchmark,
            unmetered_replicas=unmetered,
            partial_sums=partial_sums,
            monitored_from_ms=_first_check_ms([rollup for _, rollup in checks], start_ms),
        )
        yield endpoint, load


def _first_check_ms(checks: list[Rollup], start_ms: int) -> int | None:
    firsts = [(rollup.windows[0], rollup.columns[FIRST][0]) for rollup in checks if len(rollup.windows)]
    offsets_ms = (window * WINDOW_MS + (0 if isnan(seconds) else 1000 * seconds) for window, seconds in firsts)
    return min((start_ms + int(offset_ms) for offset_ms in offsets_ms), default=None)


def _measured_over_range(queue: Rollup, checks: list[tuple[Replica, Rollup]], length: int) -> _Measured:
    """Return the load from the queue, or else from the replicas that have metrics, or else from the gateway."""
    if len(queue.windows):
        return _Measured(_total([queue], length, up=_BILLED))
    engines = [(row, rollup) for row, rollup in checks if not row.is_gateway]
    if metered := [rollup for _, rollup in engines if _has_metrics(rollup)]:
        unmetered = [rollup for row, rollup in engines if not row.retired_at and not _has_metrics(rollup)]
        return _Measured(_total(metered, length), sum(bool((rollup.columns[_UP] > 0).any()) for rollup in unmetered))
    # Use the gateway's load only if no replica behind it has metrics, so that no request is counted twice.
    fields = _total([rollup for row, rollup in checks if row.is_gateway], length)
    return _Measured(fields | {"replicas_up": _total([rollup for _, rollup in engines], length)["replicas_up"]})


def _measured_by_window(queue: Rollup, checks: list[tuple[Replica, Rollup]], length: int) -> _Measured:
    """Return the load from the same sources as `_measured_over_range`, but choose among them for each window."""
    sums = _sum([rollup for row, rollup in checks if not row.is_gateway], length)
    if gateways := [rollup for row, rollup in checks if row.is_gateway]:
        has_no_metrics = np.isnan(sums.values[:-1]).all(axis=0)
        np.copyto(sums.values[:-1], _sum(gateways, length).values[:-1], where=has_no_metrics)
        sums.is_partial[:, has_no_metrics] = False
    if len(queue.windows):
        sums.values[:, queue.windows] = _sum([queue], length, up=_BILLED).values[:, queue.windows]
        sums.is_partial[:, queue.windows] = False
    return _Measured(_by_field(np.where(sums.is_partial, np.nan, sums.values)), partial_sums=_by_field(sums.values))


def _has_metrics(rollup: Rollup) -> bool:
    return any(np.isfinite(rollup.columns[column]).any() for column in _COLUMNS.values())


class _Sums(NamedTuple):
    """Sums over replicas, with a row for each of `_FIELDS` and a column for each window."""

    values: Values
    is_partial: NDArray[np.bool_]  # a replica was up but lacks the value
    has_gap: NDArray[np.bool_]  # and that replica has such values in other windows


def _total(rollups: list[Rollup], length: int, up: str = _UP) -> dict[str, Values]:
    """Sum the rollups into the fields of a LoadHistory. A window in which a replica was not scraped is unknown."""
    sums = _sum(rollups, length, up)
    return _by_field(np.where(sums.has_gap, np.nan, sums.values))


def _by_field(table: Values) -> dict[str, Values]:
    return dict(zip(_FIELDS, table, strict=True))


def _sum(rollups: list[Rollup], length: int, up: str = _UP) -> _Sums:
    """Sum the rollups. `up` names the column that counts replicas."""
    columns = [*_COLUMNS.values(), up]
    total = np.zeros((len(columns), length))
    is_known, is_partial, has_gap = np.zeros((3, *total.shape), np.bool_)
    for rollup, share in zip(rollups, _presence_shares(rollups, length), strict=True):
        values = np.array([rollup.columns[column] for column in columns])
        known, up_share = np.isfinite(values), rollup.columns[_UP] * _UNITS[_UP]
        up_share[np.isnan(up_share)] = 1
        # A mean of load covers only successful health checks, so scale it by the replica's uptime in the window.
        values[:-1] *= share * np.where(up_share > 0, np.minimum(up_share, 1), 1)
        values[-1] *= share
        total[:, rollup.windows] += np.where(known, values, 0)
        is_known[:, rollup.windows] |= known
        is_lacking = ~known & (share * up_share > 0.5)
        is_partial[:, rollup.windows] |= is_lacking
        has_gap[:, rollup.windows] |= is_lacking & known.any(axis=1, keepdims=True)
    units = np.array([[_UNITS[column.removesuffix(PEAK)]] for column in columns])
    return _Sums(np.where(is_known, total * units, np.nan), is_partial, has_gap)


def _presence_shares(rollups: list[Rollup], length: int) -> list[Values]:
    """Return the share of each monitored window for which each replica existed.

    This keeps a replica and its replacement from being counted as two.
    """
    if len(rollups) == 1:
        return [np.ones(len(rollups[0].windows))]
    first, last = np.full(length, np.inf), np.full(length, -np.inf)
    for rollup in rollups:
        first[rollup.windows] = np.fmin(first[rollup.windows], rollup.columns[FIRST])
        last[rollup.windows] = np.fmax(last[rollup.windows], rollup.columns[LAST])
    shares = []
    for rollup in rollups:
        monitored = (last - first)[rollup.windows]
        share = (rollup.columns[LAST] - rollup.columns[FIRST]) / np.maximum(monitored, 1)
        shares.append(np.where((monitored > STEP_SECONDS / 2) & (share < _WHOLE_WINDOW_SHARE), share, 1))
    return shares


def _fill_from_imported(fields: dict[str, Values], imported: dict[str, Values]) -> NDArray[np.bool_]:
    """Copy imported values into windows where gpulse saw neither load nor an outage, and return their mask."""
    is_used: NDArray[np.bool_] = _has_load(imported) & ~_has_load(fields) & (fields["replicas_up"] != 0)
    for name, values in fields.items():
        np.copyto(values, imported[name], where=is_used & np.isfinite(imported[name]))
    return is_used


def _has_load(fields: dict[str, Values]) -> NDArray[np.bool_]:
    return np.asarray(np.isfinite([fields[name] for name in _COLUMNS]).any(axis=0))
