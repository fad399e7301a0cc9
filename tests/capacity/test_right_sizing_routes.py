import csv
import shlex
from datetime import timedelta

import pytest
from django.utils import timezone

from endpoints.snapshot_loader import load_snapshot
from gpulse.bench.cli.flags import parse_flags
from gpulse.bench.cli.plan import plan_of
from gpulse.capacity.cost.prices import Prices
from gpulse.capacity.figures.sizings import current_spare
from gpulse.core.models import Role
from gpulse.simulator.batching.traces import Workload
from tests.support.replay import Replay

PRICES = Prices(rates=[{"gpu": "H100", "per_hour": 2}])


def test_minutes_of_light_traffic_give_the_same_answer_everywhere(rig, as_role, monkeypatch):
    rig.now = (rig.now + timedelta(hours=1)).replace(minute=5, second=0, microsecond=0)
    monkeypatch.setattr(timezone, "now", lambda: rig.now)
    viewer = as_role(Role.VIEWER)
    PRICES.store()
    Replay(rig, replicas=2, workload=Workload(2), agent=True, probe="passive", objectives={"ttft": "500ms"})
    assert viewer.get("/api/v1/right-sizing/chat").json()["status"] == "cannot-tell"
    rig.run(320, 10)

    sizing, demand = viewer.get("/api/v1/right-sizing/chat").json(), viewer.get("/api/v1/demand/chat").json()
    assert (sizing["status"], sizing["replicas_needed"], sizing["saving"]["per_hour"]) == ("remove-replicas", 1, 2)
    assert (demand["replicas_needed"], demand["capacity_per_replica"]) == (1, sizing["capacity_per_replica"])
    assert (sizing["is_provisional"], sizing["history_seconds"]) == (True, pytest.approx(300, abs=10))
    assert "min of history" in sizing["warnings"][0]
    assert viewer.get("/api/v1/right-sizing").json()["items"] == [sizing]
    (row,) = csv.DictReader(viewer.get("/api/v1/right-sizing.csv").content.decode("utf-8-sig").splitlines())
    assert (row["replicas_to_remove"], float(row["saving_per_month"])) == ("1", 1460)
    assert current_spare(load_snapshot(rig.now), PRICES)[0].removable_per_hour == 2
    for page in ("/right-sizing", "/right-sizing/chat", "/endpoints/chat"):
        assert "1 of its 2 replicas could go" in viewer.get(page).content.decode()
    assert viewer.get("/right-sizing/none").status_code == 404

    words = shlex.split(sizing["benchmark"])
    plan = plan_of(parse_flags(["--sweep", *words[3:]]))
    assert words[:5] == ["gpulse", "bench", "sweep", "--base-url", "http://chat-1:8000"]
    assert (plan.model, plan.goodput.ttft_ms, plan.input_len) == ("simulated/model", 500, pytest.approx(800, 0.1))
