"""The page and the API route that predict a launch, on named cards or beside a live node's present tenants."""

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
    context: dict[str, Any] = {"title": "Fit", "form": form, "cards": KNOWN_GPUS}
    if form.is_valid() and (
        question := form.validated(FitRequestIn, {k: v for k, v in form.cleaned_data.items() if v})
    ):
        try:
            found = answer_fit_request(question)
            context |= {"answer": found, "ranks": rank_bars(found.ranks, found.limiting_rank)}
        except InputError as error:
            context["error"] = error
    return render(request, "fit.html", context, status=400 if form.is_bound and "answer" not in context else 200)
