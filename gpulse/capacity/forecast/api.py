"""API routes for load forecasts."""

from django.http import Http404, HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Query, Router
from pydantic import BaseModel

from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity.forecast import csv_export
from gpulse.capacity.forecast.detail import forecast_detail
from gpulse.capacity.forecast.fleet import fleet_forecasts
from gpulse.capacity.forecast.inputs import load_inputs, load_subjects
from gpulse.capacity.forecast.schemas import (
    DEFAULT_HEADROOM_PERCENT,
    EndpointForecast,
    EndpointForecastDetail,
    ForecastQuery,
    Headroom,
)
from gpulse.core.api.pagination import Page, Pagination

router = Router(tags=["demand"])


class FleetForecastQuery(BaseModel):
    headroom_percent: Headroom = DEFAULT_HEADROOM_PERCENT


def forecast_by_name(name: str, query: ForecastQuery) -> EndpointForecastDetail:
    snapshot = load_snapshot(timezone.now())
    if not (views := [view for view in snapshot.endpoints if view.row.name == name]):
        raise Http404
    return forecast_detail(next(load_inputs(load_subjects(views, snapshot.now), snapshot.now)), query)


@router.get("/demand", response=Page[EndpointForecast])
def list_demand(
    request: HttpRequest, window: Query[Pagination], query: Query[FleetForecastQuery]
) -> Page[EndpointForecast]:
    return window.of(fleet_forecasts(load_snapshot(timezone.now()), query.headroom_percent), lambda forecast: forecast)


@router.get("/demand.csv", url_name="demand-csv")
def demand_csv(request: HttpRequest, query: Query[FleetForecastQuery]) -> HttpResponse:
    return csv_export.fleet_csv(fleet_forecasts(load_snapshot(timezone.now()), query.headroom_percent))


@router.get("/demand/{path:name}", response=EndpointForecastDetail)
def get_demand(request: HttpRequest, name: str, query: Query[ForecastQuery]) -> EndpointForecastDetail:
    return forecast_by_name(name, query)


@router.get("/forecast.csv", url_name="forecast-csv")
def forecast_csv(request: HttpRequest, endpoint: str) -> HttpResponse:
    return csv_export.days_csv(forecast_by_name(endpoint, ForecastQuery()))
