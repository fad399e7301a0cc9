"""What charts are drawn from, and the policy that they are drawn under."""

from datetime import timedelta

import pytest
from django.templatetags.static import static

from gpulse.alerts.incidents import charts
from gpulse.alerts.models import Incident
from gpulse.core.models import Block, Role, Sample
from gpulse.core.timeseries.store import to_ms
from tests.support.rig import gpu


@pytest.fixture
def viewer(as_role):
    return as_role(Role.VIEWER)


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("start=2026-01-02T00:00Z&end=2026-01-01T00:00Z", "start must be before end"),
        ("start=2999-01-01", "start must be in the past"),
        ("end=0001-01-01T00:00%2B05:00", "1970"),
        ("start=soon", "start"),
        ("end=1e400", "end"),
    ],
)
def test_a_span_that_makes_no_sense_is_refused_by_name(viewer, query, cause):
    answer = viewer.get(f"/api/v1/incident-marks?{query}")
    assert answer.status_code in (400, 422) and cause in answer.json()["detail"]


def test_a_zoom_gets_its_own_span_and_marks_and_an_incidents_copy_outlives_the_history(rig, viewer):
    node = rig.node()
    node.gpus = [gpu()]
    for _ in range(100):
        rig.now += timedelta(seconds=2)
        node.send()
    opened_at = rig.now - timedelta(seconds=5)
    incident = Incident.objects.create(node="gpu-1", summary="Hot", began_at=opened_at, opened_at=opened_at)
    charts.copy_charts(rig.now)
    start, end = rig.now - timedelta(seconds=60), rig.now - timedelta(seconds=20)
    span = {"start": start.isoformat(), "end": end.isoformat()}

    def points(route):
        lines = viewer.get(f"/api/v1/{route}", span).json()["lines"]
        times = next(line["times_ms"] for line in lines if line["metric"] == "memory_used_bytes")
        return sum(to_ms(start) - 1 <= at <= to_ms(end) + 1 for at in times)

    def marks(**query):
        return [mark["text"] for mark in viewer.get("/api/v1/incident-marks", query).json()["items"]]

    assert 19 <= points("history/nodes/gpu-1") == points(f"incidents/{incident.pk}/history") <= 21
    assert (marks(node="gpu-1", end=rig.now), marks(node="gpu-2", end=rig.now), marks(**span)) == (
        ["Opened: Hot"],
        [],
        [],
    )
    Sample.objects.all().delete()
    Block.objects.all().delete()
    assert 0 < points(f"incidents/{incident.pk}/history") < 19


def test_every_answer_forbids_inline_code_other_origins_and_framing(client, db):
    for address in ("/login", "/api/v1/nodes", static("icon.svg"), "/nowhere"):
        policy = client.get(address)["Content-Security-Policy"]
        assert "default-src 'self';" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy and "script-src" not in policy
