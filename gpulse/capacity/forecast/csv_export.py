"""Writes forecasts as CSV."""

from collections.abc import Iterable, Sequence
from datetime import date, datetime

from django.http import HttpResponse
from pydantic import BaseModel

from gpulse.capacity.forecast.schemas import EndpointForecast, EndpointForecastDetail
from gpulse.core.api.csv_response import Cell, csv_response

_FLEET_COLUMNS = [
    *("endpoint", "unit", "replicas", "peak", "usual_peak", "saturated_days"),
    *("growth.direction", "growth.low_percent", "growth.expected_percent", "growth.high_percent"),
    *("capacity", "capacity_per_replica.expected", "capacity_per_replica.basis", "used_percent"),
    *("headroom_percent", "replicas_needed"),
    *("run_out.status", "run_out.earliest", "run_out.likely", "run_out.latest", "run_out.summary"),
    *("days_watched", "days_missing"),
    *("backtest.error_percent", "backtest.naive_error_percent", "backtest.days_in_range", "backtest.days"),
    *("warnings", "assumptions", "history_until"),
]
_DAY_COLUMNS = ["at", "peak", "is_one_off", "low", "expected", "high", "week_before"]


def fleet_csv(forecasts: Iterable[EndpointForecast]) -> HttpResponse:
    header = [path.replace(".", "_") for path in _FLEET_COLUMNS]
    return csv_response("demand", header, (csv_cells(forecast, _FLEET_COLUMNS) for forecast in forecasts))


def days_csv(forecast: EndpointForecastDetail) -> HttpResponse:
    kinds = {"past": forecast.past_days, "backtest": forecast.backtest_days, "forecast": forecast.forecast_days}
    rows = [
        [forecast.endpoint, forecast.unit, kind, *csv_cells(day, _DAY_COLUMNS)]
        for kind, days in kinds.items()
        for day in days
    ]
    return csv_response("forecast", ["endpoint", "unit", "kind", *_DAY_COLUMNS], rows)


def csv_cells(model: BaseModel, paths: Sequence[str]) -> list[Cell]:
    """Return the values of the given fields as CSV cells. A dotted path selects a nested field."""
    return [_cell(_field_at(model, path)) for path in paths]


def _field_at(part: object, path: str) -> object:
    for name in path.split("."):
        part = getattr(part, name, None)
    return part


def _cell(value: object) -> Cell:
    match value:
        case bool():
            return str(value).lower()
        case float():
            return round(value, 4)
        case None | str() | int() | datetime():
            return value
        case date():
            return value.isoformat()
        case list():
            return " | ".join(value)
    raise TypeError(value)
