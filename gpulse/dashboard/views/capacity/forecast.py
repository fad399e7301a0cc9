"""The pages of demand and of what-if. Their questions live in the address."""

from typing import TypeVar

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.utils.http import urlencode
from django.views.decorators.http import require_safe
from pydantic import BaseModel, ValidationError

from endpoints.snapshot import load_snapshot
from gpulse.capacity.forecast.api import FleetForecastQuery, forecast_by_name
from gpulse.capacity.forecast.inputs import fleet_forecasts
from gpulse.capacity.forecast.projection import HORIZON_DAYS, MIN_HISTORY_DAYS, RANGE_PERCENT
from gpulse.capacity.forecast.schemas import ForecastQuery
from gpulse.capacity.what_if.planner import WhatIfPlanner
from gpulse.capacity.what_if.schemas import WhatIfScenario
from gpulse.common.errors import InputError, describe_validation_error

Asked = TypeVar("Asked", bound=BaseModel)
_METHOD = {"horizon_days": HORIZON_DAYS, "least_days": MIN_HISTORY_DAYS, "range_percent": RANGE_PERCENT}
_CHARTED = {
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
    question, error = _asked(request, FleetForecastQuery)
    demands = fleet_forecasts(load_snapshot(timezone.now()), question.headroom_percent)
    return _page(request, "demand/fleet.html", question, error, title="Demand", demands=demands)


@require_safe
def endpoint_page(request: HttpRequest, name: str) -> HttpResponse:
    question, error = _asked(request, ForecastQuery)
    demand = forecast_by_name(name, question)
    charted = demand.model_dump(mode="json", include=_CHARTED)
    return _page(request, "demand/endpoint.html", question, error, title=f"Demand: {name}", one=demand, charted=charted)


@require_safe
def what_if_page(request: HttpRequest) -> HttpResponse:
    scenario, error = _asked(request, WhatIfScenario)
    fleet = WhatIfPlanner(load_snapshot(timezone.now()))
    try:
        answer = fleet.what_if(scenario)
    except InputError as problem:
        scenario, error = WhatIfScenario(), str(problem)
        answer = fleet.what_if(scenario)
    of_each_node = WhatIfScenario(**scenario.model_dump(exclude={"node"}))
    found = {
        "answer": answer,
        "nodes": fleet.nodes,
        "losses": fleet.node_losses(of_each_node),
        "losses_query": urlencode(of_each_node.model_dump(exclude_defaults=True)),
    }
    return _page(request, "demand/what_if.html", scenario, error, title="What if", **found)


def _asked(request: HttpRequest, kind: type[Asked]) -> tuple[Asked, str | None]:
    """An empty field is its default. With a bad one, the page shows the default question and says why."""
    try:
        return kind.model_validate({name: value for name, value in request.GET.dict().items() if value.strip()}), None
    except ValidationError as error:
        problem = error.errors()[0]
        return kind(), f"{str(problem['loc'][0]).removesuffix('_percent')} {describe_validation_error(problem)}"


def _page(request: HttpRequest, template: str, asked: BaseModel, error: str | None, **found: object) -> HttpResponse:
    query = urlencode(asked.model_dump(exclude_defaults=True))
    context = {"asked": asked, "query": query, "error": error, **_METHOD, **found}
    return render(request, template, context, status=400 if error else 200)
