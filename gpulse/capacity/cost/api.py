"""The routes of prices and cost."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated, Literal

from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Query, Router
from pydantic import AfterValidator

from endpoints.snapshot import load_picture
from gpulse.capacity.cost.answers import Bill, Cost, EndpointBill
from gpulse.capacity.cost.prices import Prices
from gpulse.capacity.cost.report import cost_of
from gpulse.common.durations import Duration
from gpulse.common.errors import InputError
from gpulse.core.api.csv_response import Cell, csv_response
from gpulse.core.middleware.auth_middleware import require
from gpulse.core.models import Role
from gpulse.core.timeseries.query import Range

router = Router(tags=["capacity"])
MAX_SPAN = timedelta(days=366)


def _within_history(value: timedelta) -> timedelta:
    if not timedelta(minutes=10) <= value <= MAX_SPAN:
        raise ValueError("must be from 10m to 366d")
    return value


class Question(Range):
    range: Annotated[Duration, AfterValidator(_within_history)] = timedelta(days=7)


class Sheet(Question):
    by: Literal["endpoint", "owner", "class"] = "endpoint"


def cost_now(question: Question) -> Cost:
    start, end = question.past_span(now := timezone.now())
    if end - start > MAX_SPAN:
        raise InputError(f"start must be at most {MAX_SPAN.days}d before end")
    return cost_of(load_picture(now), Prices.load(), end - start, end)


@router.get("/cost", response=Cost)
def get_cost(request: HttpRequest, question: Query[Question]) -> Cost:
    return cost_now(question)


@router.get("/cost.csv")
def get_cost_csv(request: HttpRequest, sheet: Query[Sheet]) -> HttpResponse:
    cost = cost_now(sheet)
    tables: dict[str, Sequence[Bill]] = {"endpoint": cost.endpoints, "owner": cost.owners, "class": cost.classes}
    common: dict[str, Cell] = {"currency": cost.currency, "start": cost.start, "end": cost.end}
    names = list(dict.fromkeys([*(EndpointBill if sheet.by == "endpoint" else Bill).model_fields, *common]))
    rows = ([(common | dict(bill))[name] for name in names] for bill in tables[sheet.by])
    return csv_response(f"cost-by-{sheet.by}", [sheet.by, *names[1:]], rows)


@router.get("/prices", response=Prices)
def get_prices(request: HttpRequest) -> Prices:
    return Prices.load()


@router.put("/prices", response=Prices)
def replace_prices(request: HttpRequest, prices: Prices) -> Prices:
    require(request, Role.ADMIN)
    prices.store()
    return prices
