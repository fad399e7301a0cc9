"""Reads the whole fleet's history from totals that are stored when samples are packed into ten-minute rollups.

The cost therefore does not depend on the size of the fleet.
"""

from datetime import datetime, timedelta

import numpy as np

from fleet.history import GPU_FIELDS
from gpulse.core.models import Block
from gpulse.core.timeseries import blocks, packing, totals
from gpulse.core.timeseries.codec import Table
from gpulse.core.timeseries.query import MAX_POINTS, Downsampler, History
from gpulse.core.timeseries.store import to_ms
from gpulse.core.timeseries.units import AT, DAY_MS, WINDOW_MS

_MEAN_FIELDS = ("utilization_percent",)


def history_length(now: datetime) -> timedelta:
    """Return how far back the stored totals go."""
    days = Block.objects.filter(series=totals.SERIES, step_ms=WINDOW_MS).order_by("start_ms")
    if (data := days.values_list("data", flat=True).first()) is None:
        return timedelta(0)
    now_ms = to_ms(now)
    return timedelta(milliseconds=now_ms - int(blocks.read(data).integers(AT).min(initial=now_ms)))


def fleet_history(start: datetime, end: datetime) -> History:
    start_ms, end_ms = to_ms(start), to_ms(end)
    # Stop before the window that is still being packed. It holds only some of the nodes, and would look like a dip.
    until_ms = min(end_ms, packing.packed_until_ms() or end_ms)
    days = Block.objects.filter(series=totals.SERIES, step_ms=WINDOW_MS, start_ms__range=(start_ms - DAY_MS, end_ms))
    table = Table.joined([blocks.read(data) for data in days.values_list("data", flat=True)])
    table = table.take((table.integers(AT) >= start_ms) & (table.integers(AT) < until_ms))

    downsampler = Downsampler(
        table.column(AT), -(-(end_ms - start_ms) // (MAX_POINTS * WINDOW_MS)) * WINDOW_MS or WINDOW_MS
    )
    downsampler.insert_gaps(np.diff(downsampler.buckets) > 1)
    lines = [downsampler.line(table.column(totals.GPUS), metric="gpus_reporting", subject=totals.SERIES)]
    for field in totals.FIELDS:
        counts = table.column(field + totals.COUNT)
        sums = np.where(counts > 0, table.column(field), np.nan)
        values = sums / counts if field in _MEAN_FIELDS else sums
        lines.append(downsampler.line(values, metric=field, subject=totals.SERIES, scale=GPU_FIELDS[field]))
    return History(start_ms=start_ms, end_ms=end_ms, lines=lines)
