"""API routes for right-sizing."""

from django.http import Http404, HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Query, Router

from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity.cost.prices import Prices
from gpulse.capacity.forecast.api import FleetForecastQuery
from gpulse.capacity.forecast.csv_export import csv_cells
from gpulse.capacity.right_sizing.fleet import endpoint_sizing, fleet_sizing
from gpulse.capacity.right_sizing.schemas import RightSizing
from gpulse.core.api.csv_response import csv_response
from gpulse.core.api.pagination import Page, Pagination

router = Router(tags=["right-sizing"])
_CSV_COLUMNS = [
    *("endpoint", "status", "summary", "unit", "peak", "history_seconds", "is_provisional", "headroom_percent"),
    *("capacity_per_replica.expected", "capacity_per_replica.basis", "bottleneck", "used_percent"),
    *("replicas", "replicas_needed", "replicas_to_add", "replicas_to_remove", "removable", "redundancy", "currency"),
    *(f"{cost}.{field}" for cost in ("saving", "added_cost", "spare") for field in ("gpus", "per_hour", "per_month")),
    *("setting", "benchmark", "warnings", "assumptions", "history_until"),
]


def current_sizing(query: FleetForecastQuery) -> list[RightSizing]:
    return fleet_sizing(load_snapshot(timezone.now()), Prices.load(), query.headroom_percent)


def sizing_by_name(name: str, query: FleetForecastQuery) -> RightSizing:
    snapshot = load_snapshot(timezone.now())
    if (view := next((view for view in snapshot.endpoints if view.row.name == name), None)) is None:
        raise Http404
    return endpoint_sizing(snapshot, view, query.headroom_percent)


@router.get("/right-sizing", response=Page[RightSizing])
def list_right_sizing(
    request: HttpRequest, window: Query[Pagination], query: Query[FleetForecastQuery]
) -> Page[RightSizing]:
    return window.of(current_sizing(query), lambda sizing: sizing)


@router.get("/right-sizing.csv", url_name="right-sizing-csv")
def right_sizing_csv(request: HttpRequest, query: Query[FleetForecastQuery]) -> HttpResponse:
    header = [path.replace(".", "_") for path in _CSV_COLUMNS]
    return csv_response("right-sizing", header, (csv_cells(sizing, _CSV_COLUMNS) for sizing in current_sizing(query)))


@router.get("/right-sizing/{path:name}", response=RightSizing)
def get_right_sizing(request: HttpRequest, name: str, query: Query[FleetForecastQuery]) -> RightSizing:
    return sizing_by_name(name, query)
