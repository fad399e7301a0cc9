"""Builds one endpoint's forecast from its load history and what is known of its capacity."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

import numpy as np
from pydantic import BaseModel

from gpulse.capacity.benchmarks.queries import MeasuredSweep
from gpulse.capacity.forecast import projection
from gpulse.capacity.forecast.daily_peaks import WINDOWS_PER_DAY, Values
from gpulse.capacity.forecast.exhaustion import predict_exhaustion
from gpulse.capacity.forecast.formatting import format_amount, format_count, format_day
from gpulse.capacity.forecast.replica_capacity import CapacityEstimate, estimate_capacity, replicas_for
from gpulse.capacity.forecast.schemas import (
    DEFAULT_HEADROOM_PERCENT,
    BacktestScore,
    EndpointForecast,
    Exhaustion,
    ExhaustionStatus,
    ForecastQuery,
    Growth,
)
from gpulse.capacity.forecast.usage import LAST_WEEK, EndpointUsage
from gpulse.capacity.load import STEP_SECONDS, LoadHistory
from gpulse.capacity.right_sizing.schemas import LimitResult, LoadLimit
from gpulse.core.timeseries.store import to_ms

_NO_LOAD = "No load is recorded yet. That takes ten minutes, and an engine with metrics."
_DECODE_ONLY = "Only its decode replicas' capacity is known, and its prefill replicas may reach their limit first."
_UNUSUAL_PEAK_RATIO = 1.25
_POOR_ERROR_PERCENT = 25


@dataclass(frozen=True)
class ForecastInputs:
    """What an endpoint's forecast is computed from. Each derived value is computed once, on first use."""

    name: str
    load: LoadHistory
    replicas: int | None = 1  # for a serverless endpoint, its maximum number of workers
    min_ready: int = 1
    is_serverless: bool = False
    is_split: bool = False  # into prefill and decode, so that `replicas` and `load` are only decode's
    sweep: MeasuredSweep | None = None
    sweep_warning: str | None = None  # why a newer sweep is not used
    changed_at: datetime | None = None
    find_limit: Callable[[EndpointUsage | None], LimitResult] = lambda _: LimitResult()

    @cached_property
    def usage(self) -> EndpointUsage | None:
        return EndpointUsage.of(self.load, self.replicas, autoscales=self.is_serverless)

    @cached_property
    def limit_result(self) -> LimitResult:
        return self.find_limit(self.usage)

    @cached_property
    def capacity_estimate(self) -> CapacityEstimate:
        estimate = CapacityEstimate(None)
        if self.usage:
            estimate = estimate_capacity(self.usage, self.sweep, self.changed_at, self.limit_result.limit)
        warnings = [_DECODE_ONLY if self.is_split else None, self.sweep_warning, *estimate.warnings]
        return CapacityEstimate(estimate.capacity, list(filter(None, warnings)))

    @cached_property
    def peaks(self) -> Values:
        return projection.since_first_traffic(self.usage.days.peaks) if self.usage else np.empty(0)

    @cached_property
    def projected(self) -> projection.Projection | None:
        is_learnable = not projection.days_missing(self.peaks) and not projection.is_sporadic(self.peaks)
        return projection.project(self.peaks) if is_learnable else None

    @cached_property
    def backtest(self) -> projection.Backtest | None:
        return projection.backtest(self.peaks) if self.projected and not self.projected.is_provisional else None


