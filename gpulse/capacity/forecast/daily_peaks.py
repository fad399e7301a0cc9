"""From ten-minute means to one peak a day, which takes the daily cycle out."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpulse.core.timeseries.units import DAY_MS, WINDOW_MS

Values = NDArray[np.float64]
WINDOWS_PER_DAY = DAY_MS // WINDOW_MS
_WINDOWS_PER_HOUR = WINDOWS_PER_DAY // 24
_PEAK_WINDOWS = 3  # a peak is a load that was reached in this many windows of its day
_BUSY_HOURS, _MIN_OBSERVED_SHARE = 4, 0.7


@dataclass(frozen=True)
class DailyPeaks:
    """A day runs from one quietest hour to the next, so that no time zone's afternoon is cut in two."""

    start_ms: int
    busiest_ms: int  # how far into a day its busiest hour lies
    highest: Values  # of what was seen of each day, however little
    peaks: Values  # NaN where a day's busy hours were not seen. The last is the newest whose busy hours are over

    def at_ms(self, index: int) -> int:
        """The busiest hour of a day, which may be a future one."""
        return self.start_ms + index * DAY_MS + self.busiest_ms

    def index_of(self, times_ms: NDArray[np.int64]) -> NDArray[np.int64]:
        return (times_ms - self.start_ms) // DAY_MS


def daily_peaks(start_ms: int, values: Values) -> DailyPeaks:
    since_midnight = start_ms % DAY_MS // WINDOW_MS
    by_hour = _hourly_medians(_split_into_days(values, since_midnight))
    smooth = by_hour + np.roll(by_hour, 1) + np.roll(by_hour, -1)
    quietest = int(np.argmin(smooth))
    busy = np.argsort(-np.roll(by_hour, -quietest), kind="stable")[:_BUSY_HOURS]
    before = (since_midnight - quietest * _WINDOWS_PER_HOUR) % WINDOWS_PER_DAY
    rows = _split_into_days(values, before)

    seen = np.isfinite(rows)
    ranked = -np.sort(-rows, axis=1)  # NaN sorts last
    highest = ranked[np.arange(len(rows)), np.clip(seen.sum(axis=1), 1, _PEAK_WINDOWS) - 1]
    is_seen = seen.reshape(-1, 24, _WINDOWS_PER_HOUR)[:, busy].mean(axis=(1, 2)) >= _MIN_OBSERVED_SHARE
    hours_into_last = (before + len(values) - (len(rows) - 1) * WINDOWS_PER_DAY) // _WINDOWS_PER_HOUR
    over = len(rows) - int(hours_into_last <= busy.max())
    busiest_ms = int(busy[0]) * _WINDOWS_PER_HOUR * WINDOW_MS
    return DailyPeaks(start_ms - before * WINDOW_MS, busiest_ms, highest, np.where(is_seen, highest, np.nan)[:over])


def _split_into_days(values: Values, before: int) -> Values:
    after = -(before + len(values)) % WINDOWS_PER_DAY
    return np.pad(values, (before, after), constant_values=np.nan).reshape(-1, WINDOWS_PER_DAY)


def _hourly_medians(rows: Values) -> Values:
    """Each hour's median. An hour that is never watched counts as the quietest."""
    hours = np.sort(rows.reshape(-1, 24, _WINDOWS_PER_HOUR).transpose(1, 0, 2).reshape(24, -1), axis=1)
    counts = np.isfinite(hours).sum(axis=1)
    medians: Values = hours[np.arange(24), counts // 2]
    means = np.nansum(hours, axis=1) / np.maximum(counts, 1)  # to break the ties of traffic that is mostly zero
    return np.where(counts > 0, medians + 0.001 * means, -1)
