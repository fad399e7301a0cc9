"""The Cost page."""

from collections.abc import Sequence
from datetime import timedelta
from urllib.parse import urlencode

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from gpulse.capacity.allocation.types import GpuUse
from gpulse.capacity.cost.api import CostQuery, current_cost_report
from gpulse.capacity.cost.schemas import CostLine, CostReport
from gpulse.common.durations import describe_precisely, format_duration
from gpulse.common.errors import InputError
from gpulse.dashboard.forms.spans import SpanForm
from gpulse.dashboard.templatetags.figures import sentence
from gpulse.dashboard.views.capacity.bars import BarSegment, stacked
from gpulse.dashboard.views.capacity.pages import SHORT_PAGE_SIZE, table_page

_RANGES = ("1h", "1d", "7d", "30d", "90d")
_SPARE_PAGE_SIZE = 10
_UNUSED = (GpuUse.IDLE, GpuUse.FREE)  # shown even when no GPU is in them


def _with_bars(lines: Sequence[CostLine], rows: slice) -> list[tuple[CostLine, list[BarSegment]]]:
    whole = max((line.hours for line in lines), default=0)
    return [(line, stacked(_parts(line), whole)) for line in lines[rows]]


def _parts(line: CostLine) -> list[tuple[str, str, float]]:
    active = round(line.hours - line.idle_hours - line.unknown_hours, 4)
    return [
        ("serving", "Active", active),
        ("idle", "Idle", line.idle_hours),
        ("unknown", "Unknown", line.unknown_hours),
    ]


def _chart(cost: CostReport) -> dict[str, object]:
    """Return the chart's columns: in money if every GPU-hour has a price, otherwise in GPU-hours."""
    is_money = cost.total.spend is not None and not cost.total.unpriced_hours
    amounts = [period.spend if is_money else period.hours for period in cost.periods]
    highest = max((sum(by_use.values()) for by_use in amounts), default=0)
    columns = [
        (period.start, stacked(((use, use.caption, by_use.get(use, 0)) for use in GpuUse), highest))
        for period, by_use in zip(cost.periods, amounts, strict=True)
    ]
    unit = cost.currency if is_money else "GPU-hours"
    step = {600: "ten minutes", 3600: "hour", 21_600: "six hours", 86_400: "day"}.get(cost.period_seconds, "week")
    return {"columns": columns, "highest": highest, "unit": unit, "step": step}


@require_safe
def page(request: HttpRequest) -> HttpResponse:
    form = SpanForm(request.GET)
    values = form.query_values()
    query = form.validated(CostQuery, values) or CostQuery()
    try:
        cost = current_cost_report(query)
    except InputError as error:
        form.add_error(None, sentence(error))
        cost = current_cost_report(query := CostQuery())
    endpoint_page, owner_page = (
        table_page(request, len(cost.endpoints), size=SHORT_PAGE_SIZE),
        table_page(request, len(cost.owners), "owners", SHORT_PAGE_SIZE),
    )
    spare_page = table_page(request, len(cost.spare), "spare", _SPARE_PAGE_SIZE)
    context = {
        "title": "Cost",
        "form": form,
        "cost": cost,
        "range": None if query.start or query.end else format_duration(query.range),
        "query": urlencode({name: values[name] for name in sorted(query.model_fields_set)}),
        "ranges": _RANGES,
        "chart": _chart(cost),
        "classes": [(GpuUse(line.name), line) for line in cost.classes],
        "classes_now": [(GpuUse(line.name), line) for line in cost.now.classes if line.gpus or line.name in _UNUSED],
        "spare": cost.spare[spare_page.rows],
        "spare_page": spare_page,
        "spare_per_hour": sum(spare.per_hour or 0 for spare in cost.spare),
        "has_history": any(line.history_hours for line in cost.classes),
        "watched": describe_precisely(timedelta(hours=cost.watched_hours)),
        "endpoints": _with_bars(cost.endpoints, endpoint_page.rows),
        "endpoint_page": endpoint_page,
        "owners": _with_bars(cost.owners, owner_page.rows),
        "owner_page": owner_page,
    }
    return render(request, "capacity/cost.html", context, status=400 if form.errors else 200)