class BaseForecast(BaseModel):
    """The part of an endpoint's forecast that is slow to compute, and is the same for every query."""

    forecast: EndpointForecast
    capacity_warnings: list[str]  # those of the forecast's warnings that are about a replica's capacity
    is_serverless: bool
    is_split: bool = False
    # What right-sizing needs besides:
    load_limit: LoadLimit | None = None
    load_limit_problem: str | None = None
    peak_history_seconds: float = 0
    measured_seconds: float = 0  # of load that gpulse measured itself, with the present settings
    highest_load: float = 0  # in a window of the last seven days
    is_autoscaled: bool = False
    prompt_tokens: float | None = None  # per request, as is the next
    output_tokens: float | None = None

    def for_query(self, query: ForecastQuery, min_ready: int) -> EndpointForecast:
        """Return the forecast, with the replicas that are needed for the query's target and headroom."""
        target, capacity, needed = query.target or self.forecast.peak, self.forecast.capacity_per_replica, None
        if capacity and target is not None:
            needed = max(replicas_for(target, capacity, query.headroom_percent), min_ready)
            if self.is_split and needed < (self.forecast.replicas or 0):
                needed = None  # decode's latency alone cannot show that fewer would meet the objectives
        return self.forecast.model_copy(
            update={"target": target, "headroom_percent": query.headroom_percent, "replicas_needed": needed}
        )


def forecast_endpoint(inputs: ForecastInputs, query: ForecastQuery) -> EndpointForecast:
    return base_forecast(inputs).for_query(query, inputs.min_ready)


def base_forecast(inputs: ForecastInputs) -> BaseForecast:
    base = BaseForecast(
        forecast=_forecast(inputs),
        capacity_warnings=inputs.capacity_estimate.warnings,
        is_serverless=inputs.is_serverless,
        is_split=inputs.is_split,
        load_limit=inputs.limit_result.limit,
        load_limit_problem=inputs.limit_result.problem,
    )
    if usage := inputs.usage:
        base.peak_history_seconds, base.highest_load = usage.known_seconds, usage.highest_load
        is_current = usage.load.times_ms >= (to_ms(inputs.changed_at) if inputs.changed_at else 0)
        base.measured_seconds = STEP_SECONDS * int(
            (np.isfinite(usage.values) & ~usage.load.is_imported & is_current).sum()
        )
        base.is_autoscaled = _most_replicas(usage) > (inputs.replicas or 0)
        base.prompt_tokens = usage.tokens_per_request(usage.load.prompt_tokens_per_second)
        base.output_tokens = usage.tokens_per_request(usage.load.output_tokens_per_second)
    return base


def _most_replicas(usage: EndpointUsage) -> int:
    return round(float(np.nanmax(usage.replicas_up[LAST_WEEK], initial=0)))


def _forecast(inputs: ForecastInputs) -> EndpointForecast:
    usage, capacity, projected = inputs.usage, inputs.capacity_estimate.capacity, inputs.projected
    forecast = EndpointForecast(
        endpoint=inputs.name,
        replicas=inputs.replicas,
        history_until=inputs.load.end,
        headroom_percent=DEFAULT_HEADROOM_PERCENT,
        run_out=Exhaustion(status=ExhaustionStatus.NO_DATA, summary=_NO_LOAD),
    )
    if usage is None:
        forecast.warnings = inputs.capacity_estimate.warnings
        return forecast
    forecast.unit, forecast.peak, forecast.saturated_days = usage.unit, usage.peak, usage.saturated_days()
    forecast.days_watched = int(np.isfinite(usage.days.peaks).sum())
    forecast.days_missing = projection.days_missing(inputs.peaks)
    forecast.run_out = predict_exhaustion(usage, capacity, projected, forecast.days_missing)
    if inputs.is_split and forecast.run_out.status is ExhaustionStatus.NOT_WITHIN_HORIZON:
        summary = "Its decode replicas do not run out, but the limit of its prefill replicas is unknown."
        forecast.run_out = Exhaustion(status=ExhaustionStatus.CANNOT_TELL, summary=summary)
    forecast.capacity_per_replica = capacity
    if capacity and inputs.replicas:
        forecast.capacity = capacity.expected * inputs.replicas
        forecast.used_percent = (
            None if usage.peak is None or capacity.is_floor else 100 * usage.peak / forecast.capacity
        )
    if projected and forecast.run_out.status is not ExhaustionStatus.IDLE:
        forecast.usual_peak, forecast.growth = projected.usual_peak, _growth(projected)
        forecast.backtest = _score(inputs.backtest) if inputs.backtest else None
    forecast.warnings = inputs.capacity_estimate.warnings + _warnings(forecast, usage)
    forecast.assumptions = _assumptions(inputs, usage, forecast)
    return forecast


