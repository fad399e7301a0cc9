"""The GPU allocation page, which shows how many GPUs are serving, idle, free or unhealthy."""

from urllib.parse import urlencode

from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import render
from django.views.decorators.http import require_safe

from gpulse.capacity.allocation.api import AllocationFilter, current_allocation
from gpulse.capacity.allocation.summary import ENDPOINT, NODE, TYPE, AllocationGroup
from gpulse.capacity.allocation.types import GpuUse
from gpulse.dashboard.forms.capacity import AllocationForm
from gpulse.dashboard.views.capacity.bars import BarSegment, stacked
from gpulse.dashboard.views.capacity.pages import SHORT_PAGE_SIZE, table_page


def _bar(group: AllocationGroup, whole: int) -> list[BarSegment]:
    return stacked(((use, use.caption, count) for use, count in group.gpus_by_use.items()), whole)


@require_safe
def page(request: HttpRequest) -> HttpResponse:
    form = AllocationForm(request.GET)
    values = form.filled_values()
    params = form.validated(AllocationFilter, values) or AllocationFilter()
    fleet = current_allocation(params)
    allocation, listed = fleet.summary(params.by), params.among(fleet)
    group_page = table_page(request, len(allocation.groups), size=SHORT_PAGE_SIZE)
    gpu_page = table_page(request, len(listed), "gpus")
    total, largest = allocation.total, max((group.gpus for group in allocation.groups), default=0)
    context = {
        "title": "GPU allocation",
        "form": form,
        "params": params,
        "query": QueryDict(urlencode(params.model_dump(mode="json", exclude_defaults=True))),
        "allocation": allocation,
        "bar": _bar(total, total.gpus),
        "classes": [(use, total.gpus_by_use[use], total.memory_bytes_by_use[use]) for use in GpuUse],
        "groupings": list(dict.fromkeys([TYPE, NODE, ENDPOINT, *allocation.label_names, params.by])),
        "groups": [
            (
                group,
                _bar(group, largest),
                [(use, group.gpus_by_use[use], group.memory_bytes_by_use[use]) for use in GpuUse],
            )
            for group in allocation.groups[group_page.rows]
        ],
        "group_page": group_page,
        "gpus": [fleet.describe(gpu) for gpu in listed[gpu_page.rows]],
        "gpu_page": gpu_page,
        "count": len(listed),
    }
    return render(request, "capacity/allocation.html", context, status=400 if form.errors else 200)
