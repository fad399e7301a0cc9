"""API routes for GPU prices and the cost report."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated, Literal

from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Query, Router
from pydantic import AfterValidator, BaseModel

from endpoints.snapshot import FleetSnapshot
from endpoints.snapshot_loader import load_snapshot
from gpulse.alerts.known_names import KnownNames
from gpulse.capacity.cost.daily_usage import precomputed_until
from gpulse.capacity.cost.price_warnings import price_warnings
from gpulse.capacity.cost.prices import Prices
from gpulse.capacity.cost.report import cost_report
from gpulse.capacity.cost.schemas import ClassCostLine, CostLine, CostReport, EndpointCostLine, HourlyCostLine
from gpulse.capacity.figures.sizings import current_spare
from gpulse.capacity.right_sizing.spare import SpareGpus
from gpulse.common.durations import Duration
from gpulse.common.errors import InputError
from gpulse.core.api.csv_response import Cell, csv_response
from gpulse.core.api.warning_header import add_warnings
from gpulse.core.middleware.auth_middleware import require
from gpulse.core.models import Role
from gpulse.core.timeseries.months import MonthOrTimeRange

router = Router(tags=["capacity"])
MAX_SPAN = timedelta(days=366)
_NAME_COLUMNS = {"now": "class", "spare": "endpoint"}  # a CSV's first column, where that is not `by`


def _within_history(value: timedelta) -> timedelta:
    if not timedelta(minutes=10) <= value <= MAX_SPAN:
        raise ValueError("must be from 10m to 366d")
    return value


class CostQuery(MonthOrTimeRange):
    range: Annotated[Duration, AfterValidator(_within_history)] = timedelta(days=7)


class CostCsvQuery(CostQuery):
    by: Literal["endpoint", "owner", "class", "now", "spare"] = "endpoint"


def current_cost_report(query: CostQuery, *, with_spare: bool = True) -> CostReport:
    start, end = query.past_span(now := timezone.now())
    if end - start > MAX_SPAN:
        raise InputError(f"start must be at most {MAX_SPAN.days}d before end")
    snapshot, prices = load_snapshot(now), Prices.load()
    cost = _precomputed_report(snapshot, prices, query) or cost_report(snapshot, prices, end - start, end)
    cost.spare = current_spare(snapshot, prices) if with_spare else []
    return cost


def _precomputed_report(snapshot: FleetSnapshot, prices: Prices, query: CostQuery) -> CostReport | None:
    """End a span that runs up to now at the newest precomputed window, since the minutes after it are slow to add.

    Return None if there is no such window in the span, or if nothing was used by then, as on a new server.
    """
    start, end = query.past_span(snapshot.now)
    if end < snapshot.now or (until := precomputed_until(snapshot.now)) is None or until <= start:
        return None
    start, end = query.past_span(until)
    cost = cost_report(snapshot, prices, end - start, end)
    return cost if cost.total.hours else None


@router.get("/cost", response=CostReport)
def get_cost(request: HttpRequest, query: Query[CostQuery]) -> CostReport:
    return current_cost_report(query)


@router.get("/cost.csv")
def get_cost_csv(request: HttpRequest, query: Query[CostCsvQuery]) -> HttpResponse:
    cost = current_cost_report(query, with_spare=query.by == "spare")
    span: dict[str, Cell] = {"currency": cost.currency, "start": cost.start, "end": cost.end}
    lines: Sequence[BaseModel]
    match query.by:
        case "endpoint":
            lines, common, names = cost.endpoints, span, [*EndpointCostLine.model_fields, *span]
        case "owner":
            lines, common, names = cost.owners, span, [*CostLine.model_fields, *span]
        case "class":
            lines, common = cost.classes, span | {"watched_hours": cost.watched_hours}
            names = [*CostLine.model_fields, *common, *ClassCostLine.model_fields]
        case "now":
            lines, common = cost.now.classes, {"currency": cost.currency, "at": cost.now.at}
            names = [*HourlyCostLine.model_fields, *common]
        case "spare":
            lines, common = cost.spare, {"currency": cost.currency}
            names = [*SpareGpus.model_fields, *common]
    names = list(dict.fromkeys(names))
    rows = ([cells[name] for name in names] for cells in (common | dict(line) for line in lines))
    return csv_response(f"cost-by-{query.by}", [_NAME_COLUMNS.get(query.by, query.by), *names[1:]], rows)


@router.get("/prices", response=Prices)
def get_prices(request: HttpRequest, response: HttpResponse) -> Prices:
    prices = Prices.load()
    add_warnings(response, price_warnings(KnownNames(), prices))
    return prices


@router.put("/prices", response=Prices)
def replace_prices(request: HttpRequest, response: HttpResponse, prices: Prices) -> Prices:
    require(request, Role.ADMIN)
    prices.store()
    add_warnings(response, price_warnings(KnownNames(), prices))
    return prices
