"""Reads from history when each replica last served a token and each GPU was last utilized."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import numpy as np

from gpulse.core.db import bulk
from gpulse.core.models import Block, Sample
from gpulse.core.timeseries import blocks, points
from gpulse.core.timeseries.codec import Table
from gpulse.core.timeseries.store import to_ms
from gpulse.core.timeseries.units import AT, RAW, WINDOW_MS

_SERIES_PER_QUERY = 100  # limits the rows in memory at once
_MIN_OBSERVED_SHARE = 0.8


@dataclass(frozen=True)
class RecentActivity:
    """The activity of one series during the last `idle_after`."""

    active_at: datetime | None
    observed: timedelta
    is_quiet: bool  # no activity, and observed for long enough to be sure


class ActivityHistory:
    def __init__(self, columns: Mapping[str, Collection[str]], now: datetime, idle_after: timedelta) -> None:
        """Declare which columns of which series may be looked up. History is read on the first lookup."""
        self.now, self.idle_after, self._columns = now, idle_after, columns
        self._start_ms, self._end_ms = to_ms(now - idle_after), to_ms(now)
        self._cache: dict[tuple[str, tuple[str, ...]], RecentActivity] = {}

    def recent(self, series: str, columns: tuple[str, ...], interval: timedelta) -> RecentActivity:
        """Return the series' recent activity. A value above zero in any of the columns counts as activity."""
        if (series, columns) not in self._cache:
            self._cache[series, columns] = self._summarise(self._tables[series], columns, interval)
        return self._cache[series, columns]

    @cached_property
    def _tables(self) -> dict[str, list[Table]]:
        tables: dict[str, list[Table]] = defaultdict(lambda: [blocks.EMPTY])
        names = list(self._columns)
        for at in range(0, len(names), _SERIES_PER_QUERY):
            batch = bulk.AnyOf("series", names[at : at + _SERIES_PER_QUERY])
            # Read samples before packed blocks, so that a sample that is packed into a block between the two queries
            # is read twice rather than missed.
            fresh = Sample.objects.filter(batch, at_ms__gte=self._start_ms).order_by("series")
            for series, rows in groupby(bulk.read(fresh.values_list("series", *points.FIELDS)), itemgetter(0)):
                tables[series].append(points.table_of([row[1:] for row in rows], self._columns[series]))
            packed = Block.objects.filter(batch, step_ms=RAW, start_ms__gt=self._start_ms - WINDOW_MS)
            for series, data in bulk.read(packed.values_list("series", "data")):
                tables[series].append(blocks.read(data, self._columns[series]))
        return tables

    def _summarise(self, tables: list[Table], columns: Collection[str], interval: timedelta) -> RecentActivity:
        times = np.concatenate([table.column(AT) for table in tables])
        values = np.fmax.reduce([np.concatenate([table.column(name) for table in tables]) for name in columns])
        read = (times >= self._start_ms) & (times <= self._end_ms) & ~np.isnan(values)
        active = times[read & (values > 0)]
        spacings = np.diff(np.unique(times[read]), prepend=self._start_ms)
        interval_ms = interval / timedelta(milliseconds=1)
        observed = timedelta(milliseconds=float(np.where(spacings <= 3 * interval_ms, spacings, interval_ms).sum()))
        if len(active):
            return RecentActivity(datetime.fromtimestamp(active.max() / 1000, UTC), observed, is_quiet=False)
        is_quiet = bool(observed) and observed + interval >= _MIN_OBSERVED_SHARE * self.idle_after
        return RecentActivity(None, observed, is_quiet)