def _growth(projected: projection.Projection) -> Growth:
    low, expected, high = (100 * share for share in projected.weekly_growth)
    return Growth(
        direction="growing" if projected.is_growing else "falling" if projected.trend.is_significant else "level",
        low_percent=low,
        expected_percent=expected,
        high_percent=high,
    )


def _score(backtest: projection.Backtest) -> BacktestScore:
    own, naive = (backtest.error(predicted) for predicted in (backtest.band.expected, backtest.week_before))
    return BacktestScore(
        error_percent=None if own is None else 100 * own,
        naive_error_percent=None if naive is None else 100 * naive,
        days_in_range=backtest.days_in_range,
        days=int(backtest.is_scored.sum()),
    )


def _warnings(forecast: EndpointForecast, usage: EndpointUsage) -> list[str]:
    warnings = []
    if forecast.saturated_days:
        warnings.append(
            f"Requests queued on {forecast.saturated_days} of the last seven days. Served load was then below"
            " offered load, so the peak, the trend and the replicas needed may all be too low."
        )
    if forecast.peak and forecast.usual_peak and forecast.peak > _UNUSUAL_PEAK_RATIO * forecast.usual_peak:
        warnings.append(f"Last week's peak was unusual. The forecast starts from {format_amount(forecast.usual_peak)}.")
    if forecast.growth and not forecast.backtest:
        warnings.append("With under three weeks of history, the forecast's range is wide and it has no backtest.")
    if forecast.backtest and (error := forecast.backtest.error_percent or 0) > _POOR_ERROR_PERCENT:
        warnings.append(f"The forecast error for last week was {error:.0f}%, so do not rely on this forecast.")
    if unmetered := usage.load.unmetered_replicas:
        warnings.append(f"The load leaves out {format_count(unmetered, 'replica')} with no metrics.")
    return warnings


def _assumptions(inputs: ForecastInputs, usage: EndpointUsage, forecast: EndpointForecast) -> list[str]:
    load, days = usage.load, usage.days
    assumptions = [
        "A day's peak is the load reached for a total of 30 minutes. The peak shown is last week's highest."
        if usage.known_windows >= WINDOWS_PER_DAY
        else "With less than a day of history, the peak is the highest load of ten minutes.",
        "Load is what was served, without gpulse's probes. Time that was not monitored is unknown, not zero.",
    ]
    if forecast.capacity_per_replica:
        assumptions.append(forecast.capacity_per_replica.explanation)
        assumptions.append("Replicas are alike and share the load evenly, and request lengths do not change.")
    if forecast.replicas:
        verb = "may run" if inputs.is_serverless else "keeps"
        assumptions.append(
            f"It {verb} {format_count(forecast.replicas, 'worker' if inputs.is_serverless else 'replica')}."
        )
        if (max_replicas := _most_replicas(usage)) > forecast.replicas:
            assumptions[-1] += f" It had {max_replicas} last week, so an autoscaler may give it more."
    if inputs.projected and forecast.growth:
        assumptions.append(
            "Each weekday keeps its share of the week. "
            + ("Traffic stays level." if forecast.growth.direction == "level" else "The trend continues.")
            + " Capacity runs out when a usual day's peak reaches it, with no headroom. A busy day can come sooner."
        )
        for index, factor in inputs.projected.trend.steps:
            at = datetime.fromtimestamp(days.at_ms(index) / 1000, UTC)
            assumptions.append(
                f"Traffic changed by {factor - 1:+.0%} on {format_day(at)}. That is treated as a step, not growth."
            )
        if outliers := inputs.projected.trend.outliers:
            assumptions.append(f"The fit leaves out {format_count(len(outliers), 'outlier day')}.")
    if load.is_imported.any():
        assumptions.append(f"{load.is_imported[np.isfinite(usage.values)].mean():.0%} of this history was imported.")
    if load.is_benchmark.any():
        assumptions.append("Times when a benchmark ran are left out.")
    return assumptions
