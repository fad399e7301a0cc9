"""An endpoint's load in the one unit that it is planned in, and when its replicas could not keep up."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gpulse.capacity.forecast.daily_peaks import WINDOWS_PER_DAY, DailyPeaks, Values, daily_peaks
from gpulse.capacity.forecast.schemas import LoadUnit
from gpulse.capacity.forecast.trend import WEEK
from gpulse.capacity.load import LoadHistory

LAST_WEEK = slice(-WEEK * WINDOWS_PER_DAY, None)
_STEADY_QUEUE_SHARE = 1 / 3  # of a window's longest queue. A mean below it was a burst
_SATURATED_LOAD_SHARE = 0.7  # of the most that a replica has served. A queue at less is a hang or a cold start
MIN_WINDOWS = 3


@dataclass(frozen=True)
class EndpointUsage:
    load: LoadHistory
    unit: LoadUnit
    values: Values
    replicas: int | None  # now
    autoscales: bool  # then a queue says that it is full only while every replica runs

    @classmethod
    def of(cls, load: LoadHistory, replicas: int | None, *, autoscales: bool = False) -> "EndpointUsage | None":
        """In the first unit that is known for most of the time that any is."""
        choices = {
            LoadUnit.REQUESTS: load.requests_per_second,
            LoadUnit.TOKENS: load.output_tokens_per_second,
            LoadUnit.AT_ONCE: load.running,
        }
        known = {unit: int(np.isfinite(values).sum()) for unit, values in choices.items()}
        unit = next((unit for unit, count in known.items() if count > max(known.values()) / 2), None)
        return cls(load, unit, choices[unit], replicas, autoscales) if unit else None

    @cached_property
    def days(self) -> DailyPeaks:
        return daily_peaks(self.load.start_ms, self.values)

    @cached_property
    def peak(self) -> float | None:
        highest = self.days.highest[max(0, len(self.days.peaks) - WEEK) :]
        return float(np.nanmax(highest)) if np.isfinite(highest).any() else None

    @cached_property
    def replicas_up(self) -> Values:
        """Where they were not counted, as many as now."""
        counts = np.where(np.isfinite(self.load.replicas_up), self.load.replicas_up, self.replicas or np.nan)
        return np.maximum(counts, 1)

    @cached_property
    def per_replica(self) -> Values:
        return self.values / self.replicas_up

    @cached_property
    def is_saturated(self) -> NDArray[np.bool_]:
        """For each window: a queue stood at the replicas, while they worked about as hard as they ever have."""
        waiting = self.load.waiting
        is_queued = (waiting >= self.replicas_up) & ~(waiting < _STEADY_QUEUE_SHARE * self.load.waiting_peak)
        if self.autoscales:
            is_queued &= self.replicas_up >= 0.9 * (self.replicas or np.inf)
        served = self.per_replica[self.per_replica > 0]
        return is_queued & (
            self.per_replica >= _SATURATED_LOAD_SHARE * (np.quantile(served, 0.95) if len(served) else np.inf)
        )

    def saturated_days(self, above: float = 0) -> int:
        """Of the last seven, counting only windows in which it served more than `above`."""
        times_ms = self.load.times_ms[LAST_WEEK][(self.is_saturated & (self.values >= above))[LAST_WEEK]]
        return min(int((np.unique(self.days.index_of(times_ms), return_counts=True)[1] >= MIN_WINDOWS).sum()), WEEK)

    def tokens_per_request(self, tokens_per_second: Values) -> float | None:
        """The mean of the last week."""
        tokens, requests = tokens_per_second[LAST_WEEK], self.load.requests_per_second[LAST_WEEK]
        both = np.isfinite(tokens) & np.isfinite(requests)
        return float(tokens[both].sum() / requests[both].sum()) if requests[both].any() and tokens[both].any() else None
