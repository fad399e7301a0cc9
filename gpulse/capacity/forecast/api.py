from django.http import Http404, HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Query, Router
from pydantic import BaseModel

from endpoints.snapshot import load_snapshot
from gpulse.capacity.forecast import csv_export
from gpulse.capacity.forecast.detail import forecast_detail
from gpulse.capacity.forecast.inputs import fleet_forecasts, load_inputs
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


def forecast_by_name(name: str, question: ForecastQuery) -> EndpointForecastDetail:
    picture = load_snapshot(timezone.now())
    if not (views := [view for view in picture.endpoints if view.row.name == name]):
        raise Http404
    return forecast_detail(next(load_inputs(views, picture.now)), question)


@router.get("/demand", response=Page[EndpointForecast])
def list_demand(
    request: HttpRequest, window: Query[Pagination], question: Query[FleetForecastQuery]
) -> Page[EndpointForecast]:
    return window.of(fleet_forecasts(load_snapshot(timezone.now()), question.headroom_percent), lambda one: one)


@router.get("/demand.csv", url_name="demand-csv")
def demand_csv(request: HttpRequest, question: Query[FleetForecastQuery]) -> HttpResponse:
    return csv_export.fleet_csv(fleet_forecasts(load_snapshot(timezone.now()), question.headroom_percent))


@router.get("/demand/{path:name}", response=EndpointForecastDetail)
def get_demand(request: HttpRequest, name: str, question: Query[ForecastQuery]) -> EndpointForecastDetail:
    return forecast_by_name(name, question)


@router.get("/forecast.csv", url_name="forecast-csv")
def forecast_csv(request: HttpRequest, endpoint: str) -> HttpResponse:
    return csv_export.days_csv(forecast_by_name(endpoint, ForecastQuery()))
