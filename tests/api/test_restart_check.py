import pytest
from django.utils import timezone

from gpulse.core.models import Role
from gpulse.dashboard.views import restart_check
from tests.support.rig import gpu, process


@pytest.fixture
def viewer(as_role, rig, monkeypatch):
    """A client of three engines, of which only the last shares its GPU with another process."""
    for name, neighbours in (("gpu-1", []), ("gpu-2", []), ("gpu-3", [process(20, name="python", pid=7)])):
        node = rig.node(name)
        node.gpus = [gpu(uuid=f"GPU-of-{name}", processes=[process(50, node.launch(0.9)), *neighbours])]
    rig.run(20)
    monkeypatch.setattr(timezone, "now", lambda: rig.now)
    return as_role(Role.VIEWER)


def test_the_engine_at_risk_comes_first_and_has_its_fix(viewer):
    page = viewer.get("/api/v1/restart-check", {"limit": 1}).json()
    [first] = page["items"]
    assert (page["count"], first["node"], first["verdict"]) == (3, "gpu-3", "will-not-start")
    assert "Stop or move" in first["fix"]


def test_a_later_page_keeps_the_version_and_the_count_of_the_whole_fleet(viewer, monkeypatch):
    monkeypatch.setattr(restart_check, "_PAGE_SIZE", 2)
    first, second = (viewer.get("/restart-check", {"version": "0.32.0", "page": page}).text for page in (1, 2))
    assert 'href="?version=0.32.0&amp;page=2"' in first
    assert "will-not-start" in first and "will-not-start" not in second
    assert "1 of 3 running engines" in second
