"""Changes with a given verdict, for tests of what shows a verdict."""

from datetime import timedelta

from django.utils import timezone

from endpoints.changes.result import Assessment
from endpoints.models import Change, Deploy, Endpoint
from gpulse.protocol.changes import Figure, Figures, LoadChart, LoadPoint

FIGURES = Figures(
    itl=Figure(verdict="worse", unit="ms", before=20, after=30.4, change_percent=52, low_percent=47.6, high_percent=56),
    errors=Figure(
        verdict="unchanged", unit="%", before=0, after=0.25, change_percent=0.25, low_percent=-0.04, high_percent=1.2
    ),
    ttft=Figure(unit="ms", reason="Too few requests."),
)
CHART = LoadChart(after=[LoadPoint(concurrency=4, requests=30, ttft_ms=None, itl_ms=30.4)])


def add_change(verdict=None, *, endpoint="chat", kind="flags", summary="Release 1", minutes_ago=0):
    row, at = Endpoint.objects.get(name=endpoint), timezone.now() - timedelta(minutes=minutes_ago)
    change = Change.objects.create(endpoint=row, at=at, kind=kind, summary=summary)
    if verdict:
        judge(change, verdict)
    return change


def judge(change, verdict, is_final=True, is_serving=True):
    way_back = ["Remove --enforce-eager."] if verdict == "worse" else []
    assessment = Assessment(
        verdict=verdict, reason=f"It measured {verdict}.", figures=FIGURES, way_back=way_back, is_serving=is_serving
    )
    change.deploy = Deploy.objects.create(
        endpoint=change.endpoint,
        started_at=change.at,
        changed_at=change.at,
        is_final=is_final,
        assessment_json=assessment.model_dump_json(),
        chart_json=CHART.model_dump_json(),
    )
    change.awaits_verdict = False
    change.save()
