"""Which running engines would not come back from a restart or an upgrade, and which dead ones still hold a card."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone

from endpoints.api.memory import (
    check_restarts,
    find_orphans,
)
from endpoints.snapshot import load_snapshot
from gpulse.common.errors import InputError
from gpulse.diagnosis.memory.fit import FitVerdict
from gpulse.diagnosis.memory.settings import NEWEST_VLLM


def page(request: HttpRequest) -> HttpResponse:
    picture, version = load_snapshot(timezone.now()), request.GET.get("version", "").strip()
    context: dict[str, object] = {
        "title": "Would it come back?",
        "version": version,
        "newest": NEWEST_VLLM,
        "orphans": find_orphans(picture),
        "silent": [node for node in picture.nodes if not node.is_live(picture.now)],
    }
    try:
        rows = check_restarts(picture, version)
    except InputError as error:
        return render(request, "comeback.html", context | {"error": error}, status=400)
    context["count"] = len(rows)
    context["troubled"] = [row for row in rows if row[0].verdict is not FitVerdict.STARTS]
    context["fine"] = [row for row in rows if row[0].verdict is FitVerdict.STARTS]
    return render(request, "comeback.html", context)
