import threading

from django.db import connection
from django.utils import timezone

from gpulse.core import heartbeats
from gpulse.core.models import Heartbeat
from gpulse.server.ticks import TAKE_OVER_TICKS, EvaluationLeader, TickDispatcher
from tests.support.services import wait_for


def test_evaluation_stays_on_one_worker_until_that_one_stops(db, monkeypatch):
    passes, beats = [], {"first": {}, "second": {}}

    def worker(name):
        def evaluate():
            passes.append(name)
            heartbeats.beat(heartbeats.EVALUATION, timezone.now())

        def tick():
            monkeypatch.setattr(heartbeats, "_local_beats", beats[name])  # as if each were a process
            lead.evaluate_fleet()

        lead = EvaluationLeader(evaluate)
        return tick

    first, second = worker("first"), worker("second")
    for tick in [first, second, second, first] * 5:
        tick()
    assert passes == ["first"] * 10

    passes.clear()
    for _ in range(1 + TAKE_OVER_TICKS):
        second()
    assert passes == ["second"]
    for tick in [first, second] * 5:
        tick()
    assert passes == ["second"] * 6


def test_a_slow_evaluation_holds_up_no_other_job_and_is_not_run_again_meanwhile(transactional_db):
    calls, may_end = [], threading.Event()

    def evaluate():
        connection.close()
        calls.append("evaluate")
        may_end.wait(60)

    def probe():
        calls.append("probe")

    def pack():
        calls.append("pack")

    assert not Heartbeat.objects.exists()
    ticks = TickDispatcher({evaluate: 1, probe: 1, pack: 60}, evaluate)
    try:
        wait_for(lambda: ticks.tick(1) or ("evaluate" in calls and calls.count("probe") > 3), "probes")
        assert (calls.count("evaluate"), calls.count("pack")) == (1, 0)
        ticks.tick(60)
        wait_for(lambda: "pack" in calls, "the slower job")
    finally:
        may_end.set()
