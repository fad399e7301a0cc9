"""Users' TTFT on an endpoint whose prefill and decode run apart."""

from datetime import timedelta

import numpy as np
import pytest

from endpoints.latency.chart_lines import ServedCharts
from endpoints.latency.explain.load import explain_span
from endpoints.latency.prefill import steps_with_prefill, with_prefill
from endpoints.latency.served import ServedTraffic
from endpoints.latency.slo.budgets import slos_of
from endpoints.latency.slo.objectives import Objective
from endpoints.latency.summary import endpoint_latency, replica_latency
from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity.figures import trends
from gpulse.capacity.figures.traffic import TRAFFIC, refresh_traffic
from gpulse.capacity.figures.trend_history import fill_from_history
from gpulse.common.histogram import Distribution, Histogram
from gpulse.dashboard.templatetags.latency import percentile_cells
from gpulse.fleetfile.check_objectives import judge_objectives
from tests.core.test_histogram import histogram_of
from tests.endpoints.latency.engine import Engine

VLLM_BOUNDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
HALF_A_SECOND = Objective("ttft", 95, 0.5)


def traffic(ttfts, bounds=VLLM_BOUNDS):
    return ServedTraffic(distributions={"ttft": Distribution([histogram_of(list(ttfts), bounds)])})


@pytest.mark.parametrize(
    ("prefill", "decode", "slow", "mean"),
    [
        ([0.3] * 100, [0.3] * 100, 100, 0.6),
        ([0.26] * 100, [0.03] * 100, 0, 0.29),
        ([0.42] * 100, [0.015] * 100, 0, 0.435),
        ([3] * 20, [0.03] * 100, 20, 0.63),  # the other requests went straight to decode
        ([3] * 95, [0.03] * 100, 100, 3.03),  # read a moment apart
        ([0.03] * 100, [0.03] * 90 + [200] * 10, 10, 20.057),
        ([3] * 20, [], 20, 3),
        ([], [0.6] * 7, 7, 0.6),
    ],
)
def test_the_roles_add_up(prefill, decode, slow, mean):
    both = with_prefill(traffic(decode), traffic(prefill))
    assert HALF_A_SECOND.cautious_count(both) == (slow, len(decode) or len(prefill))
    assert (both.distribution("ttft").mean, both.adds_prefill) == (pytest.approx(mean), bool(prefill))


def test_a_histogram_whose_sum_its_buckets_rule_out_is_still_added():
    prefill = ServedTraffic(distributions={"ttft": Distribution([Histogram((0, 1), (5, 0, 0), 9)])})
    assert HALF_A_SECOND.cautious_count(with_prefill(traffic([0.6] * 5), prefill)) == (5, 5)


def test_a_role_with_only_a_mean_adds_that_mean():
    assert HALF_A_SECOND.cautious_count(with_prefill(traffic([0.3] * 9), traffic([0.3] * 9, ()))) == (9, 9)
    assert with_prefill(traffic([0.3], ()), traffic([0.4])).distribution("ttft").mean == pytest.approx(0.7)


@pytest.mark.parametrize(("prefill", "decode"), [(0.15, 0.03), (0.2, 0.05), (0.2, 0.2), (0.4, 0.03), (0.05, 0.3)])
def test_the_share_of_slow_requests_is_close_to_the_true_one(prefill, decode):
    random = np.random.default_rng(1)
    first, second = (median * random.lognormal(0, 0.5, 4000) for median in (prefill, decode))
    estimate = HALF_A_SECOND.cautious_count(with_prefill(traffic(second), traffic(first))).bad_share
    assert estimate == pytest.approx(np.mean(first + second > 0.5), abs=0.02)


def test_a_minute_in_which_prefill_has_not_been_read_yet_is_as_slow_as_the_ones_before():
    decode = [traffic([0.03] * count) for count in (60, 60, 10)]
    steps = steps_with_prefill(decode, [traffic([3] * 60), traffic([3] * 60), ServedTraffic()])
    assert [HALF_A_SECOND.cautious_count(step).bad for step in steps] == [60, 60, 10]


