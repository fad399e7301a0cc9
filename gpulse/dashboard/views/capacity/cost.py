"""The page of cost."""

from collections.abc import Sequence
from urllib.parse import urlencode

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from gpulse.capacity.allocation.types import GpuUse
from gpulse.capacity.cost.api import CostQuery, current_cost_report
from gpulse.capacity.cost.schemas import CostLine, CostReport
from gpulse.common.durations import format_duration
from gpulse.common.errors import InputError
from gpulse.dashboard.forms.capacity import CostRangeForm
from gpulse.dashboard.templatetags.figures import sentence
from gpulse.dashboard.views.capacity.bars import BarSegment, stacked

_RANGES = ("1h", "1d", "7d", "30d", "90d")


def _with_bars(bills: Sequence[CostLine]) -> list[tuple[CostLine, list[BarSegment]]]:
    whole = max((bill.hours for bill in bills), default=0)
    return [(bill, stacked(_parts(bill), whole)) for bill in bills]


def _parts(bill: CostLine) -> list[tuple[str, str, float]]:
    busy = round(bill.hours - bill.idle_hours - bill.unknown_hours, 4)
    return [("serving", "Busy", busy), ("idle", "Idle", bill.idle_hours), ("unknown", "Unknown", bill.unknown_hours)]


def _chart(cost: CostReport) -> dict[str, object]:
    """Of money only where every hour has a price."""
    is_money = cost.total.spend is not None and not cost.total.unpriced_hours
    amounts = [period.spend if is_money else period.hours for period in cost.periods]
    highest = max((sum(one.values()) for one in amounts), default=0)
    columns = [
        (period.start, stacked(((use, use.caption, one.get(use, 0)) for use in GpuUse), highest))
        for period, one in zip(cost.periods, amounts, strict=True)
    ]
    unit = cost.currency if is_money else "GPU-hours"
    step = {600: "ten minutes", 3600: "hour", 21_600: "six hours", 86_400: "day"}.get(cost.period_seconds, "week")
    return {"columns": columns, "highest": highest, "unit": unit, "step": step}


@require_safe
def page(request: HttpRequest) -> HttpResponse:
    form = CostRangeForm(request.GET)
    asked = {name: value for name, value in form.cleaned_data.items() if value} if form.is_valid() else {}
    if "start" in asked and "end" in asked:  # as in a link to zoomed charts
        asked.pop("range", None)
    question = form.validated(CostQuery, asked) or CostQuery()
    try:
        cost = current_cost_report(question)
    except InputError as error:
        form.add_error(None, sentence(error))
        cost = current_cost_report(question := CostQuery())
    context = {
        "title": "Cost",
        "form": form,
        "cost": cost,
        "range": None if question.start or question.end else format_duration(question.range),
        "query": urlencode({name: asked[name] for name in sorted(question.model_fields_set)}),
        "ranges": _RANGES,
        "chart": _chart(cost),
        "classes": [(GpuUse(bill.name), bill) for bill in cost.classes],
        "endpoints": _with_bars(cost.endpoints),
        "owners": _with_bars(cost.owners),
    }
    return render(request, "supply/cost.html", context, status=400 if form.errors else 200)
