"""Rolls points up into the mean and the peak of each ten minutes."""

import numpy as np

from gpulse.core.timeseries.codec import Table
from gpulse.core.timeseries.units import AT, FIRST, LAST, PEAK, RUN, SEQUENCE, WINDOW_MS

_MIN_INT64 = np.iinfo(np.int64).min


def summarise(points: Table) -> Table:
    """A row for each window that has a point."""
    if not points.length:
        return points
    order = np.argsort(points.integers(AT), kind="stable")
    times = points.integers(AT)[order]
    starts, begins = np.unique(times // WINDOW_MS * WINDOW_MS, return_index=True)
    ends = np.append(begins[1:], len(times)) - 1
    places = [place for place, name in enumerate(points.names) if name not in (AT, RUN, SEQUENCE)]
    cells, known = points.cells[places][:, order], points.known[places][:, order]
    counts = np.add.reduceat(known, begins, axis=1, dtype=np.int64)
    means = np.rint(np.add.reduceat(cells, begins, axis=1, dtype=np.float64) / np.maximum(counts, 1))
    peaks = np.maximum.reduceat(np.where(known, cells, _MIN_INT64), begins, axis=1)
    own = np.array([starts, (times[begins] - starts) // 1000, (times[ends] - starts) // 1000])

    names = [points.names[place] for place in places]
    names = [AT, FIRST, LAST, *names, *(name + PEAK for name in names)]
    by_name = sorted(range(len(names)), key=names.__getitem__)
    is_known = np.vstack([np.ones(own.shape, np.bool_), counts > 0, counts > 0])
    values = np.where(is_known, np.vstack([own, means.astype(np.int64), peaks]), 0)
    return Table([names[place] for place in by_name], values[by_name], is_known[by_name])
