"""Reduces ten-minute means to one peak per day, which removes the daily cycle."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpulse.core.timeseries.units import DAY_MS, WINDOW_MS

Values = NDArray[np.float64]
WINDOWS_PER_DAY = DAY_MS // WINDOW_MS
_WINDOWS_PER_HOUR = WINDOWS_PER_DAY // 24
_PEAK_WINDOWS = 3  # a day's peak is the load reached in at least this many windows
_BUSY_HOURS = 4
_MIN_OBSERVED_SHARE = 0.7


@dataclass(frozen=True)
class DailyPeaks:
    """One peak load per day.

    Each day starts at the endpoint's quietest hour rather than at midnight, so that the busy period is not split in any
    time zone.
    """

    start_ms: int
    busiest_ms: int  # offset of the busiest hour within a day
    highest: Values  # the peak of each day, however little of the day was observed
    # Like `highest`, but NaN for a day whose busy hours were not observed. The last day is included only once its busy
    # hours are over.
    peaks: Values

    def at_ms(self, index: int) -> int:
        """Return the time of the busiest hour of day `index`, which may be in the future."""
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

    observed = np.isfinite(rows)
    ranked = -np.sort(-rows, axis=1)  # NaN sorts last
    highest = ranked[np.arange(len(rows)), np.clip(observed.sum(axis=1), 1, _PEAK_WINDOWS) - 1]
    is_observed = observed.reshape(-1, 24, _WINDOWS_PER_HOUR)[:, busy].mean(axis=(1, 2)) >= _MIN_OBSERVED_SHARE
    hours_into_last = (before + len(values) - (len(rows) - 1) * WINDOWS_PER_DAY) // _WINDOWS_PER_HOUR
    complete_days = len(rows) - int(hours_into_last <= busy.max())
    busiest_ms = int(busy[0]) * _WINDOWS_PER_HOUR * WINDOW_MS
    return DailyPeaks(
        start_ms - before * WINDOW_MS, busiest_ms, highest, np.where(is_observed, highest, np.nan)[:complete_days]
    )


def _split_into_days(values: Values, before: int) -> Values:
    """Return the values with one row per day, after padding `before` windows of NaN at the start."""
    after = -(before + len(values)) % WINDOWS_PER_DAY
    return np.pad(values, (before, after), constant_values=np.nan).reshape(-1, WINDOWS_PER_DAY)


def _hourly_medians(rows: Values) -> Values:
    """Return the median load of each hour of the day. An hour that was never observed counts as the quietest."""
    hours = np.sort(rows.reshape(-1, 24, _WINDOWS_PER_HOUR).transpose(1, 0, 2).reshape(24, -1), axis=1)
    counts = np.isfinite(hours).sum(axis=1)
    medians: Values = hours[np.arange(24), counts // 2]
    means = np.nansum(hours, axis=1) / np.maximum(counts, 1)  # breaks ties when traffic is mostly zero
    return np.where(counts > 0, medians + 0.001 * means, -1)
