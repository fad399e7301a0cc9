"""The day of tools/perf/quiet_day.py, with one busy spell and longer steps."""

from endpoints.models import Endpoint
from endpoints.snapshot_loader import load_snapshot
from gpulse.alerts.models import Incident
from tests.support.kubernetes import FakeCluster
from tests.support.quiet_day import NODES, SHARED_ENDPOINTS, Day, WatchfulRig


def test_a_healthy_fleet_pages_nobody_and_a_node_with_four_endpoints_pages_once(db, cleanup, caplog):
    rig = WatchfulRig()
    day = Day(rig, cleanup(FakeCluster(rig)), seed=1, fine_step=30)
    day.calm(3600)
    day.busy_spell()
    day.calm(1200)
    assert [page.payload["summary"] for page in day.pages] == []
    assert Incident.objects.filter(cause="deliberate").exists()
    assert len(load_snapshot(rig.now).nodes) == NODES

    day.outage()
    day.calm(1200)
    assert [(page.kind, page.payload["rule"]) for page in day.pages] == [
        ("firing", "node-silent"),
        ("resolved", "node-silent"),
    ]
    assert ", ".join(SHARED_ENDPOINTS) in day.pages[0].payload["summary"]
    assert set(Endpoint.objects.values_list("state", flat=True)) == {"serving", "scaled-to-zero"}
    assert (rig.open(), caplog.text) == ([], "")
