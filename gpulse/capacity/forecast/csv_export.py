"""Demand as CSV."""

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
    *("warnings", "assumptions"),
]
_DAY_COLUMNS = ["at", "peak", "is_one_off", "low", "expected", "high", "week_before"]


def fleet_csv(demands: Iterable[EndpointForecast]) -> HttpResponse:
    header = [path.replace(".", "_") for path in _FLEET_COLUMNS]
    return csv_response("demand", header, (csv_cells(one, _FLEET_COLUMNS) for one in demands))


def days_csv(demand: EndpointForecastDetail) -> HttpResponse:
    kinds = {"past": demand.past_days, "backtest": demand.backtest_days, "forecast": demand.forecast_days}
    rows = [
        [demand.endpoint, demand.unit, kind, *csv_cells(day, _DAY_COLUMNS)]
        for kind, days in kinds.items()
        for day in days
    ]
    return csv_response("forecast", ["endpoint", "unit", "kind", *_DAY_COLUMNS], rows)


def csv_cells(answer: BaseModel, paths: Sequence[str]) -> list[Cell]:
    """A path is a field's name, with dots for those inside another."""
    return [_cell(_field_at(answer, path)) for path in paths]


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
