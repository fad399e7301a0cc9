import random
from dataclasses import replace

import numpy as np
import pytest

from endpoints.latency.explain.inputs import Comparison, ReplicaHistory
from endpoints.latency.served import ServedTraffic
from endpoints.snapshot_loader import load_snapshot
from endpoints.spec import Objectives
from gpulse.capacity.cost.prices import Prices
from gpulse.capacity.forecast.endpoint import ForecastInputs, base_forecast
from gpulse.capacity.forecast.inputs import load_inputs, load_subjects
from gpulse.capacity.forecast.schemas import ExhaustionStatus, ForecastQuery
from gpulse.capacity.right_sizing.advice import right_size
from gpulse.capacity.right_sizing.load_limit import SpanLoad, find_load_limit
from gpulse.capacity.right_sizing.observed_replica import NoLoadLimit
from gpulse.capacity.right_sizing.replica_costs import ReplicaCosts
from gpulse.capacity.right_sizing.schemas import LatencyObjective, LimitResult, LoadLimit
from gpulse.common.histogram import Distribution, Histogram
from gpulse.diagnosis.launch import parse_command
from gpulse.simulator.batching.scheduler import Timings
from gpulse.simulator.batching.settings import EngineSettings
from gpulse.simulator.batching.traces import Workload
from tests.capacity.loads import daily, load_of, sweep_of
from tests.support.load_samples import SampledReplica
from tests.support.replay import Replay

PRICES = Prices(rates=[{"gpu": "H100", "per_hour": 2}])
OBJECTIVES = Objectives(ttft="500ms", itl="50ms")


