"""When an endpoint's capacity runs out, or why that cannot be said."""

from datetime import UTC, date, datetime

from gpulse.capacity.demand.answer import Capacity, RunOut, Status
from gpulse.capacity.demand.forecast import HORIZON_DAYS, LEAST_DAYS, RANGE_PERCENT, Forecast
from gpulse.capacity.demand.trend import WEEK
from gpulse.capacity.demand.usage import Usage
from gpulse.capacity.demand.wording import amount, count, day

_FULL_DAYS = 2  # of the last seven. One may be a spike
_NEARLY, _ABOUT_AS_MUCH = 0.85, 1.05
_SWEEP = "Run a sweep to find its limit."


def run_out(usage: Usage, capacity: Capacity | None, ahead: Forecast | None, days_missing: int) -> RunOut:
    replicas = usage.replicas or 0
    if capacity and replicas and not capacity.is_floor and (reason := _why_full(usage, capacity.expected * replicas)):
        return RunOut(status=Status.ALREADY, summary=f"It is already out of capacity: {reason}.")
    if usage.peak is None:
        return RunOut(status=Status.NO_DATA, summary="No load was recorded in the last seven days.")
    if usage.peak == 0 and (days := usage.days.highest[-WEEK:] == 0).sum() > _FULL_DAYS:
        summary = f"It has had next to no traffic on the {days.sum()} days watched of the last seven."
        return RunOut(status=Status.IDLE, summary=summary)
    if days_missing:
        summary = f"A forecast needs {LEAST_DAYS} days of history, and so {count(days_missing, 'more day')}."
        return RunOut(status=Status.TOO_LITTLE_HISTORY, summary=summary)
    if not ahead:
        return RunOut(status=Status.CANNOT_TELL, summary="It has traffic on too few days to forecast.")
    if not capacity or not replicas:
        return RunOut(status=Status.CANNOT_TELL, summary="gpulse sees no replica of it, and so no capacity.")
    return _from_forecast(usage, capacity, replicas, ahead)


def _why_full(usage: Usage, total: float) -> str | None:
    # A queue from before replicas were added formed at a lower load, and is not counted.
    if (days := usage.saturated_days(above=_NEARLY * total)) >= _FULL_DAYS:
        return f"requests queued on {days} of the last seven days"
    if (days := int((usage.days.highest[-WEEK:] >= total).sum())) >= _FULL_DAYS:
        return f"its peak was over {amount(total)} {usage.unit} on {days} of the last seven days"
    return None


def _from_forecast(usage: Usage, capacity: Capacity, replicas: int, ahead: Forecast) -> RunOut:
    def date_of(days: int | None) -> date | None:
        if days is None:
            return None
        return datetime.fromtimestamp(usage.days.at_ms(len(usage.days.peaks) + days) / 1000, UTC).date()

    earliest, likely, latest = map(date_of, ahead.days_until(capacity.low * replicas, capacity.high * replicas))
    total = capacity.expected * replicas
    if earliest and not ahead.is_growing:
        return _near_its_limit(f"{amount(ahead.usual_peak)} {usage.unit}", ahead.usual_peak / total, capacity)
    if earliest and capacity.is_floor:
        summary = f"Its limit is unknown. From about {day(earliest)} it may need more than it has shown. {_SWEEP}"
        return RunOut(status=Status.CANNOT_TELL, summary=summary)
    if earliest:
        summary = f"It runs out around {day(likely)}" if likely else "It may run out"
        summary += f", between {day(earliest)} and {day(latest)}" if latest else f", on {day(earliest)} at the earliest"
        summary += f" ({RANGE_PERCENT}% range)."
        return RunOut(status=Status.EXPECTED, summary=summary, earliest=earliest, likely=likely, latest=latest)
    if ahead.may_reach(total):
        summary = f"It may be growing by {ahead.weekly_growth[1]:.1%} a week, but that cannot yet be told from noise."
        then = _SWEEP if capacity.is_floor else f"If it is, it runs out within {HORIZON_DAYS} days."
        return RunOut(status=Status.CANNOT_TELL, summary=f"{summary} {then}")
    within = "what it has already shown it can serve" if capacity.is_floor else "its capacity"
    summary = f"Its usual peak stays within {within} for the next {HORIZON_DAYS} days."
    return RunOut(status=Status.NOT_WITHIN_HORIZON, summary=summary)


def _near_its_limit(usual_peak: str, share: float, capacity: Capacity) -> RunOut:
    """Traffic that is not growing has no date."""
    if capacity.is_floor and share <= _ABOUT_AS_MUCH:
        return RunOut(status=Status.NOT_WITHIN_HORIZON, summary="It shows no growth, and has served its usual peak.")
    if capacity.is_floor:
        summary = f"Its usual peak of {usual_peak} is more than this many replicas have served. {_SWEEP}"
        return RunOut(status=Status.CANNOT_TELL, summary=summary)
    if share >= 1:
        return RunOut(status=Status.ALREADY, summary=f"It is already out of capacity: its usual peak is {usual_peak}.")
    summary = f"It shows no growth, but its usual peak of {usual_peak} is too near its capacity to tell."
    return RunOut(status=Status.CANNOT_TELL, summary=summary)
