"""Reads a time range of a series, downsampled to what a chart can show."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, Field

from gpulse.common.durations import Duration
from gpulse.common.errors import InputError
from gpulse.core.db import bulk
from gpulse.core.models import Block, Sample
from gpulse.core.timeseries import blocks, points
from gpulse.core.timeseries.codec import Table
from gpulse.core.timeseries.store import to_ms
from gpulse.core.timeseries.units import AT, DAY_MS, PEAK, RAW, RUN, SEQUENCE, WINDOW_MS

MAX_POINTS = 720
MAX_RAW_RANGE = timedelta(days=1)
_MAX_JOINED_CELLS = 2**17
_GAP_SPACINGS = 2.5
_STEADY_SPACINGS = 3


class HistoryLine(BaseModel):
    """One metric of one subject over time. A null value marks a gap in which nothing was recorded."""

    metric: str
    subject: str
    times_ms: list[int]
    values: list[float | None]

    def between(self, start_ms: int, end_ms: int) -> Self:
        inside = slice(bisect_left(self.times_ms, start_ms), bisect_right(self.times_ms, end_ms))
        return self.model_copy(update={"times_ms": self.times_ms[inside], "values": self.values[inside]})


class HistoryMark(BaseModel):
    """An event that is shown across every chart."""

    at_ms: int
    kind: str
    text: str


class History(BaseModel):
    start_ms: int
    end_ms: int
    lines: list[HistoryLine]
    marks: list[HistoryMark] = []

    def between(self, start: datetime, end: datetime) -> Self:
        start_ms, end_ms = to_ms(start), to_ms(end)
        lines = [line.between(start_ms, end_ms) for line in self.lines]
        marks = [mark for mark in self.marks if start_ms <= mark.at_ms <= end_ms]
        return self.model_copy(update={"start_ms": start_ms, "end_ms": end_ms, "lines": lines, "marks": marks})


class LabelledHistory(History):
    labels: dict[str, str] = Field({}, description="By subject, what the dashboard calls a replica: usually its node")


def _in_utc(at: datetime) -> datetime:
    if not 1970 <= at.year < 3000:
        raise ValueError("must be between the years 1970 and 2999")
    return at.astimezone(UTC) if at.tzinfo else at.replace(tzinfo=UTC)


UtcDatetime = Annotated[datetime, AfterValidator(_in_utc)]


class TimeRange(BaseModel):
    """A time range in a query string. A time is ISO 8601 (UTC unless it gives an offset) or Unix time."""

    range: Annotated[Duration, Field(ge=timedelta(minutes=1))] = timedelta(hours=1)
    start: UtcDatetime | None = Field(None, description="By default, `range` before the end")
    end: UtcDatetime | None = Field(None, description="By default, `range` after the start if both are given, else now")

    def span(self, now: datetime) -> tuple[datetime, datetime]:
        if self.start and "range" in self.model_fields_set:
            if self.end:
                raise InputError("give at most two of range, start and end")
            return self.start, self.start + self.range
        end = self.end or now
        start = self.start or end - self.range
        if start >= end:
            raise InputError("start must be before end" if self.end else "start must be in the past")
        return start, end

    def past_span(self, now: datetime) -> tuple[datetime, datetime]:
        """Return the start and end of the range, cut off at `now`."""
        start, end = self.span(now)
        if start >= now:
            raise InputError("start must be in the past")
        return start, min(end, now)


def _begins_in_rollups(series: str, start_ms: int, end_ms: int) -> bool:
    """Return whether the range begins with rollups alone, since its raw points have expired or it was imported."""
    stored = Block.objects.filter(series=series)
    oldest_raw_ms = stored.filter(step_ms=RAW).order_by("start_ms").values_list("start_ms", flat=True).first()
    until_ms = end_ms if oldest_raw_ms is None else min(end_ms, oldest_raw_ms)
    days = stored.filter(step_ms=WINDOW_MS, start_ms__range=(start_ms - DAY_MS, end_ms))
    windows = (blocks.read(data, ()).column(AT) for data in days.values_list("data", flat=True))
    return any(((times >= start_ms) & (times < until_ms)).any() for times in windows)


def find_gaps(spacings: NDArray[np.float64], least: float) -> NDArray[np.bool_]:
    """Return which spacings between points are gaps: far longer than `least`, and than is usual at that time.

    The interval may have been longer once. So three long spacings in a row are taken for that interval, not for gaps.
    """
    usual = np.full(len(spacings), max(least, np.median(spacings)) if len(spacings) else least, np.float64)
    if len(spacings) >= _STEADY_SPACINGS:
        steady = sliding_window_view(spacings, _STEADY_SPACINGS).min(axis=1)
        around = sliding_window_view(np.pad(steady, _STEADY_SPACINGS - 1), _STEADY_SPACINGS).max(axis=1)
        usual = np.maximum(usual, around)
    return spacings > _GAP_SPACINGS * usual


class Downsampler:
    """Groups points into time buckets. The mean of each bucket becomes one point of a line."""

    def __init__(self, times_ms: NDArray[np.float64], bucket_ms: int) -> None:
        self.buckets, self._bucket_of = np.unique(times_ms // bucket_ms, return_inverse=True)
        self.times_ms = self._mean(times_ms)
        self.insert_gaps(np.zeros(0, np.bool_))

    def insert_gaps(self, is_gap: NDArray[np.bool_]) -> None:
        """Break the line after each bucket where `is_gap` is true. `is_gap` covers every bucket but the last."""
        self._gaps = np.flatnonzero(is_gap) + 1
        times = np.insert(self.times_ms, self._gaps, self.times_ms[self._gaps - 1] + 1)
        self._drawn_ms: list[int] = np.rint(times).astype(np.int64).tolist()

    def line(self, values: NDArray[np.float64], *, metric: str, subject: str, scale: float = 1) -> HistoryLine:
        means = np.insert(self._mean(values) * scale, self._gaps, np.nan)
        # Round only the means that are not whole, because rounding to three decimals would distort a large integer.
        drawn = np.where(means == np.rint(means), means, means.round(3)).tolist()
        for index in np.flatnonzero(np.isnan(means)).tolist():
            drawn[index] = None
        return HistoryLine.model_construct(metric=metric, subject=subject, times_ms=list(self._drawn_ms), values=drawn)

    def _mean(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        known = ~np.isnan(values)
        totals = np.bincount(self._bucket_of, np.where(known, values, 0))
        counts = np.bincount(self._bucket_of, known)
        means = np.full(len(totals), np.nan)
        np.divide(totals, counts, out=means, where=counts > 0)
        return means


class SeriesReader:
    """Reads one series between two times, from raw points or, for a long or old range, from rollups."""

    def __init__(
        self, series: str, start: datetime, end: datetime, interval: timedelta, only: Collection[str] | None = None
    ) -> None:
        """Load the series. If `only` is given, `line` may be called only for those columns."""
        start_ms, end_ms = to_ms(start), to_ms(end)
        step_ms = RAW if end - start <= MAX_RAW_RANGE else WINDOW_MS
        # Read samples before blocks, so that a point packed between the two queries is read twice and not missed.
        fresh = Sample.objects.filter(series=series, at_ms__range=(start_ms, end_ms))
        newest = points.table_of(fresh.values_list(*points.FIELDS))
        packed = _read_blocks(series, step_ms, start_ms, end_ms, only)
        begins_late = not (packed[0].integers(AT) <= start_ms).any()
        if step_ms == RAW and begins_late and _begins_in_rollups(series, start_ms, end_ms):
            step_ms, packed = WINDOW_MS, _read_blocks(series, WINDOW_MS, start_ms, end_ms, only)
        self._tables = [*packed, newest]

        times = self._column(AT)
        keep = np.flatnonzero((times >= start_ms) & (times <= end_ms))
        if step_ms == RAW:
            runs, sequences = (np.hstack([table.integers(name) for table in self._tables]) for name in (RUN, SEQUENCE))
            keep = keep[np.lexsort((sequences[keep], runs[keep]))]
            keep = keep[(np.diff(runs[keep], prepend=-1) != 0) | (np.diff(sequences[keep], prepend=0) != 0)]
        self._keep = keep
        bucket_ms = max(1, (end_ms - start_ms) // MAX_POINTS)
        self._downsampler = Downsampler(times[keep], bucket_ms)
        least_ms = max(interval.total_seconds() * 1000, step_ms, bucket_ms)
        self._downsampler.insert_gaps(find_gaps(np.diff(self._downsampler.times_ms), least_ms))

    def line(self, name: str, *, metric: str, subject: str, scale: float = 1) -> HistoryLine:
        return self._downsampler.line(self._column(name)[self._keep], metric=metric, subject=subject, scale=scale)

    def _column(self, name: str) -> NDArray[np.float64]:
        return np.concatenate([table.column(name) for table in self._tables])


def _read_blocks(series: str, step_ms: int, start_ms: int, end_ms: int, only: Collection[str] | None) -> list[Table]:
    """Return the raw blocks or the rollups that overlap a range, as at least one table."""
    block_ms = WINDOW_MS if step_ms == RAW else DAY_MS
    stored = Block.objects.filter(series=series, step_ms=step_ms, start_ms__range=(start_ms - block_ms, end_ms))
    wanted = None if only is None else {RUN, SEQUENCE, *only}
    tables = (blocks.read(data, wanted) for (data,) in bulk.read(stored.order_by("start_ms").values_list("data")))
    return list(_join_adjacent(tables if step_ms == RAW else map(_without_peaks, tables)))


def _without_peaks(rollup: Table) -> Table:
    return rollup.only({name for name in rollup.names if not name.endswith(PEAK)})


def _join_adjacent(tables: Iterable[Table]) -> Iterator[Table]:
    """Join adjacent tables that have the same columns, so that reading a column takes one step and not hundreds."""
    run: list[Table] = []
    size = 0
    for table in tables:
        if run and (table.names != run[0].names or size + table.cells.size > _MAX_JOINED_CELLS):
            yield Table.joined(run)
            run, size = [], 0
        run.append(table)
        size += table.cells.size
    yield Table.joined(run)
