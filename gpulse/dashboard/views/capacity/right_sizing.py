"""The Right-sizing pages of the fleet and of one endpoint."""

from collections import Counter

from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_safe

from gpulse.capacity.forecast.api import FleetForecastQuery
from gpulse.capacity.right_sizing.api import current_sizing, sizing_by_name
from gpulse.capacity.right_sizing.observed_replica import MAX_EXTRAPOLATION
from gpulse.dashboard.views.capacity.forecast import parse_query, render_page
from gpulse.dashboard.views.capacity.pages import table_page


@require_safe
def fleet_page(request: HttpRequest) -> HttpResponse:
    params, error = parse_query(request, FleetForecastQuery)
    sizings = current_sizing(params)
    table = table_page(request, len(sizings))
    priced = [sizing.saving for sizing in sizings if sizing.saving and sizing.saving.per_hour is not None]
    extra = {
        "sizings": sizings[table.rows],
        "table": table,
        "verdict_counts": Counter(sizing.status for sizing in sizings).items(),
        "history_until": min((sizing.history_until for sizing in sizings), default=None),
        "to_remove": sum(sizing.replicas_to_remove for sizing in sizings),
        "to_add": sum(sizing.replicas_to_add for sizing in sizings),
        "per_hour": sum(saving.per_hour or 0 for saving in priced) if priced else None,
        "per_month": sum(saving.per_month or 0 for saving in priced) if priced else None,
        "unpriced_count": sum(bool(sizing.replicas_to_remove) for sizing in sizings) - len(priced),
        "max_extrapolation": MAX_EXTRAPOLATION,
    }
    return render_page(request, "capacity/right_sizing_list.html", params, error, title="Right-sizing", **extra)


@require_safe
def endpoint_page(request: HttpRequest, name: str) -> HttpResponse:
    params, error = parse_query(request, FleetForecastQuery)
    extra = {"title": f"Right-sizing: {name}", "sizing": sizing_by_name(name, params)}
    return render_page(request, "capacity/right_sizing.html", params, error, **extra)
