"""The page and the API route for driver drift, and for which nodes can run a build."""

from collections import Counter

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from endpoints.api.compatibility import (
    CompatibilityQuery,
    hardware_groups,
)
from gpulse.dashboard.forms.memory import CompatibilityForm
from gpulse.diagnosis.cuda import version_tuple


def page(request: HttpRequest) -> HttpResponse:
    form = CompatibilityForm(request.GET, label_suffix="")
    asked = {name: value for name, value in form.cleaned_data.items() if value} if form.is_valid() else {}
    question = form.validated(CompatibilityQuery, asked) or CompatibilityQuery()
    kinds = hardware_groups(question)
    drivers = Counter(pair[1:] for pair in {(n, k.driver_version, k.cuda_version) for k in kinds for n in k.nodes})
    context = {
        "title": "Compatibility",
        "form": form,
        "kinds": kinds,
        "is_asked": any(kind.verdict for kind in kinds),
        "lacks_cuda": not (question.build().cuda or question.targets),
        "drivers": sorted(drivers.items(), key=lambda item: version_tuple(item[0][0]) or (), reverse=True),
    }
    return render(request, "compatibility.html", context, status=400 if form.errors else 200)