def serve(rig, ttfts, seconds, engine="vllm", engines=None):
    """Serve a request a second, with these TTFTs at the prefill and the decode replica."""
    replicas = [{"url": "http://a:8000", "role": "prefill"}, "http://b:8000"]
    servers = rig.endpoint(url=None, replicas=replicas, objectives={"ttft": "500ms"}, interval="20s")
    engines = engines or [Engine(), Engine()]
    for _ in range(0, seconds, 20):
        for server, simulated, ttft in zip(servers, engines, ttfts, strict=True):
            server.identity = server.identity.model_copy(update={"engine": engine})
            server.metrics_fields = dict(simulated.serve(20, ttft, tokens=2).metrics())
        rig.run(20, 20)
    return rig.view()


@pytest.mark.parametrize(("ttfts", "blames_prefill"), [((2, 0.03), True), ((0.3, 0.4), False)])
def test_a_breach_is_seen_everywhere(rig, ttfts, blames_prefill):
    start, view = rig.now, serve(rig, ttfts, 200)
    [incident] = rig.open("slo-burn")
    assert incident.fix.endswith("add prefill replicas.") == blames_prefill
    assert any(line.startswith("TTFT is estimated from both roles") for line in incident.evidence)

    charts = ServedCharts(view, start, rig.now)
    for latency in (endpoint_latency(view, rig.now), charts.latency()):
        assert (latency.basis["ttft"].mean_ms, latency.requests) == (pytest.approx(1000 * sum(ttfts)), 180)
        assert latency.basis["e2e"].mean_ms == pytest.approx(1000 * sum(ttfts) + 10)
        assert [name for name, basis in latency.basis.items() if basis.is_estimate] == ["ttft", "e2e"]
        assert [percentile_cells(latency, name).count("≈") for name in ("ttft", "itl")] == [3, 0]
    [line] = [line for line in charts.lines() if line.metric == "served_ttft_p50_ms"]
    assert line.values == pytest.approx([1000 * sum(ttfts)] * len(line.values), rel=0.1)
    assert replica_latency(view.replicas[1], rig.now).basis["ttft"].mean_ms == pytest.approx(1000 * ttfts[1])

    fill_from_history([view], rig.now)
    filled = [point.endpoints[view.row.pk].ttft_p95_ms for point in trends.stored_points(rig.now).values()]
    assert filled and min(filled) >= 1000 * sum(ttfts)

    refresh_traffic(load_snapshot(rig.now))
    exported = {(name, percent): seconds for name, percent, seconds in TRAFFIC.load(rig.now)[view.row.pk].percentiles}
    assert exported["ttft", 95] == pytest.approx(sum(ttfts), rel=0.3)

    [slo] = slos_of([view.row], start, rig.now)
    assert (slo.events, slo.bad_events, slo.is_met, slo.is_estimate) == (180, 180, False, True)
    assert list(judge_objectives(view, rig.now, timedelta(seconds=30), is_late=True).missed) == ["ttft"]


def test_a_slowdown_of_prefill_is_explained(rig):
    engines = [Engine(), Engine()]
    serve(rig, (0.1, 0.03), 160, engines=engines)
    start, view = rig.now, serve(rig, (2, 0.03), 80, engines=engines)
    explanation = explain_span(view, start, rig.now, rig.now)
    assert (explanation.verdict, explanation.summary[:24]) == ("slower", "At its prefill replicas:")
    assert [phase.during_ms for phase in explanation.phases if phase.phase == "queue"] == [1000]


def test_sglang_s_decode_replicas_have_already_counted_prefill(rig):
    start, view = rig.now, serve(rig, (0.3, 0.4), 60, "sglang")
    for latency in (endpoint_latency(view, rig.now), ServedCharts(view, start, rig.now).latency()):
        assert (latency.basis["ttft"].mean_ms, latency.basis["ttft"].is_estimate, latency.notes) == (400, False, [])
    assert slos_of([view.row], start, rig.now)[0].bad_events == 0
