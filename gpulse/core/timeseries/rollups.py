"""Reads the ten-minute rollups of many series at once, and writes rollups that have no raw points behind them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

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


class Rollup:
    """One series' windows in time order. Windows in which nothing was recorded are left out."""

    def __init__(self, tables: list[Table], names: Sequence[str], start_ms: int, end_ms: int) -> None:
        """Merge tables that have only the time column and `names`. The first table to have a window wins."""
        rows = {name: row for row, name in enumerate([AT, *names])}
        ends = np.cumsum([0, *(table.length for table in tables)]).tolist()
        cells = np.full((len(rows), ends[-1]), np.nan)
        for table, begin, end in zip(tables, ends, ends[1:], strict=False):
            cells[[rows[name] for name in table.names], begin:end] = np.where(table.known, table.cells, np.nan)
        inside = np.flatnonzero((cells[0] >= start_ms) & (cells[0] < end_ms))
        times, first = np.unique(cells[0, inside], return_index=True)
        self.windows: NDArray[np.int64] = (times.astype(np.int64) - start_ms) // WINDOW_MS  # counted from `start_ms`
        self.columns = dict(zip(names, cells[1:, inside[first]], strict=True))


class RollupReader:
    """Loads the rollups of many series, in two queries per 500. A series is decompressed only when it is asked for."""

    def __init__(self, series: Sequence[str], start_ms: int, end_ms: int) -> None:
        """Load the range, whose start and end must be multiples of ten minutes."""
        self._start_ms, self._end_ms = start_ms, end_ms
        self._fresh: dict[str, list[points.Point]] = defaultdict(list)
        self._blocks: dict[str, list[blocks.Data]] = defaultdict(list)
        for batch in _batches(series):
            # Read samples before blocks, so that a window packed between the two queries is not missed.
            fresh = Sample.objects.filter(series__in=batch, at_ms__gte=start_ms, at_ms__lt=end_ms)
            for row in bulk.read(fresh.values_list("series", *points.FIELDS)):
                self._fresh[row[0]].append(row[1:])
            days = Block.objects.filter(step_ms=WINDOW_MS, start_ms__gt=start_ms - DAY_MS, start_ms__lt=end_ms)
            for name, data in bulk.read(days.filter(series__in=batch).values_list("series", "data")):
                self._blocks[name].append(data)

    def of(self, series: str, names: Sequence[str]) -> Rollup:
        # Packed windows go first, so that they win over unpacked points of the same window. Such points arrived late,
        # and are only a small part of that window's data.
        tables = [blocks.read(data, names) for data in self._blocks.get(series, [])]
        if fresh := self._fresh.get(series):
            table = points.table_of(fresh, {name.removesuffix(PEAK) for name in names})
            tables.append(summarise(table).only({AT, *names}))
        return Rollup(tables, names, self._start_ms, self._end_ms)


def _batches(series: Sequence[str]) -> Iterator[Sequence[str]]:
    return (series[index : index + _SERIES_PER_QUERY] for index in range(0, len(series), _SERIES_PER_QUERY))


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
