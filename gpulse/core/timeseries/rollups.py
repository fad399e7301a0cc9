"""Reads the ten-minute rollups of many series at once, and writes rollups that have no raw points behind them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from operator import itemgetter

import numpy as np
from django.db import transaction
from numpy.typing import NDArray

from gpulse.core.db import bulk
from gpulse.core.models import Block, Sample
from gpulse.core.timeseries import blocks, points
from gpulse.core.timeseries.codec import Table
from gpulse.core.timeseries.rollup_update import RollupUpdate, by_day
from gpulse.core.timeseries.summary import summarise
from gpulse.core.timeseries.units import AT, DAY_MS, PEAK, WINDOW_MS

_SERIES_PER_QUERY = 500
_POINTS_PER_TABLE = 50_000  # limits memory, and keeps a table far below the size at which it drops columns


class Rollup:
    """One series' windows in time order. Windows in which nothing was recorded are left out."""

    def __init__(self, tables: list[Table], names: Sequence[str], start_ms: int, end_ms: int) -> None:
        """Merge tables that have only the time column and `names`. The first table to have a window wins."""
        rows = {name: row for row, name in enumerate([AT, *names])}
        ends = list(accumulate((table.length for table in tables), initial=0))
        cells = np.full((len(rows), ends[-1]), np.nan)
        for table, begin, end in zip(tables, ends, ends[1:], strict=False):
            cells[[rows[name] for name in table.names], begin:end] = np.where(table.known, table.cells, np.nan)
        inside = np.flatnonzero((cells[0] >= start_ms) & (cells[0] < end_ms))
        times, first = np.unique(cells[0, inside], return_index=True)
        self.windows: NDArray[np.int64] = (times.astype(np.int64) - start_ms) // WINDOW_MS  # counted from `start_ms`
        self.columns = dict(zip(names, cells[1:, inside[first]], strict=True))


class RollupReader:
    """Loads the rollups of many series, in two queries per 500. A series is decompressed only when it is asked for."""

    def __init__(self, series: Sequence[str], names: Sequence[str], start_ms: int, end_ms: int) -> None:
        """Load the named columns in the range, whose start and end must be multiples of ten minutes."""
        self._names, self._start_ms, self._end_ms = names, start_ms, end_ms
        self._empty = Rollup([], names, start_ms, end_ms)
        self._fresh: dict[str, Table] = {}
        self._blocks: dict[str, list[blocks.Data]] = defaultdict(list)
        days = Block.objects.filter(step_ms=WINDOW_MS, start_ms__gte=start_ms // DAY_MS * DAY_MS, start_ms__lt=end_ms)
        for batch in _batches(series):
            # Read samples before blocks, so that a window packed between the two queries is not missed.
            fresh = Sample.objects.filter(series__in=batch, at_ms__gte=start_ms, at_ms__lt=end_ms)
            by_series: dict[str, list[points.Point]] = defaultdict(list)
            for row in bulk.read(fresh.values_list("series", *points.FIELDS)):
                by_series[row[0]].append(row[1:])
            stored = bulk.read(days.filter(series__in=batch).values_list("start_ms", "series", "data"))
            for block_ms, name, data in sorted(stored, key=itemgetter(0)):
                if block_ms <= start_ms:  # a block ends where the next begins, so the earlier ones are out of range
                    self._blocks[name].clear()
                self._blocks[name].append(data)
            longest = max(map(len, by_series.values()), default=1)
            for group in _batches(list(by_series), max(1, _POINTS_PER_TABLE // longest)):
                self._fresh.update(zip(group, self._summarise([by_series[name] for name in group]), strict=True))

    def _summarise(self, series: list[list[points.Point]]) -> list[Table]:
        """Return the rollup of each series' points. They are summarised as one series, with the ranges end to end."""
        span_ms = self._end_ms - self._start_ms
        shifted = (
            (at_ms + number * span_ms, run, sequence, data)
            for number, own in enumerate(series)
            for at_ms, run, sequence, data in own
        )
        table = points.table_of(shifted, {name.removesuffix(PEAK) for name in self._names})
        table = summarise(table).only({AT, *self._names})
        times_ms = table.integers(AT)
        numbers = (times_ms - self._start_ms) // span_ms
        times_ms -= numbers * span_ms  # in the table, too
        return [table.take(numbers == number) for number in range(len(series))]

    def of(self, series: str) -> Rollup:
        # Packed windows go first, so that they win over unpacked points of the same window. Such points arrived late,
        # and are only a small part of that window's data.
        tables = [blocks.read(data, self._names) for data in self._blocks.get(series, [])]
        if series in self._fresh:
            tables.append(self._fresh[series])
        return Rollup(tables, self._names, self._start_ms, self._end_ms) if tables else self._empty


def _batches(series: Sequence[str], size: int = _SERIES_PER_QUERY) -> Iterator[Sequence[str]]:
    return (series[index : index + size] for index in range(0, len(series), size))


@transaction.atomic
def write(series: str, times_ms: NDArray[np.int64], columns: Mapping[str, NDArray[np.float64]]) -> None:
    """Write values directly into the rollups of a series that has no raw points. A NaN leaves its cell unchanged."""
    windows = [(series, start_ms) for start_ms in times_ms.tolist()]
    update = RollupUpdate(windows)
    for day in by_day(windows):
        old, today = update.stored(day), times_ms // DAY_MS * DAY_MS == day[1]
        old_times = old.integers(AT)
        times = np.union1d(old_times, times_ms[today])
        names = sorted({AT, *old.names, *columns})
        cells = np.full((len(names), len(times)), np.nan)
        for row, name in zip(cells, names, strict=True):
            row[np.searchsorted(times, old_times)] = old.column(name)
            values = times_ms.astype(np.float64) if name == AT else columns.get(name)
            if values is not None:
                is_given = today & np.isfinite(values)
                row[np.searchsorted(times, times_ms[is_given])] = values[is_given]
        update.replace(day, old, Table(names, np.rint(np.nan_to_num(cells)).astype(np.int64), np.isfinite(cells)))
    update.save()