def simulated(rate, seconds=300, hidden=(), **settings):
    requests = Workload(rate).requests(0, seconds, random.Random(1))
    replica = SampledReplica(EngineSettings(**settings), requests, hidden=hidden)
    replica.engine.timings = Timings()
    return [replica.step() for _ in range(seconds // 10)], replica.engine.timings


def limit_of(steps, objectives=OBJECTIVES, flags=None, engine="vllm"):
    rate = sum(step.counters["completed"] for step in steps) / (10 * len(steps))
    launch = None if flags is None else parse_command(f"vllm serve m {flags}")
    return find_load_limit(
        Comparison([ReplicaHistory("a", (), steps, launch)], engine), objectives, SpanLoad(rate, rate)
    )


def test_a_light_load_is_not_extrapolated_far():
    limit = limit_of(simulated(1)[0], flags="")
    assert (limit.rate, limit.bottleneck, limit.warnings) == (pytest.approx(2.5 * limit.seen_rate), None, [])


@pytest.mark.parametrize(
    ("rate", "settings", "bottleneck", "setting"),
    [
        (3, {"max_num_seqs": 12}, "max-num-seqs", "--max-num-seqs 96"),
        (3, {"kv_tokens": 16_000}, "kv-cache", "--kv-cache-dtype"),
        (14, {}, "itl", None),
    ],
)
def test_the_objectives_hold_at_the_predicted_limit_and_not_at_twice_that(rate, settings, bottleneck, setting):
    limit = limit_of(simulated(rate, **settings)[0], flags=f"--max-num-seqs {settings.get('max_num_seqs', 256)}")
    assert limit.bottleneck == bottleneck
    assert setting in limit.setting if setting else limit.setting is None

    def holds(rate):
        timings = simulated(rate, 120, **settings)[1]
        _, seconds, counts = np.array(timings.itls).T
        itl = np.percentile(seconds, 95, weights=counts, method="inverted_cdf")
        return np.percentile([done.ttft for done in timings.finished], 95) <= 0.5 and itl <= 0.05

    assert (holds(limit.rate), holds(2 * limit.rate)) == (True, False)


def test_a_limit_on_running_requests_is_inferred_from_a_queue_and_named_in_the_engines_words():
    limit = limit_of(simulated(4, max_num_seqs=4)[0], engine="sglang")
    assert (limit.was_met, limit.bottleneck, limit.rate < limit.seen_rate) == (False, "max-num-seqs", True)
    assert "--max-running-requests 32" in limit.setting


def test_unknown_flags_are_a_caveat():
    assert "`--max-num-seqs` allows at least" in limit_of(simulated(1)[0]).warnings[0]


def test_an_objective_below_the_models_own_speed_has_no_limit():
    limit = limit_of(simulated(1)[0], Objectives(itl="4ms"))
    assert (limit.rate, limit.bottleneck) == (None, "itl")
    assert "faster GPUs" in limit.setting


def test_without_objectives_it_says_which_it_assumes():
    limit = limit_of(simulated(1)[0], None)
    assert "assumes p95 TTFT within 1.0 s and p95 ITL within 50 ms" in limit.warnings[0]


@pytest.mark.parametrize(
    ("seconds", "hidden", "reason"),
    [(30, (), "takes 50 requests"), (300, ("ttft",), "no TTFT"), (300, ("itl",), "no ITL")],
)
def test_traffic_that_shows_no_limit_says_why(seconds, hidden, reason):
    with pytest.raises(NoLoadLimit, match=reason):
        limit_of(simulated(1, seconds, hidden)[0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bounds", [(), (0.25, 1)])
@pytest.mark.parametrize("requests", [5, 300])
def test_an_engine_with_only_a_constant_ttft_can_carry_more_than_it_does(bounds, requests):
    ttft = Distribution([Histogram(bounds, (requests, *[0] * len(bounds)), 0.1 * requests)])
    step = ServedTraffic(10, {"ttft": ttft}, {"completed": requests})
    limit = limit_of([step] * 30, Objectives(ttft="1s"))
    assert 1.5 * limit.seen_rate < limit.rate <= 2.5 * limit.seen_rate


def known_limit(rate=5, bottleneck="ttft", **fields):
    objectives = [LatencyObjective(name="ttft", percentile=95, threshold_ms=500)]
    defaults = {"optimistic_rate": rate, "seen_rate": 2, "was_met": True, "objectives": objectives}
    return LoadLimit(rate=rate, bottleneck=bottleneck, **defaults | fields)


def advised(rig, peak, limit, prices=PRICES, headroom=20, days=7, **inputs):
    view, snapshot = rig.view(), load_snapshot(rig.now)
    count = len(view.replicas)
    load = load_of(daily([float(peak)] * days), replicas=count)
    base = base_forecast(ForecastInputs("chat", load, count, find_limit=lambda _: LimitResult(limit), **inputs))
    return right_size(view, base, headroom, ReplicaCosts(snapshot, prices))


@pytest.fixture
def four(rig):
    replay = Replay(rig, replicas=4, agent=True, probe="passive")
    rig.run(20, 10)
    return replay


def test_the_advice_follows_the_peak_the_headroom_and_the_prices(rig, four):
    sizing = advised(rig, 7.9, known_limit())
    assert (sizing.status, sizing.replicas_needed, sizing.warnings) == ("remove-replicas", 2, [])
    assert sizing.saving.model_dump() == {"gpus": 2, "per_hour": 4, "per_month": 2920}
    assert "would be overloaded. Keep 3" in sizing.redundancy
    assert advised(rig, 7.9, known_limit(), headroom=40).replicas_to_remove == 1
    assert advised(rig, 15, known_limit()).status == "right-sized"

    short = advised(rig, 22, known_limit())
    assert (short.status, short.replicas_to_add, short.added_cost.per_hour, short.spare) == ("add-replicas", 2, 4, None)
    assert advised(rig, 22, known_limit(setting="Raise it.")).status == "try-setting"
    too_slow = advised(rig, 8, known_limit(None))
    assert (too_slow.status, too_slow.replicas_to_add, too_slow.spare) == ("too-slow", 0, None)

    idle = advised(rig, 0, None)
    assert (idle.replicas_to_remove, idle.spare, "outage" in idle.redundancy) == (3, None, True)
    unpriced = advised(rig, 7.9, known_limit(), Prices())
    assert (unpriced.saving.gpus, unpriced.saving.per_hour, "no price" in unpriced.warnings[0]) == (2, None, True)
    serverless = advised(rig, 1, None, is_serverless=True)
    assert (serverless.status, serverless.replicas_to_remove, serverless.spare) == ("serverless", 0, None)
    unknown = advised(rig, 8, None)
    assert (unknown.status, unknown.replicas_to_add, unknown.spare) == ("cannot-tell", 0, None)


@pytest.mark.parametrize(("peak", "forecast_needs"), [(0, None), (7.9, None), (22, 6)])
def test_no_replica_of_an_endpoint_split_into_prefill_and_decode_is_called_spare(rig, peak, forecast_needs):
    rig.endpoint(url=None, replicas=[{"url": "http://p:8000", "role": "prefill"}, *(f"http://d:{n}" for n in "1234")])
    snapshot = load_snapshot(rig.now)
    [inputs] = load_inputs(load_subjects(snapshot.endpoints, rig.now), rig.now)
    load = load_of(daily([float(peak)] * 28), replicas=4)
    base = base_forecast(replace(inputs, load=load, find_limit=lambda _: LimitResult(known_limit())))
    sizing = right_size(snapshot.endpoints[0], base, 20, ReplicaCosts(snapshot, PRICES))
    assert (sizing.status, sizing.replicas_to_remove, sizing.spare) == ("cannot-tell", 0, None)
    forecast = base.for_query(ForecastQuery(), 1)
    assert (forecast.replicas_needed, "prefill" in forecast.warnings[0]) == (forecast_needs, True)
    assert forecast.run_out.status != ExhaustionStatus.NOT_WITHIN_HORIZON


def test_a_replica_that_is_down_is_the_first_to_go(rig, four):
    four.servers[1].close_port()
    rig.run(60, 15)
    assert advised(rig, 11, known_limit()).removable == ["http://chat-2:8000"]


def test_min_ready_is_kept_and_a_missing_agent_leaves_the_saving_unknown(rig):
    Replay(rig, replicas=4, min_ready=3, probe="passive")
    rig.run(20, 10)
    sizing = advised(rig, 1, known_limit())
    assert (sizing.replicas_to_remove, sizing.saving, "An agent" in sizing.warnings[0]) == (1, None, True)


def test_one_replica_stays_but_its_unused_share_is_spare(rig):
    Replay(rig, agent=True, probe="passive")
    rig.run(20, 10)
    sizing = advised(rig, 2, known_limit(bottleneck=None))
    assert (sizing.status, sizing.replicas_to_remove, sizing.spare.per_hour) == ("right-sized", 0, pytest.approx(1))


@pytest.mark.parametrize(
    ("sweep", "limit", "reason"),
    [
        (sweep_of(10), known_limit(1.5, was_met=False), "real traffic missed p95 TTFT within 500 ms at 2 requests/s"),
        (sweep_of(1.6), known_limit(), "real traffic met"),
        (sweep_of(10, objective="TTFT <= 2000 ms"), known_limit(), "is looser"),
        (sweep_of(6), known_limit(bottleneck="itl"), "with real traffic ITL allows about 5"),
    ],
)
def test_a_sweep_gives_way_to_the_endpoints_own_latency(sweep, limit, reason):
    inputs = ForecastInputs("chat", load_of(daily([2.0])), sweep=sweep, find_limit=lambda _: LimitResult(limit))
    forecast = base_forecast(inputs).forecast
    assert (forecast.capacity_per_replica.basis, forecast.capacity) == ("latency-model", limit.rate)
    assert reason in forecast.warnings[0]
    assert (
        base_forecast(
            replace(inputs, sweep=sweep_of(8), find_limit=lambda _: LimitResult(known_limit()))
        ).forecast.capacity
        == 8
    )
