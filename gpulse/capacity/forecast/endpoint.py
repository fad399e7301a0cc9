"""One endpoint's demand, from its load and what is known of its capacity."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

import numpy as np

from gpulse.capacity.benchmarks.queries import MeasuredSweep
from gpulse.capacity.forecast import projection
from gpulse.capacity.forecast.daily_peaks import Values
from gpulse.capacity.forecast.exhaustion import predict_exhaustion
from gpulse.capacity.forecast.formatting import format_amount, format_count, format_day
from gpulse.capacity.forecast.replica_capacity import CapacityEstimate, estimate_capacity, replicas_for
from gpulse.capacity.forecast.schemas import (
    BacktestScore,
    EndpointForecast,
    Exhaustion,
    ExhaustionStatus,
    ForecastQuery,
    Growth,
)
from gpulse.capacity.forecast.usage import LAST_WEEK, EndpointUsage
from gpulse.capacity.load import LoadHistory

_NO_LOAD = "No load is recorded yet. That takes ten minutes, and an engine with metrics."
_UNUSUAL_PEAK_RATIO = 1.25
_POOR_ERROR_PERCENT = 25


@dataclass(frozen=True)
class ForecastInputs:
    name: str
    load: LoadHistory
    replicas: int | None = 1  # for a serverless endpoint, the most workers that it may have
    min_ready: int = 1
    is_serverless: bool = False
    sweep: MeasuredSweep | None = None
    changed_at: datetime | None = None

    @cached_property
    def usage(self) -> EndpointUsage | None:
        return EndpointUsage.of(self.load, self.replicas, autoscales=self.is_serverless)

    @cached_property
    def ceiling(self) -> CapacityEstimate:
        return estimate_capacity(self.usage, self.sweep, self.changed_at) if self.usage else CapacityEstimate(None)

    @cached_property
    def peaks(self) -> Values:
        return projection.since_first_traffic(self.usage.days.peaks) if self.usage else np.empty(0)

    @cached_property
    def ahead(self) -> projection.Projection | None:
        is_learnable = not projection.days_missing(self.peaks) and not projection.is_sporadic(self.peaks)
        return projection.project(self.peaks) if is_learnable else None

    @cached_property
    def backtest(self) -> projection.Backtest | None:
        return projection.backtest(self.peaks) if self.ahead else None


def forecast_endpoint(subject: ForecastInputs, question: ForecastQuery) -> EndpointForecast:
    usage, capacity, ahead = subject.usage, subject.ceiling.capacity, subject.ahead
    demand = EndpointForecast(
        endpoint=subject.name,
        replicas=subject.replicas,
        target=question.target,
        headroom_percent=question.headroom_percent,
        run_out=Exhaustion(status=ExhaustionStatus.NO_DATA, summary=_NO_LOAD),
    )
    if usage is None:
        return demand
    demand.unit, demand.peak, demand.saturated_days = usage.unit, usage.peak, usage.saturated_days()
    demand.days_watched = int(np.isfinite(usage.days.peaks).sum())
    demand.days_missing = projection.days_missing(subject.peaks)
    demand.run_out = predict_exhaustion(usage, capacity, ahead, demand.days_missing)
    demand.target, demand.capacity_per_replica = question.target or usage.peak, capacity
    if capacity and subject.replicas:
        demand.capacity = capacity.expected * subject.replicas
        demand.used_percent = None if usage.peak is None or capacity.is_floor else 100 * usage.peak / demand.capacity
    if capacity and demand.target is not None:
        needed = replicas_for(demand.target, capacity, question.headroom_percent)
        demand.replicas_needed = max(needed, subject.min_ready)
    if ahead and subject.backtest and demand.run_out.status is not ExhaustionStatus.IDLE:
        demand.usual_peak, demand.growth, demand.backtest = ahead.usual_peak, _growth(ahead), _score(subject.backtest)
    demand.warnings = subject.ceiling.warnings + _warnings(demand, usage)
    demand.assumptions = _assumptions(subject, usage, demand)
    return demand


def _growth(ahead: projection.Projection) -> Growth:
    low, expected, high = (100 * share for share in ahead.weekly_growth)
    return Growth(
        direction="growing" if ahead.is_growing else "falling" if ahead.trend.is_significant else "level",
        low_percent=low,
        expected_percent=expected,
        high_percent=high,
    )


def _score(test: projection.Backtest) -> BacktestScore:
    own, naive = (test.error(predicted) for predicted in (test.band.expected, test.week_before))
    return BacktestScore(
        error_percent=None if own is None else 100 * own,
        naive_error_percent=None if naive is None else 100 * naive,
        days_in_range=test.days_in_range,
        days=int(test.is_scored.sum()),
    )


def _warnings(demand: EndpointForecast, usage: EndpointUsage) -> list[str]:
    found = []
    if demand.saturated_days:
        found.append(
            f"Requests queued on {demand.saturated_days} of the last seven days. What it served then is less than what"
            " was asked, so its peak, its trend and the replicas needed may all be too low."
        )
    if demand.peak and demand.usual_peak and demand.peak > _UNUSUAL_PEAK_RATIO * demand.usual_peak:
        found.append(f"Last week's peak was unusual. The forecast starts from {format_amount(demand.usual_peak)}.")
    if demand.backtest and (error := demand.backtest.error_percent or 0) > _POOR_ERROR_PERCENT:
        found.append(f"This method would have missed last week by {error:.0f}%. Do not lean on its forecast.")
    if silent := usage.load.unmetered_replicas:
        found.append(f"The load leaves out {format_count(silent, 'replica')} with no metrics.")
    return found


def _assumptions(subject: ForecastInputs, usage: EndpointUsage, demand: EndpointForecast) -> list[str]:
    load, days = usage.load, usage.days
    found = [
        "A day's peak is the load that it reached for half an hour in all. The peak shown is last week's highest.",
        "Load is what was served, without gpulse's probes. Time that was not watched is unknown, not zero.",
    ]
    if demand.capacity_per_replica:
        found.append(demand.capacity_per_replica.explanation)
        found.append("Replicas are alike and share the load evenly, and requests stay as long as they are.")
    if demand.replicas:
        has = "may run" if subject.is_serverless else "keeps"
        found.append(f"It {has} {format_count(demand.replicas, 'worker' if subject.is_serverless else 'replica')}.")
        if (most := round(float(usage.replicas_up[LAST_WEEK].max()))) > demand.replicas:
            found[-1] += f" It had {most} last week, so an autoscaler may give it more."
    if subject.ahead and demand.growth:
        found.append(
            "Each weekday keeps its share of the week. "
            + ("Traffic stays level." if demand.growth.direction == "level" else "The trend goes on as it has.")
            + " It runs out when a usual day's peak reaches its capacity, with no headroom. A busy day can come sooner."
        )
        for index, factor in subject.ahead.trend.steps:
            at = datetime.fromtimestamp(days.at_ms(index) / 1000, UTC)
            found.append(
                f"Traffic changed by {factor - 1:+.0%} on {format_day(at)}. That is taken as a step, not as a trend."
            )
        if outliers := subject.ahead.trend.outliers:
            found.append(f"The fit leaves out {format_count(len(outliers), 'one-off day')}.")
    if load.is_imported.any():
        found.append(f"{load.is_imported[np.isfinite(usage.values)].mean():.0%} of this history was imported.")
    if load.is_benchmark.any():
        found.append("Times when a benchmark ran are left out.")
    return found
