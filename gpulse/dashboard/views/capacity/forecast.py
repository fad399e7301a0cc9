"""The Forecast and What if pages. Their parameters are in the query string."""

from collections import Counter
from typing import TypeVar

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.utils.http import urlencode
from django.views.decorators.http import require_safe
from pydantic import BaseModel, ValidationError

from endpoints.backfill.service import backfill_of
from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity.forecast.api import FleetForecastQuery, forecast_by_name
from gpulse.capacity.forecast.fleet import fleet_forecasts
from gpulse.capacity.forecast.projection import HORIZON_DAYS, MIN_HISTORY_DAYS, RANGE_PERCENT
from gpulse.capacity.forecast.schemas import ForecastQuery
from gpulse.capacity.what_if.planner import WhatIfPlanner
from gpulse.capacity.what_if.schemas import WhatIfScenario
from gpulse.common.errors import InputError, describe_validation_error
from gpulse.dashboard.forms.name_select import NameSelect
from gpulse.dashboard.views.capacity.pages import SHORT_PAGE_SIZE, table_page

Params = TypeVar("Params", bound=BaseModel)
_FORECAST_CONSTANTS = {
    "horizon_days": HORIZON_DAYS,
    "min_history_days": MIN_HISTORY_DAYS,
    "range_percent": RANGE_PERCENT,
}
_CHART_FIELDS = {
    "unit",
    "capacity",
    "capacity_per_replica",
    "run_out",
    "load",
    "past_days",
    "forecast_days",
    "backtest_days",
}


@require_safe
def fleet_page(request: HttpRequest) -> HttpResponse:
    params, error = parse_query(request, FleetForecastQuery)
    forecasts = fleet_forecasts(load_snapshot(timezone.now()), params.headroom_percent)
    table = table_page(request, len(forecasts))
    extra = {
        "forecasts": forecasts[table.rows],
        "table": table,
        "verdict_counts": Counter(forecast.run_out.status for forecast in forecasts).items(),
        "history_until": min((forecast.history_until for forecast in forecasts), default=None),
    }
    return render_page(request, "capacity/forecast_list.html", params, error, title="Forecast", **extra)


@require_safe
def endpoint_page(request: HttpRequest, name: str) -> HttpResponse:
    params, error = parse_query(request, ForecastQuery)
    forecast = forecast_by_name(name, params)
    chart_data = forecast.model_dump(mode="json", include=_CHART_FIELDS)
    return render_page(
        request,
        "capacity/forecast.html",
        params,
        error,
        title=f"Forecast: {name}",
        forecast=forecast,
        chart_data=chart_data,
        backfill=backfill_of(name),
    )


@require_safe
def what_if_page(request: HttpRequest) -> HttpResponse:
    scenario, error = parse_query(request, WhatIfScenario)
    planner = WhatIfPlanner(snapshot := load_snapshot(timezone.now()))
    impact_page = table_page(request, len(snapshot.endpoints), size=SHORT_PAGE_SIZE)
    node_page = table_page(request, len(planner.nodes), "nodes", SHORT_PAGE_SIZE)
    try:
        result = planner.what_if(scenario, impact_page.rows)
    except InputError as problem:
        scenario, error = WhatIfScenario(), str(problem)
        result = planner.what_if(scenario, impact_page.rows)
    of_each_node = WhatIfScenario(**scenario.model_dump(exclude={"node"}))
    node_select = NameSelect(choices=[("", "none"), *((name, name) for name in planner.nodes)])
    extra = {
        "result": result,
        "node_select": node_select.render("node", scenario.node, {"id": "node"}),
        "losses": planner.node_losses(of_each_node, node_page.rows).items,
        "impact_page": impact_page,
        "node_page": node_page,
        "losses_query": urlencode(of_each_node.model_dump(exclude_defaults=True)),
    }
    return render_page(request, "capacity/what_if.html", scenario, error, title="What if", **extra)


def parse_query(request: HttpRequest, model: type[Params]) -> tuple[Params, str | None]:
    """Return the parsed query and any error. An empty field takes its default, and an error resets them all."""
    try:
        return model.model_validate({name: value for name, value in request.GET.dict().items() if value.strip()}), None
    except ValidationError as error:
        problem = error.errors()[0]
        return model(), f"{str(problem['loc'][0]).removesuffix('_percent')} {describe_validation_error(problem)}"


def render_page(
    request: HttpRequest, template: str, params: BaseModel, error: str | None, **extra: object
) -> HttpResponse:
    query = urlencode(params.model_dump(exclude_defaults=True))
    context = {"params": params, "query": query, "error": error, **_FORECAST_CONSTANTS, **extra}
    return render(request, template, context, status=400 if error else 200)
