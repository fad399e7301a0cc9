"""What each endpoint served, summed over its replicas, on a regular grid of ten minutes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from numpy.typing import NDArray

from endpoints.history import CHECK_FIELDS, IMPORTED_FIELDS, QUEUE_FIELDS, REPLICAS, imported_series, queue_series
from endpoints.models import Endpoint, Replica
from gpulse.capacity.benchmarks.queries import benchmark_periods
from gpulse.capacity.models import Run
from gpulse.core.timeseries.rollups import Rollup, RollupReader
from gpulse.core.timeseries.store import FIRST, LAST, PEAK, WINDOW_MS, to_ms

Values = NDArray[np.float64]
STEP_SECONDS = WINDOW_MS // 1000
# A field of Load -> its stored column.
_COLUMNS = {
    "requests_per_second": "requests_per_second",
    "prompt_tokens_per_second": "prompt_tokens_per_second",
    "output_tokens_per_second": "tokens_per_second",
    "running": "running",
    "waiting": "waiting",
    "waiting_peak": "waiting" + PEAK,
}
_UP, _BILLED = "up", "billed_workers"
_READ_COLUMNS = [*_COLUMNS.values(), _UP, _BILLED, REPLICAS, FIRST, LAST]
_UNITS = CHECK_FIELDS | QUEUE_FIELDS | IMPORTED_FIELDS
_WHOLE_WINDOW_SHARE = 0.8  # checks are staggered, so a replica that was there all along seems a little short of it


@dataclass(frozen=True)
class LoadHistory:
    """Each array has one mean for each window. NaN is unknown: not watched, down, or an engine with no such metric.

    gpulse's own probes are left out, and so is a window in which a benchmark ran. The last may be under way.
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
    is_benchmark: NDArray[np.bool_]  # a benchmark ran, so what users sent is unknown
    unmetered_replicas: int = 0  # present ones that gave no metrics while others did. They are in no sum

    @property
    def times_ms(self) -> NDArray[np.int64]:
        """When each window starts."""
        return self.start_ms + WINDOW_MS * np.arange(len(self.running), dtype=np.int64)


def load_of(endpoint: Endpoint, start: datetime, end: datetime) -> LoadHistory:
    return loads_of([endpoint], start, end)[endpoint.pk]


def loads_of(endpoints: Sequence[Endpoint], start: datetime, end: datetime) -> dict[int, LoadHistory]:
    """By the endpoint's primary key, for every window that overlaps the time between the two."""
    return {endpoint.pk: load for endpoint, load in iter_loads(endpoints, start, end)}


