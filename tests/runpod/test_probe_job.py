import asyncio
from datetime import timedelta

import pytest

from endpoints.models import Endpoint
from probes import queue_jobs
from tests.support.runpod import CANCEL, HEALTH, RUN, STATUS

TIMING = {"interval": "30s", "stuck_after": "30s", "start_timeout": "165s"}
WORST_CASE = 0.2  # 165 s to start, 30 s to run and 5 s idle


@pytest.fixture(autouse=True)
def job_routes(runpod):
    queued = {"id": "job-1", "status": "IN_QUEUE"}
    runpod.routes |= {RUN: queued, STATUS: queued, CANCEL: {"id": "job-1", "status": "CANCELLED"}}


def run(rig, seconds):
    for _ in range(0, seconds, 30):
        rig.run(30, step=30)
        for step in queue_jobs.claim_steps(rig.now):
            queue_jobs.record_step(step, asyncio.run(step.request()), rig.now)


def probing(rig):
    return rig.view().serverless.record.probing


@pytest.mark.parametrize(("spec", "budget"), [({"probe": "generate"}, None), ({"probe": "passive"}, 5), ({}, 0.1)])
def test_no_job_is_sent_without_a_budget_that_covers_one(rig, runpod, spec, budget):
    runpod.watch(rig, TIMING | spec, daily_probe_budget=budget)
    run(rig, 60)
    assert {request.method for request in runpod.requests} == {"GET"}


def test_a_job_is_tiny_bounded_and_not_the_users_traffic(rig, runpod):
    runpod.watch(rig, TIMING, daily_probe_budget=1)
    run(rig, 60)
    (sent,) = (request.body for request in runpod.requests if request.path == RUN)
    assert sent["policy"] == {"ttl": 165_000, "executionTimeout": 30_000}
    assert sent["input"]["sampling_params"] == {"max_tokens": 1}
    runpod.show(waiting=1, initializing=1)
    run(rig, 30)
    assert (rig.state(), rig.view().total("waiting")) == ("starting", 0)
    runpod.finish(completed=1)
    runpod.show(idle=1)
    runpod.routes[STATUS] = {"id": "job-1", "status": "COMPLETED", "delayTime": 41_000, "executionTime": 90}
    run(rig, 90)
    job = probing(rig).job
    assert (job.outcome, job.delay_ms, runpod.paths.count(RUN)) == ("completed", 41_000, 1)
    assert (rig.view().serverless.recent_jobs, rig.ever()) == ((0, 0), [])


def test_real_jobs_that_complete_make_a_probe_needless(rig, runpod):
    runpod.watch(rig, TIMING, daily_probe_budget=1)
    run(rig, 30)
    runpod.finish(completed=1)
    run(rig, 120)
    assert RUN not in runpod.paths


def test_a_job_is_charged_before_it_is_sent_and_by_only_one_of_two_workers(rig, runpod, monkeypatch):
    runpod.watch(rig, TIMING, daily_probe_budget=1)
    rig.run(60, step=30)
    next_step, rival = queue_jobs._next_step, []

    def overtaken(*arguments):
        monkeypatch.undo()
        rival.extend(queue_jobs.claim_steps(rig.now))
        return next_step(*arguments)

    monkeypatch.setattr(queue_jobs, "_next_step", overtaken)
    assert (queue_jobs.claim_steps(rig.now), len(rival)) == ([], 1)
    assert probing(rig).charged == pytest.approx(WORST_CASE)
    run(rig, 240)  # the worker that claimed it has died
    assert (RUN in runpod.paths, probing(rig).job.outcome) == (False, "lost")


def test_a_budget_that_is_spent_sends_nothing_more_that_day(rig, runpod):
    rig.now = (rig.now + timedelta(days=1)).replace(hour=1)
    runpod.watch(rig, TIMING, daily_probe_budget=0.5)
    runpod.routes[STATUS] = {"id": "job-1", "status": "COMPLETED"}
    run(rig, 90)
    runpod.watch(rig, TIMING | {"start_timeout": "10s"}, daily_probe_budget=0.22)
    for hours, sent in ((12, 1), (12, 2)):
        rig.now += timedelta(hours=hours)
        run(rig, 90)
        assert runpod.paths.count(RUN) == sent


def test_a_job_that_nothing_takes_is_cancelled_and_the_incident_stays(rig, runpod):
    runpod.watch(rig, TIMING, daily_probe_budget=1)
    run(rig, 60)
    runpod.show(waiting=1, idle=2)
    run(rig, 210)
    assert runpod.paths.count(CANCEL) == 1
    runpod.show(idle=2)
    run(rig, 60)
    assert (rig.state(), len(rig.open("stuck-queue")), len(rig.ever())) == ("stuck", 1, 1)
    runpod.finish(completed=1)
    run(rig, 30)
    assert rig.open() == []


@pytest.mark.parametrize("event", ["restart", "opting out"])
def test_a_job_that_is_out_is_cancelled_after_a_restart_or_when_the_budget_is_removed(rig, runpod, event):
    runpod.watch(rig, TIMING, daily_probe_budget=1)
    run(rig, 60)
    if event == "restart":
        rig.now += timedelta(minutes=10)
    else:
        runpod.watch(rig, TIMING)
    run(rig, 90)
    assert (runpod.paths.count(CANCEL), probing(rig).outstanding, rig.ever()) == (1, None, [])


@pytest.mark.parametrize("route", [RUN, STATUS, CANCEL])
def test_each_job_route_obeys_retry_after(rig, runpod, route):
    runpod.watch(rig, TIMING | {"start_timeout": "10s"}, daily_probe_budget=1)
    runpod.routes[route] = (429, "", {"Retry-After": "100"})
    while route not in runpod.paths:
        run(rig, 30)
    run(rig, 90)
    assert [path for path in runpod.paths if path in (RUN, STATUS, CANCEL)][-2:].count(route) == 1
    run(rig, 30)
    assert runpod.paths[-1] in (route, CANCEL)


@pytest.mark.parametrize(("status", "charged"), [(403, 0), (502, WORST_CASE)])
def test_a_job_that_may_have_arrived_stays_charged_and_none_is_sent_again(rig, runpod, status, charged):
    runpod.watch(rig, TIMING, daily_probe_budget=1)
    runpod.routes[RUN] = (status, "")
    run(rig, 120)
    assert (runpod.paths.count(RUN), probing(rig).charged) == (1, pytest.approx(charged))


def test_no_job_goes_to_an_endpoint_that_cannot_be_read(rig, runpod):
    runpod.watch(rig, TIMING, daily_probe_budget=1)
    run(rig, 30)
    runpod.routes[HEALTH] = (500, "")
    run(rig, 90)
    assert (Endpoint.objects.get().state, RUN in runpod.paths) == ("unknown", False)
