"""The Restart check page: which engines would not start after a restart or upgrade, and orphaned workers."""

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone

from endpoints.api.memory import find_orphans
from endpoints.memory.restart_checks import CheckedEngine, UncheckedEngine, check_restarts
from endpoints.snapshot_loader import load_snapshot
from gpulse.common.errors import InputError
from gpulse.diagnosis.memory.fit import FitVerdict
from gpulse.diagnosis.memory.settings import NEWEST_VLLM

_PAGE_SIZE = 50


def page(request: HttpRequest) -> HttpResponse:
    snapshot, version = load_snapshot(timezone.now()), request.GET.get("version", "").strip()
    context: dict[str, object] = {
        "title": "Restart check",
        "version": version,
        "newest": NEWEST_VLLM,
        "orphans": find_orphans(snapshot),
        "nodes_not_reporting": [node.name for node in snapshot.nodes if not node.is_live(snapshot.now)],
    }
    try:
        checks = check_restarts(snapshot, version)
    except InputError as error:
        return render(request, "restart_check.html", context | {"error": error}, status=400)
    shown = Paginator(checks, _PAGE_SIZE).get_page(request.GET.get("page"))
    rows = [(row.describe(), row.engine) for row in shown if isinstance(row, CheckedEngine)]
    context |= {"page": shown, "query": request.GET}
    verdicts = [row.verdict for row in checks if isinstance(row, CheckedEngine)]
    context |= {"checked_count": len(verdicts), "unchecked_count": len(checks) - len(verdicts)}
    context["at_risk_count"] = len(verdicts) - verdicts.count(FitVerdict.STARTS)
    context["unchecked"] = [row for row in shown if isinstance(row, UncheckedEngine)]
    context["at_risk"] = [row for row in rows if row[0].verdict is not FitVerdict.STARTS]
    context["passing"] = [row for row in rows if row[0].verdict is FitVerdict.STARTS]
    return render(request, "restart_check.html", context)
