"""Reads a stretch of a series, thinned to what a chart can show."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

import numpy as np
from django.conf import settings
from django.utils import timezone
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, Field

from core.durations import Duration
from core.errors import InputError
from core.history.codec import Table, decode
from core.history.store import AT, DAY_MS, RAW, RUN, SEQUENCE, WINDOW_MS, row_of, to_ms
from core.models import Block, Sample

MOST_POINTS = 720
LONGEST_RAW_RANGE = timedelta(days=1)


class Line(BaseModel):
    """Where nothing was recorded there is a point with no value, so that a chart draws a gap."""

    metric: str
    subject: str
    times_ms: list[int]
    values: list[float | None]


class Mark(BaseModel):
    """Something that happened, to be shown across every chart."""

    at_ms: int
    kind: str
    text: str


class History(BaseModel):
    start_ms: int
    end_ms: int
    lines: list[Line]
    marks: list[Mark] = []


def _in_utc(at: datetime) -> datetime:
    if not 1970 <= at.year < 3000:
        raise ValueError("must be between the years 1970 and 2999")
    return at.astimezone(UTC) if at.tzinfo else at.replace(tzinfo=UTC)


Moment = Annotated[datetime, AfterValidator(_in_utc)]


class Range(BaseModel):
    """The query string of a history route. A time is ISO 8601, in UTC unless it says otherwise, or Unix time."""

    range: Annotated[Duration, Field(ge=timedelta(minutes=1))] = timedelta(hours=1)
    start: Moment | None = Field(None, description="By default, `range` before the end")
    end: Moment | None = Field(None, description="By default, now")

    def span(self, now: datetime) -> tuple[datetime, datetime]:
        end = self.end or now
        start = self.start or end - self.range
        if start >= end:
            raise InputError("start must be before end" if self.end else "start must be in the past")
        return start, end


def _begins_in_rollups(series: str, start: datetime, end: datetime) -> bool:
    """Whether retention has taken the first readings of a span, and left their means."""
    if start >= timezone.now() - settings.RAW_RETENTION:
        return False
    start_ms, end_ms, blocks = to_ms(start), to_ms(end), Block.objects.filter(series=series)
    oldest_raw_ms = blocks.filter(step_ms=RAW).order_by("start_ms").values_list("start_ms", flat=True).first()
    until_ms = end_ms if oldest_raw_ms is None else min(end_ms, oldest_raw_ms)
    days = blocks.filter(step_ms=WINDOW_MS, start_ms__range=(start_ms - DAY_MS, end_ms))
    windows = (decode(bytes(day.data), {AT}).column(AT) for day in days)
    return any(((times >= start_ms) & (times < until_ms)).any() for times in windows)


class Stretch:
    """One series between two times."""

    def __init__(self, series: str, start: datetime, end: datetime, interval: timedelta) -> None:
        start_ms, end_ms = to_ms(start), to_ms(end)
        is_raw = end - start <= LONGEST_RAW_RANGE and not _begins_in_rollups(series, start, end)
        step_ms, block_ms = (RAW, WINDOW_MS) if is_raw else (WINDOW_MS, DAY_MS)
        # Points before blocks: one that is packed between the two queries is then read twice, not missed.
        fresh = list(Sample.objects.filter(series=series, at_ms__range=(start_ms, end_ms)))
        blocks = Block.objects.filter(series=series, step_ms=step_ms, start_ms__range=(start_ms - block_ms, end_ms))
        self._tables = [decode(bytes(block.data)) for block in blocks]
        self._tables.append(Table.from_rows([row_of(point) for point in fresh]))

        times = self._column(AT)
        keep = np.flatnonzero((times >= start_ms) & (times <= end_ms))
        if step_ms == RAW:
            identities = np.stack([self._column(RUN), self._column(SEQUENCE)], axis=1)[keep]
            keep = keep[np.unique(identities, axis=0, return_index=True)[1]]
        self._keep = keep
        bucket_ms = max(1, (end_ms - start_ms) // MOST_POINTS)
        self._bucket = np.unique(times[keep] // bucket_ms, return_inverse=True)[1]
        self._times = self._mean(times[keep])
        spacings = np.diff(self._times)
        usual_ms = max(interval.total_seconds() * 1000, step_ms, bucket_ms, np.median(spacings) if len(spacings) else 0)
        self._gaps = np.flatnonzero(spacings > 2.5 * usual_ms) + 1

    def line(self, name: str, *, metric: str, subject: str, scale: float = 1) -> Line:
        times = np.insert(self._times, self._gaps, self._times[self._gaps - 1] + 1)
        values = np.insert(self._mean(self._column(name)[self._keep]) * scale, self._gaps, np.nan)
        return Line(
            metric=metric,
            subject=subject,
            times_ms=[round(time) for time in times.tolist()],
            values=[None if value != value else round(value, 3) for value in values.tolist()],
        )

    def _column(self, name: str) -> NDArray[np.float64]:
        return np.concatenate([table.column(name) for table in self._tables])

    def _mean(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        known = ~np.isnan(values)
        totals = np.bincount(self._bucket, np.where(known, values, 0))
        counts = np.bincount(self._bucket, known)
        means = np.full(len(totals), np.nan)
        np.divide(totals, counts, out=means, where=counts > 0)
        return means
