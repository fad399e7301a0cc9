"""The points behind an endpoint's charts."""

import math
from datetime import UTC, datetime

import numpy as np

from gpulse.capacity.demand.answer import Day, DemandDetail, Question, Series
from gpulse.capacity.demand.assess import Subject, assess
from gpulse.capacity.demand.days import WINDOWS_A_DAY, Days, Values
from gpulse.capacity.demand.forecast import Band
from gpulse.capacity.demand.trend import WEEK
from gpulse.core.timeseries.units import WINDOW_MS


def detail(subject: Subject, question: Question) -> DemandDetail:
    found = DemandDetail(**dict(assess(subject, question)))
    if (usage := subject.usage) is None:
        return found
    days, today = usage.days, len(usage.days.peaks)
    first = max(len(usage.values) - 2 * WEEK * WINDOWS_A_DAY, int(np.argmax(np.isfinite(usage.values))))
    values = [_known(value) for value in usage.values[first:].tolist()]
    found.load = Series(start_ms=int(usage.load.times_ms[first]), step_ms=WINDOW_MS, values=values)
    if np.isfinite(days.peaks).any():
        first = int(np.argmax(np.isfinite(days.peaks)))
        found.past_days = _days(days, first, peak=days.peaks[first:])
    if found.backtest and (ahead := subject.ahead) and (test := subject.backtest):
        for index in ahead.trend.one_offs:
            found.past_days[index - first].is_one_off = True
        found.forecast_days = _days(days, today, **_columns(ahead.band))
        found.backtest_days = _days(
            days, today - WEEK, peak=test.actual, week_before=test.week_before, **_columns(test.band)
        )
    return found


def _columns(band: Band) -> dict[str, Values]:
    return {"low": band.low, "expected": band.expected, "high": band.high}


def _days(days: Days, first: int, **columns: Values) -> list[Day]:
    return [
        Day.model_validate(
            {"at": datetime.fromtimestamp(days.at_ms(index) / 1000, UTC)}
            | dict(zip(columns, map(_known, row), strict=True))
        )
        for index, row in enumerate(np.column_stack([*columns.values()]).tolist(), first)
    ]


def _known(value: float) -> float | None:
    return round(value, 4) if math.isfinite(value) else None
