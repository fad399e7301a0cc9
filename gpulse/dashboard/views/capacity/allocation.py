"""The page of supply."""

from urllib.parse import urlencode

from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import render
from django.views.decorators.http import require_safe

from gpulse.capacity.allocation.api import AllocationFilter, current_gpus
from gpulse.capacity.allocation.summary import ENDPOINT, NODE, TYPE, AllocationGroup, summarise
from gpulse.capacity.allocation.types import GpuUse
from gpulse.dashboard.forms.capacity import AllocationForm
from gpulse.dashboard.views.capacity.bars import BarSegment, stacked

_MAX_LISTED = 300


def _bar(group: AllocationGroup, whole: int) -> list[BarSegment]:
    return stacked(((use, use.caption, count) for use, count in group.gpus_by_use.items()), whole)


@require_safe
def page(request: HttpRequest) -> HttpResponse:
    form = AllocationForm(request.GET)
    asked = {name: value for name, value in form.cleaned_data.items() if value} if form.is_valid() else {}
    choice = form.validated(AllocationFilter, asked) or AllocationFilter()
    gpus = current_gpus(choice)
    supply, listed = summarise(gpus, choice.by, choice.idle_after), choice.among(gpus)
    total, largest = supply.total, max((group.gpus for group in supply.groups), default=0)
    context = {
        "title": "Supply",
        "form": form,
        "choice": choice,
        "asked": QueryDict(urlencode(choice.model_dump(mode="json", exclude_defaults=True))),
        "supply": supply,
        "bar": _bar(total, total.gpus),
        "classes": [(use, total.gpus_by_use[use], total.memory_bytes_by_use[use]) for use in GpuUse],
        "groupings": list(dict.fromkeys([TYPE, NODE, ENDPOINT, *supply.label_names, choice.by])),
        "groups": [
            (
                group,
                _bar(group, largest),
                [(use, group.gpus_by_use[use], group.memory_bytes_by_use[use]) for use in GpuUse],
            )
            for group in supply.groups
        ],
        "gpus": listed[:_MAX_LISTED],
        "count": len(listed),
    }
    return render(request, "supply/cards.html", context, status=400 if form.errors else 200)
