"""KV pressure, saturation and objectives. Checks are a minute apart, to keep the hours cheap."""

import pytest

from endpoints.models import Endpoint
from gpulse.clients.engines.vllm import parse_metrics
from gpulse.clients.generation_probe import ProbeOutcome
from gpulse.dashboard.forms.endpoint import EndpointForm
from tests.support.busy_server import BusyServer

URL = "http://gpu-1:8000"


def watch(rig, every=60, **settings):
    server = BusyServer(rig, URL)
    rig.endpoint(interval=every, probe_interval=every, **settings)
    rig.run(4 * every, every)
    return server


def minutes(rig, count, step=1):
    rig.run(60 * count, 60 * step)


def rules(rig):
    return [incident.rule for incident in rig.open()]


def test_a_full_cache_with_lasting_preemptions_is_kv_pressure(rig):
    server = watch(rig)
    server.kv_usage, server.preemptions_per_second = 0.98, 0.2
    minutes(rig, 9)
    assert rig.ever() == [("kv-pressure", "preemptions")]
    assert "--max-num-seqs" in rig.open()[0].fix
    server.has_metrics = False
    minutes(rig, 6)
    assert rules(rig) == ["kv-pressure"]
    server.has_metrics, server.preemptions_per_second = True, 0
    minutes(rig, 6)
    assert rules(rig) == []


def test_a_full_cache_alone_and_a_short_run_of_preemptions_are_normal(rig):
    server = watch(rig)
    server.kv_usage, server.preemptions_per_second = 1, 5
    minutes(rig, 4)
    server.preemptions_per_second = 0
    minutes(rig, 10)
    assert rig.ever() == []


def test_a_queue_that_never_empties_is_saturation_and_bursts_are_not(rig):
    server = watch(rig)
    for waiting, length in [(4, 8), (0, 1), (4, 8)]:
        server.waiting = waiting
        minutes(rig, length)
    assert rig.ever() == []
    minutes(rig, 4)
    assert (rules(rig), rig.open()[0].figures) == (["saturation"], {"waiting": 4})
    server.waiting = 0
    minutes(rig, 1)
    assert rules(rig) == []


@pytest.mark.parametrize(("slow", "cause"), [("ttft_seconds", "slow-ttft"), ("itl_seconds", "slow-itl")])
def test_served_latency_over_the_objective_opens_and_resolves(rig, slow, cause):
    server = watch(rig, objectives={"ttft": "2s", "itl": "100ms"})
    setattr(server, slow, 3)
    minutes(rig, 9)
    assert rig.ever() == [("slo-burn", "severe-burn"), ("latency", cause)]
    setattr(server, slow, 0.01)
    minutes(rig, 4)
    assert rules(rig) == []


@pytest.mark.parametrize(
    ("objectives", "length", "rate"), [(None, 12, 2), ({"ttft": 2}, 2, 2), ({"ttft": 2}, 12, 0.02)]
)
def test_latency_needs_an_objective_time_and_enough_requests(rig, objectives, length, rate):
    server = watch(rig, objectives=objectives)
    server.requests_per_second = rate
    minutes(rig, 5)
    server.ttft_seconds = 60
    minutes(rig, length)
    server.ttft_seconds = 0.2
    minutes(rig, 6)
    assert rig.ever() == []


def test_with_no_metrics_our_probes_are_held_to_the_rules_threshold(rig):
    rig.configure(rules={"latency": {"ttft_ms": 40}})
    watch(rig).has_metrics = False
    minutes(rig, 10)
    assert "generation probes" in rig.open("latency")[0].evidence[1]


def test_errors_over_the_objective_open_and_resolve_once_its_users_have_left(rig):
    server = watch(rig, objectives={"error_percent": "1%"})
    server.failing_share = 0.05
    minutes(rig, 7)
    assert (rules(rig), rig.open()[0].figures["error_percent"]) == (["error-rate"], 5)
    server.requests_per_second = 0
    minutes(rig, 6)
    assert rules(rig) == []


@pytest.mark.parametrize(("share", "length", "rate"), [(0.05, 10, 2), (0.9, 1, 2), (0.5, 10, 0.02)])
def test_a_few_errors_a_blip_or_too_few_requests_open_nothing(rig, share, length, rate):
    server = watch(rig)
    server.failing_share, server.requests_per_second = share, rate
    minutes(rig, length)
    server.failing_share = 0
    minutes(rig, 5)
    assert rig.ever() == []


def test_where_the_engine_counts_no_errors_our_probes_stand_in(rig):
    server = rig.endpoint(interval=60, probe_interval=60)
    for minute in range(25):
        server.probe_outcome = ProbeOutcome.ANSWERED if minute % 3 else ProbeOutcome.FAILED
        minutes(rig, 1)
    assert rig.ever() == [("error-rate", "requests-fail")]


def test_aborts_and_bad_requests_are_not_counted_as_errors():
    reasons = {"stop": 7, "abort": 50, "error": 2}
    page = [f'vllm:request_success_total{{finished_reason="{name}"}} {count}' for name, count in reasons.items()]
    page += [f'http_requests_total{{method="POST",status="{kind}xx"}} {kind}' for kind in (2, 4, 5)]
    load = parse_metrics("\n".join(page)).loads["0"]
    assert (load.completed, load.failed, load.server_errors) == (7, 2, 5)


def test_objectives_go_through_the_form_and_back(rig):
    typed = {"name": "chat", "url": URL, "ttft": "2s", "itl": "100ms", "error_percent": "0", "percentile": "p99"}
    rig.endpoint(objectives=EndpointForm(typed).spec().objectives)
    initial = EndpointForm(endpoint=Endpoint.objects.get()).initial
    assert (initial["ttft"], initial["itl"], initial["error_percent"]) == ("2s", "0.1s", 0)
    assert initial["percentile"] == 99
    form = EndpointForm(typed | {"itl": "0s"})
    assert (form.spec(), list(form.errors)) == (None, ["itl"])
