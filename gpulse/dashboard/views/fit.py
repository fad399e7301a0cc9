"""The Fit page, which predicts a launch on named GPUs or on a node beside what runs there now."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.cache import never_cache

from endpoints.api.memory import (
    FitRequestIn,
    answer_fit_request,
)
from gpulse.common.errors import InputError
from gpulse.dashboard.forms.memory import FitForm
from gpulse.dashboard.memory_bar import rank_bars
from gpulse.diagnosis.memory.gpus import KNOWN_GPUS


@never_cache
def page(request: HttpRequest) -> HttpResponse:
    form = FitForm(request.POST) if request.method == "POST" else FitForm(initial=request.GET.dict())
    context: dict[str, Any] = {"title": "Fit", "form": form, "gpu_models": KNOWN_GPUS}
    if form.is_valid() and (fit_in := form.validated(FitRequestIn, form.filled_values())):
        try:
            result = answer_fit_request(fit_in)
            context |= {"result": result, "ranks": rank_bars(result.ranks, result.limiting_rank)}
        except InputError as error:
            context["error"] = error
    return render(request, "fit.html", context, status=400 if form.is_bound and "result" not in context else 200)
