"""Sweeps of a modelled server: four seats, and a second for each request, so 4 a second at most."""

import heapq
from random import Random

import pytest

from gpulse.bench import sweep
from gpulse.bench.arrivals import arrivals
from gpulse.bench.plan import Objective, Plan, SweepSettings
from tests.bench.records import answered, batch_of, failed, result_of

LAX = Objective(ttft_ms=600_000)


def queued(moments):
    free_at, exchanges = [0] * 4, []
    for moment in moments:
        start = max(moment, heapq.heappop(free_at))
        heapq.heappush(free_at, start + 1)
        exchanges.append(answered(moment, start + 0.1, start + 1))
    return exchanges


def judged(rate, exchanges, objective, search=None):
    return sweep.evaluate_step(rate, result_of(batch_of(exchanges)), exchanges, objective, search or SweepSettings())


def swept(objective, serve=queued, seed=0, **settings):
    search, steps, random = SweepSettings(**settings), [], Random(seed)
    while rate := sweep.next_rate(steps, search):
        plan = Plan(request_rate=rate, num_prompts=sweep.prompts_for_step(rate, steps, search))
        steps.append(judged(rate, serve(arrivals(plan, random)), objective, search))
    best = max((step.rate for step in steps if step.passed), default=None)
    return best, *sweep.conclude(steps, objective, search, stopped=False), steps


@pytest.mark.parametrize(("seed", "start_rate"), [(0, 1), (1, 1), (2, 0.7), (3, 12)])
def test_a_growing_queue_fails_however_lax_the_objective(seed, start_rate):
    best, outcome, _, steps = swept(LAX, seed=seed, start_rate=start_rate)
    assert outcome == "limit-found"
    assert 2.5 < best < 4.3  # a late burst can fail a rate that is stable, so it errs low
    assert all("queue kept growing" in step.reason for step in steps if not step.passed)


def test_a_tight_objective_gives_a_lower_rate():
    assert 0.9 < swept(Objective(ttft_ms=150))[0] < 3


def test_streams_that_get_ever_slower_fail_without_any_queue():
    exchanges = [answered(second, second + 0.1, second + 1 + second / 2) for second in range(30)]
    assert not judged(1, exchanges, LAX).passed


def test_waiting_in_the_client_counts():
    exchanges = [answered(second + 1, second + 1.1, due_at=second) for second in range(30)]
    assert judged(1, exchanges, Objective(ttft_ms=500)).attainment_percent == 0


def test_passing_every_rate_gives_only_a_floor():
    best, outcome, summary, _ = swept(LAX, max_rate=1.5)
    assert (best, outcome) == (1.5, "no-limit")
    assert "at least" in summary


def test_it_goes_down_only_so_far_and_says_that_none_passed():
    best, outcome, _, steps = swept(Objective(ttft_ms=50), start_rate=8)
    assert (best, outcome, [step.rate for step in steps]) == (None, "none-passed", [8, 4, 2, 1])


def test_a_server_that_fails_everything_gets_one_step():
    _, outcome, summary, steps = swept(LAX, lambda moments: [failed(at, "HTTP 401: no") for at in moments])
    assert (outcome, len(steps)) == ("none-passed", 1)
    assert "HTTP 401" in summary


def test_a_limit_of_the_clients_is_not_called_the_servers():
    good, bad = judged(1, queued(range(20)), LAX), judged(2, [failed(1, "no")], LAX)
    bad = bad.model_copy(update={"result": bad.result.model_copy(update={"client_limited": True})})
    assert sweep.conclude([good, bad], LAX, SweepSettings(), stopped=False)[0] == "client-limited"


def test_slow_requests_lengthen_a_step():
    step = judged(1, [answered(second, second + 1, second + 20) for second in range(30)], LAX)
    assert sweep.prompts_for_step(2, [step], SweepSettings()) == 2 * 80
