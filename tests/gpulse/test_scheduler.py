import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from django.db import Error as DatabaseError
from django.db import connection
from django.utils import timezone

from gpulse.core import heartbeats
from gpulse.core.db.locks import exclusive
from gpulse.core.runtime.background import PeriodicThread
from gpulse.server.leader_election import STALLED_ROUNDS, LeaderElection
from gpulse.server.scheduler import Scheduler
from tests.support.services import wait_for


@pytest.fixture(autouse=True)
def own_locks(transactional_db, settings, tmp_path, monkeypatch):
    settings.DATA_DIR = tmp_path
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", dict(connection.settings_dict["OPTIONS"]))


class Candidate:
    """Stands in for a process: it has a thread, and so a connection, for the election and another for its jobs."""

    def __init__(self, request):
        self._thread, self.jobs = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        own_settings = connection.settings_dict | {"OPTIONS": dict(connection.settings_dict["OPTIONS"])}
        for thread in (self._thread, self.jobs):
            thread.submit(setattr, connection, "settings_dict", own_settings).result()
            request.addfinalizer(lambda thread=thread: thread.submit(lambda: connection.close()).result())
        self._election = self._thread.submit(LeaderElection).result()

    def leads(self):
        def elect():
            try:
                self._election.elect_leader()
            except DatabaseError:
                connection.close()

        self._thread.submit(elect).result()
        return self._election.is_leader.is_set()


def test_the_leader_stays_while_it_evaluates_and_is_evicted_when_it_stops(request):
    first, second = Candidate(request), Candidate(request)
    for _ in range(2 * STALLED_ROUNDS):
        heartbeats.beat(heartbeats.EVALUATION, timezone.now())
        assert (first.leads(), second.leads()) == (True, False)
    for _ in range(STALLED_ROUNDS - 1):
        assert (first.leads(), second.leads()) == (True, False)
    assert [second.leads(), first.leads(), first.leads(), second.leads()] == [True, False, False, True]


def test_candidates_whose_passes_are_all_slow_give_each_other_ever_more_time(request):
    candidates, terms = [Candidate(request), Candidate(request)], []
    for _ in range(8 * STALLED_ROUNDS):
        leaders = [candidate.leads() for candidate in candidates]
        terms += [leaders] if sum(leaders) == 1 and terms[-1:] != [leaders] else []
    assert len(terms) == 5


def test_an_evicted_leader_loses_the_lock_that_its_hung_evaluation_holds(request):
    if connection.vendor != "postgresql":
        pytest.skip("another process's file lock cannot be broken")
    first, second, lock = Candidate(request), Candidate(request), exclusive("evaluation")
    assert first.leads() and first.jobs.submit(lock.__enter__).result()
    assert any(first.leads() and second.leads() for _ in range(STALLED_ROUNDS + 1))
    with exclusive("evaluation") as held:
        assert held
    with suppress(DatabaseError):
        first.jobs.submit(lock.__exit__, None, None, None).result()


def test_a_leaders_job_that_overruns_its_interval_rests_for_as_long_as_it_computed():
    is_leader, times = threading.Event(), []

    def compute():
        times.append(time.monotonic())
        until = time.thread_time() + 0.05
        while time.thread_time() < until:
            pass
        times.append(time.monotonic())

    is_leader.set()
    (thread := PeriodicThread(compute, 0.001, only_while=is_leader)).start()
    wait_for(lambda: len(times) > 2, "a second run")
    thread.stop()
    assert times[2] - times[1] >= 0.05


def test_a_standby_runs_only_the_jobs_of_every_worker_and_a_hung_job_holds_up_no_other(request):
    calls, may_end = [], threading.Event()

    def start(name):
        def probe():
            calls.append(f"{name} probes")

        def evaluate():
            calls.append(f"{name} evaluates")
            may_end.wait(60)

        def pack():
            calls.append(f"{name} packs")

        scheduler = Scheduler({probe: 0.01}, {evaluate: 0.01, pack: 3600})
        scheduler.start()
        request.addfinalizer(scheduler.stop)
        return lambda: scheduler.run_now(pack)

    pack_on_leader = start("leader")
    wait_for(lambda: {"leader packs", "leader evaluates"} <= set(calls), "the leader's jobs")
    pack_on_standby = start("standby")
    request.addfinalizer(may_end.set)
    pack_on_leader(), pack_on_standby()
    wait_for(lambda: calls.count("leader packs") == 2 and calls.count("standby probes") > 10, "more runs")
    assert calls.count("leader evaluates") == 1 and not {"standby evaluates", "standby packs"} & set(calls)
