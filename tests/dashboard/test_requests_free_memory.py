"""A snapshot holds every node's report, so one that is left to the garbage collector makes later requests slow."""

from endpoints.snapshot import FleetSnapshot
from gpulse.core.models import Role


def test_a_request_releases_the_snapshots_that_it_loaded(rig, as_role, monkeypatch):
    released = []
    monkeypatch.setattr(FleetSnapshot, "release_references", lambda snapshot: released.append(snapshot))
    assert as_role(Role.VIEWER).get("/api/v1/search?q=gpu").status_code == 200
    assert len(released) == 1
