from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity.allocation.classify import classify_gpus
from gpulse.protocol import report as schema
from tests.support.rig import gpu


def test_nothing_opens_or_resolves_for_a_paused_node_and_its_gpus_are_unknown(rig, node, as_role, monkeypatch):
    rig.configure(pending="0s")
    node.gpus[0] = gpu("GPU-0", status="lost")
    rig.run(10, step=10)
    assert rig.ever() == [("gpu-lost", "fell-off-bus")]

    with monkeypatch.context() as pause:
        until, usual = rig.now.timestamp() + 600, node.report
        pause.setattr(node, "report", lambda: usual(paused_until=until))
        pause.setattr(node, "driver", schema.Driver(status="paused"))
        node.gpus = [schema.Gpu(uuid=f"GPU-{index}", index=index, status="paused") for index in (0, 1)]
        node.events = [schema.XidEvent(id="xid-1", at=rig.now.timestamp(), xid=79, gpu_uuid="GPU-1")]
        rig.run(30, step=10)
        assert rig.ever() == [("gpu-lost", "fell-off-bus")]
        assert len(rig.open()) == 1
        assert [card.use for card in classify_gpus(load_snapshot(rig.now))] == ["unhealthy", "unknown"]
        viewer = as_role("viewer")
        assert viewer.get("/api/v1/nodes/gpu-1").json()["paused_until"]
        assert {item["status"] for item in viewer.get("/api/v1/gpus").json()["items"]} == {"paused"}
        assert "gpulse agent resume" in viewer.get("/nodes/gpu-1", follow=True).text

    node.gpus = [gpu("GPU-0"), gpu("GPU-1")]
    rig.run(10, step=10)
    assert [incident.rule for incident in rig.open()] == ["xid"]
