import pytest

from endpoints.snapshot_loader import load_snapshot
from fleet import enrolment
from fleet.cached_rows import all_gpus
from gpulse.alerts.models import Notification, Receiver
from gpulse.protocol.envelope import EnrolRequest
from tests.support.kubernetes import FakeCluster
from tests.support.rig import gpu, process


def shown(rig):
    return [node.name for node in load_snapshot(rig.now).nodes]


@pytest.fixture
def spot(rig):
    Receiver.objects.create(name="ops", kind="webhook")
    node = rig.node("spot-1")
    node.ephemeral, node.gpus = True, [gpu(processes=[process(70, node.launch())])]
    rig.run(20, 10)
    return node


def test_a_silent_ephemeral_node_leaves_with_its_incidents(rig, spot, as_role):
    spot.engines = []
    spot.gpus = [gpu(processes=[process(70, spot.launch(0.99, port=9000))])]
    rig.run(50, 10)
    assert rig.open("memory-mismatch")
    spot.is_reporting = False
    rig.run(90, 10)
    assert (shown(rig), all_gpus(), rig.open()) == ([], [], [])
    assert "node-silent" not in dict(rig.ever())
    viewer = as_role("viewer")
    assert viewer.get("/api/v1/nodes").json()["items"] == []
    assert viewer.get("/api/v1/nodes/spot-1").json()["retired"]


@pytest.mark.parametrize("has_rebooted", [False, True])
def test_it_is_back_at_its_next_report_with_its_old_key_and_no_restart(rig, spot, has_rebooted):
    spot.is_reporting = False
    rig.run(60, 10)
    assert shown(rig) == []
    if has_rebooted:
        spot.engines = []
        spot.gpus = [gpu(processes=[process(70, spot.launch(age=0))])]
    spot.is_reporting = True
    rig.run(60, 10)
    assert (shown(rig), rig.ever(), spot.row.retired_at) == (["spot-1"], [], None)


def test_it_does_not_retire_while_gpulse_is_not_listening(rig, spot):
    rig.is_ingest_up = False
    rig.run(300, 100)
    assert shown(rig) == ["spot-1"]


def test_a_new_machine_that_asks_for_its_name_can_be_approved_on_its_page(rig, spot):
    spot.is_reporting = False
    rig.run(60, 10)
    with pytest.raises(enrolment.NameTaken):
        enrolment.enrol(EnrolRequest(name="spot-1", claim="x" * 16), may_replace=False, address="", now=rig.now)
    rig.run(60, 10)
    assert (shown(rig), rig.ever()) == (["spot-1"], [])


@pytest.fixture
def cluster(rig, cleanup):
    """Two pods, of which the first is on the node gpu-1."""
    Receiver.objects.create(name="ops", kind="webhook")
    cluster = cleanup(FakeCluster(rig))
    rig.endpoint(url=None, kubernetes=cluster.settings)
    rig.node("gpu-1"), cluster.pod()
    cluster.pod("chat-1")["spec"]["nodeName"] = "gpu-2"
    rig.run(20, 10)
    return cluster


def lose_the_node(rig, cluster):
    rig.nodes[0].is_reporting = False
    cluster.pods[0]["status"]["conditions"][0]["status"] = "False"


@pytest.mark.parametrize("was_drained", [False, True])
def test_a_node_that_is_deleted_in_kubernetes_pages_nobody(rig, cluster, was_drained):
    lose_the_node(rig, cluster)
    if was_drained:
        del cluster.pods[0]
    rig.run(10, 10)
    cluster.deleted_nodes.add("gpu-1")
    rig.run(120, 10)
    assert (shown(rig), rig.ever(), rig.state()) == ([], [], "serving")


@pytest.mark.parametrize("answer", [None, (403, {"kind": "Status"}), (404, "no such route")])
def test_a_node_that_is_only_not_ready_or_cannot_be_read_is_paged_for(rig, cluster, answer):
    cluster.answers["nodes"] = answer
    lose_the_node(rig, cluster)
    rig.run(120, 10)
    assert [notification.payload["rule"] for notification in Notification.objects.all()] == ["node-silent"]


def test_the_pod_of_a_retired_spot_node_is_no_lost_replica(rig, cluster):
    rig.nodes[0].ephemeral = True
    rig.run(10, 10)
    lose_the_node(rig, cluster)
    rig.run(200, 10)
    assert (rig.open(), Notification.objects.count()) == ([], 0)