def iter_loads(endpoints: Sequence[Endpoint], start: datetime, end: datetime) -> Iterator[tuple[Endpoint, LoadHistory]]:
    """One at a time, since weeks of a large fleet are many megabytes. Only a benchmarked one adds a query."""
    start_ms, end_ms = to_ms(start) // WINDOW_MS * WINDOW_MS, -(-to_ms(end) // WINDOW_MS) * WINDOW_MS
    replicas = defaultdict(list)
    rows = Replica.objects.filter(endpoint__in=endpoints).exclude(retired_at__lt=start)
    for row in rows.only("endpoint_id", "is_gateway", "retired_at"):
        replicas[row.endpoint_id].append(row)
    series = [row.check_series for own in replicas.values() for row in own]
    series += [name(endpoint) for endpoint in endpoints for name in (queue_series, imported_series)]
    rollups, length = RollupReader(series, start_ms, end_ms), max(0, (end_ms - start_ms) // WINDOW_MS)
    benchmarked = set(Run.objects.exclude(ended_at__lt=start).order_by().values_list("endpoint_id", flat=True))
    for endpoint in endpoints:
        fields, unmetered = _measured(endpoint, replicas[endpoint.pk], rollups, length)
        imported = _total([rollups.of(imported_series(endpoint), _READ_COLUMNS)], length, up=REPLICAS)
        is_imported, is_benchmark = _fill_from_imported(fields, imported), np.zeros(length, np.bool_)
        for began, ended in benchmark_periods(endpoint, start, end) if endpoint.pk in benchmarked else []:
            is_benchmark[(to_ms(began) - start_ms) // WINDOW_MS : (to_ms(ended) - start_ms) // WINDOW_MS + 1] = True
        for name in _COLUMNS:
            fields[name][is_benchmark] = np.nan
        yield (
            endpoint,
            LoadHistory(
                start_ms, **fields, is_imported=is_imported, is_benchmark=is_benchmark, unmetered_replicas=unmetered
            ),
        )


def _measured(
    endpoint: Endpoint, rows: list[Replica], rollups: RollupReader, length: int
) -> tuple[dict[str, Values], int]:
    if len((queue := rollups.of(queue_series(endpoint), _READ_COLUMNS)).windows):
        return _total([queue], length, up=_BILLED), 0
    read = [(row, rollups.of(row.check_series, _READ_COLUMNS)) for row in rows]
    behind = [(row, rollup) for row, rollup in read if not row.is_gateway]
    if metered := [rollup for _, rollup in behind if _has_metrics(rollup)]:
        silent = [rollup for row, rollup in behind if not row.retired_at and not _has_metrics(rollup)]
        return _total(metered, length), sum(bool((rollup.columns[_UP] > 0).any()) for rollup in silent)
    # A gateway counts only where no replica behind it can be read: its requests are theirs.
    fields = _total([rollup for row, rollup in read if row.is_gateway], length)
    return fields | {"replicas_up": _total([rollup for _, rollup in behind], length)["replicas_up"]}, 0


def _has_metrics(rollup: Rollup) -> bool:
    return any(np.isfinite(rollup.columns[column]).any() for column in _COLUMNS.values())


def _total(rollups: list[Rollup], length: int, up: str = _UP) -> dict[str, Values]:
    shares, fields = _presence_shares(rollups, length), {}
    for field, column in (_COLUMNS | {"replicas_up": up}).items():
        total, is_known, is_short = np.zeros(length), np.zeros(length, np.bool_), np.zeros(length, np.bool_)
        for rollup, share in zip(rollups, shares, strict=True):
            values, answering = rollup.columns[column], np.nan_to_num(rollup.columns[_UP] * _UNITS[_UP], nan=1)
            known = np.isfinite(values)
            # A mean is over the checks that were answered. One that was down for half the window served half of it.
            weight = share if field == "replicas_up" else share * np.where(answering > 0, np.minimum(answering, 1), 1)
            total[rollup.windows] += np.where(known, values * weight, 0)
            is_known[rollup.windows] |= known
            if known.any():  # it was up but not read, so the sum would be too low
                is_short[rollup.windows] |= ~known & (share * answering > 0.5)
        fields[field] = np.where(is_known & ~is_short, total * _UNITS[column.removesuffix(PEAK)], np.nan)
    return fields


def _presence_shares(rollups: list[Rollup], length: int) -> list[Values]:
    """For how much of the watched part of each window a replica existed. One that replaces another is not a second."""
    first, last = np.full(length, np.inf), np.full(length, -np.inf)
    for one in rollups:
        first[one.windows] = np.fmin(first[one.windows], one.columns[FIRST])
        last[one.windows] = np.fmax(last[one.windows], one.columns[LAST])
    shares = []
    for one in rollups:
        watched = (last - first)[one.windows]
        share = (one.columns[LAST] - one.columns[FIRST]) / np.maximum(watched, 1)
        shares.append(np.where((watched > STEP_SECONDS / 2) & (share < _WHOLE_WINDOW_SHARE), share, 1))
    return shares


def _fill_from_imported(fields: dict[str, Values], imported: dict[str, Values]) -> NDArray[np.bool_]:
    """Only into windows in which gpulse saw neither load nor an outage."""
    is_used: NDArray[np.bool_] = _has_load(imported) & ~_has_load(fields) & (fields["replicas_up"] != 0)
    for name, values in fields.items():
        np.copyto(values, imported[name], where=is_used & np.isfinite(imported[name]))
    return is_used


def _has_load(fields: dict[str, Values]) -> NDArray[np.bool_]:
    return np.asarray(np.isfinite([fields[name] for name in _COLUMNS]).any(axis=0))
