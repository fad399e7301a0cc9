"""Predicts when an endpoint runs out of capacity, or says why that cannot be predicted."""

from datetime import UTC, date, datetime

from gpulse.capacity.forecast.formatting import format_amount, format_count, format_day
from gpulse.capacity.forecast.projection import HORIZON_DAYS, RANGE_PERCENT, Projection
from gpulse.capacity.forecast.schemas import Exhaustion, ExhaustionStatus, ReplicaCapacity
from gpulse.capacity.forecast.trend import WEEK
from gpulse.capacity.forecast.usage import EndpointUsage

_FULL_DAYS = 2  # days at capacity, of the last seven, that count as full; a single day may be a spike
_NEAR_CAPACITY_SHARE = 0.85
_FLOOR_TOLERANCE = 1.05
_SWEEP_ADVICE = "Run a sweep to find its limit."


def predict_exhaustion(
    usage: EndpointUsage, capacity: ReplicaCapacity | None, projected: Projection | None, days_missing: int
) -> Exhaustion:
    replicas = usage.replicas or 0
    if capacity and replicas and not capacity.is_floor and (reason := _why_full(usage, capacity.expected * replicas)):
        return Exhaustion(status=ExhaustionStatus.ALREADY, summary=f"It is already out of capacity: {reason}.")
    if usage.peak is None:
        return Exhaustion(status=ExhaustionStatus.NO_DATA, summary="No load was recorded in the last seven days.")
    if usage.peak == 0 and (days := usage.days.highest[-WEEK:] == 0).sum() > _FULL_DAYS:
        summary = f"It has had almost no traffic on the {days.sum()} days monitored in the last seven."
        return Exhaustion(status=ExhaustionStatus.IDLE, summary=summary)
    if days_missing:
        summary = f"A forecast needs {format_count(days_missing, 'more day')} of history."
        return Exhaustion(status=ExhaustionStatus.TOO_LITTLE_HISTORY, summary=summary)
    if not projected:
        return Exhaustion(status=ExhaustionStatus.CANNOT_TELL, summary="It has traffic on too few days to forecast.")
    if not capacity or not replicas:
        return Exhaustion(
            status=ExhaustionStatus.CANNOT_TELL, summary="gpulse sees none of its replicas, so its capacity is unknown."
        )
    return _from_projection(usage, capacity, replicas, projected)


def _why_full(usage: EndpointUsage, total: float) -> str | None:
    """Return the evidence that the endpoint is already out of capacity, or None."""
    # Count only queues at a load near today's capacity. Queues at a lower load formed before replicas were added.
    if (days := usage.saturated_days(above=_NEAR_CAPACITY_SHARE * total)) >= _FULL_DAYS:
        return f"requests queued on {days} of the last seven days"
    if (days := int((usage.days.highest[-WEEK:] >= total).sum())) >= _FULL_DAYS:
        return f"its peak was over {format_amount(total)} {usage.unit} on {days} of the last seven days"
    return None


def _from_projection(
    usage: EndpointUsage, capacity: ReplicaCapacity, replicas: int, projected: Projection
) -> Exhaustion:
    def date_of(days: int | None) -> date | None:
        if days is None:
            return None
        return datetime.fromtimestamp(usage.days.at_ms(len(usage.days.peaks) + days) / 1000, UTC).date()

    earliest, likely, latest = map(date_of, projected.days_until(capacity.low * replicas, capacity.high * replicas))
    total = capacity.expected * replicas
    if projected.is_provisional and projected.may_reach(total) and (capacity.is_floor or projected.usual_peak < total):
        earliest = None  # the paths are level, but the traffic may not be
    if earliest and not projected.is_growing:
        return _without_growth(
            f"{format_amount(projected.usual_peak)} {usage.unit}", projected.usual_peak / total, capacity
        )
    if earliest and capacity.is_floor:
        summary = f"Its limit is unknown. From about {format_day(earliest)} its load may exceed its known capacity."
        return Exhaustion(status=ExhaustionStatus.CANNOT_TELL, summary=f"{summary} {_SWEEP_ADVICE}")
    if earliest:
        summary = f"It runs out around {format_day(likely)}" if likely else "It may run out"
        summary += (
            f", between {format_day(earliest)} and {format_day(latest)}"
            if latest
            else f", on {format_day(earliest)} at the earliest"
        )
        summary += ", if its growth lasts." if projected.is_provisional else f" ({RANGE_PERCENT}% range)."
        return Exhaustion(
            status=ExhaustionStatus.EXPECTED, summary=summary, earliest=earliest, likely=likely, latest=latest
        )
    if projected.may_reach(total):
        growth = f"{projected.possible_growth:.1%} a week"
        summary = (
            f"It may be growing by up to {growth}: its history is too short to tell."
            if projected.is_provisional
            else f"It may be growing by {growth}, but that is still within the noise."
        )
        advice = _SWEEP_ADVICE if capacity.is_floor else f"If it is, it runs out within {HORIZON_DAYS} days."
        return Exhaustion(status=ExhaustionStatus.CANNOT_TELL, summary=f"{summary} {advice}")
    within = "its known capacity" if capacity.is_floor else "its capacity"
    summary = f"Its usual peak stays within {within} for the next {HORIZON_DAYS} days."
    return Exhaustion(status=ExhaustionStatus.NOT_WITHIN_HORIZON, summary=summary)


def _without_growth(usual_peak: str, share: float, capacity: ReplicaCapacity) -> Exhaustion:
    """Return the status of an endpoint that is near its limit but not growing, and so gets no date."""
    if capacity.is_floor and share <= _FLOOR_TOLERANCE:
        return Exhaustion(
            status=ExhaustionStatus.NOT_WITHIN_HORIZON, summary="It shows no growth, and can serve its usual peak."
        )
    if capacity.is_floor:
        summary = f"Its usual peak of {usual_peak} is over the known capacity of this many replicas. {_SWEEP_ADVICE}"
        return Exhaustion(status=ExhaustionStatus.CANNOT_TELL, summary=summary)
    if share >= 1:
        return Exhaustion(
            status=ExhaustionStatus.ALREADY, summary=f"It is already out of capacity: its usual peak is {usual_peak}."
        )
    summary = f"It shows no growth, but its usual peak of {usual_peak} is too near its capacity to tell."
    return Exhaustion(status=ExhaustionStatus.CANNOT_TELL, summary=summary)
