"""The page with the whole fleet's charts."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from gpulse.dashboard.query_params import RANGES

_RANGES = [name for name in RANGES if name != "15m"]  # 15 minutes would hold one point at most


@require_safe
def page(request: HttpRequest) -> HttpResponse:
    chosen = request.GET["range"] if request.GET.get("range") in _RANGES else "30d"
    return render(request, "fleet_history.html", {"title": "History", "ranges": _RANGES, "range": chosen})
