"""`slow-replica`, on hand-made metrics pages and on the simulator."""

from dataclasses import replace

import pytest

from endpoints.latency.outliers.job import SlowReplicaFinder
from endpoints.load_tests import record_load_test
from gpulse.alerts.evaluation.evaluate import Evaluator
from gpulse.alerts.models import Incident
from gpulse.core.models import Block, Sample
from gpulse.simulator.batching.traces import Workload
from tests.endpoints.explain.steady_server import SteadyServer, Traffic
from tests.support.html_forms import signed_in_admin
from tests.support.replay import Replay
from tests.support.rig import gpu, process

STEP = 60
USUAL = Traffic()
SLOW = Traffic(itl=0.027, prefill=0.11, running=11)
READINGS = {"utilization_percent": 80, "sm_clock_mhz": 1980, "power_limit_watts": 700, "pcie_width": 16}
THROTTLED = {"throttle_reasons": ["software-thermal"], "sm_clock_mhz": 1200, "temperature_celsius": 88}


def steady(rig, *traffic, agents=False, flags=None, **spec):
    """Add an endpoint with a replica for each traffic. `flags` are the last replica's."""
    servers = []
    for number, own in enumerate(traffic, 1):
        servers.append(server := SteadyServer(rig, own))
        server.url = f"http://gpu-{number}:8000"
        rig.servers[server.url] = server
        if agents:
            server.node = rig.node(f"gpu-{number}")
            server.launch = server.node.launch(flags=flags if number == len(traffic) else None)
            show(server)
    places = [{"url": server.url} | ({"node": server.node.name} if agents else {}) for server in servers]
    rig.endpoint(**({"url": None, "replicas": places} if len(places) > 1 else places[0]) | spec)
    return servers


def show(server, *others, **fields):
    held = [process(70, server.launch, pid=server.launch.pid), *others]
    readings = {"index": 0, "throttle_reasons": []} | READINGS | fields
    server.node.gpus = [gpu(f"GPU-{server.node.name}", held, **readings)]


def run(rig, minutes):
    rig.run(60 * minutes, STEP)


def wait_for(rig, minutes):
    rig.seconds_until(lambda: rig.open("slow-replica"), 60 * minutes, STEP)
    return rig.open("slow-replica")[0]


def named(rig):
    return sorted((*incident.replicas, incident.cause) for incident in Incident.objects.filter(rule="slow-replica"))


def sent():
    return [incident.rule for incident in Incident.objects.filter(parent=None, severity="warning")]


def test_the_slower_of_two_is_named_although_it_was_never_fast_and_clears_when_it_is(rig):
    _, slow = steady(rig, USUAL, SLOW, url="http://gateway:8000")
    incident = wait_for(rig, 6)
    assert incident.summary == "chat (http://gpu-2:8000) is 35% slower than its peer"
    assert "Nothing that gpulse can see differs." in incident.evidence
    assert any("assumed to be of one type" in line for line in incident.evidence)

    rig.evaluator, rig.slow_replicas = Evaluator(), SlowReplicaFinder()
    slow.page.traffic = USUAL
    run(rig, 4)
    assert (named(rig), Incident.objects.get().closed_as) == ([(slow.url, "unknown")], "recovered")


def test_a_grossly_slow_replica_is_named_in_minutes_although_it_does_less_work(rig):
    steady(rig, USUAL, Traffic(rate=1, itl=0.26, prefill=1, running=104), USUAL, USUAL)
    assert "(http://gpu-2:8000) is 13 times slower" in wait_for(rig, 5).summary
    assert len(named(rig)) == 1


def test_two_slow_replicas_of_four_are_both_named_sent_and_marked(rig):
    steady(rig, SLOW, USUAL, SLOW, USUAL)
    wait_for(rig, 6)
    assert signed_in_admin().get("/endpoints/chat").text.count(">slow</a>") == 2
    assert named(rig) == [("http://gpu-1:8000", "unknown"), ("http://gpu-3:8000", "unknown")]
    assert sent() == ["slow-replica"] * 2


def test_a_slow_minute_names_nobody(rig):
    _, server = steady(rig, USUAL, USUAL)
    run(rig, 2)
    server.page.traffic = Traffic(itl=0.3)
    run(rig, 1)
    server.page.traffic = USUAL
    run(rig, 5)
    assert named(rig) == []


def test_unequal_queues_at_capacity_name_nobody_but_a_queue_at_a_replica_that_runs_fewer_does(rig):
    full = Traffic(queue=2, waiting=10)
    first, second = steady(rig, full, replace(full, queue=12, waiting=60))
    run(rig, 6)
    assert named(rig) == []
    first.page.traffic = USUAL
    assert wait_for(rig, 7).replicas == [second.url]


def test_a_replica_that_is_slower_for_getting_more_has_an_unfair_share(rig):
    _, busy = steady(rig, USUAL, Traffic(rate=15, itl=0.036, running=54), agents=True)
    show(busy, power_limit_watts=400)
    incident = wait_for(rig, 6)
    assert (incident.cause, incident.replicas) == ("unfair-share", ["http://gpu-2:8000"])
    assert incident.fix.startswith("Fix the load balancing")
    assert any("3.0 times a peer's traffic" in line for line in incident.evidence)
    assert "power limit of 400 W" in incident.evidence[-1]


@pytest.mark.parametrize(
    ("readings", "others", "flags", "cause", "evidence"),
    [
        ({"power_limit_watts": 400, "sm_clock_mhz": 1400}, [], None, "power-limit", "400 W, against its peer's 700 W"),
        ({"sm_clock_mhz": 1400}, [], None, "low-clocks", "1,400 MHz, against its peer's 1,980 MHz"),
        ({"pcie_width": 4}, [], None, "narrow-link", "x4, against its peer's x16"),
        ({}, [process(5, name="python train.py", pid=9)], None, "gpu-shared", "python train.py (pid 9)"),
        ({}, [], {"enforce-eager": "true"}, "different-flags", "--enforce-eager is true (its peer has unset)"),
    ],
)
def test_what_differs_is_named_with_the_node_and_the_gpu(rig, readings, others, flags, cause, evidence):
    _, slow = steady(rig, USUAL, Traffic(itl=0.06), agents=True, flags=flags)
    show(slow, *others, **readings)
    incident = wait_for(rig, 5)
    assert (incident.cause, incident.node, incident.gpu) == (cause, "gpu-2", "GPU-gpu-2")
    assert incident.summary.startswith("chat on GPU 0 of gpu-2 is 3.0 times slower")
    assert any(line.startswith("It is compared with gpu-1") for line in incident.evidence)
    assert any(evidence in line for line in incident.evidence)


@pytest.mark.parametrize(
    ("readings", "flags"),
    [
        ({"name": "NVIDIA L40S"}, None),
        ({"mig_enabled": True}, None),
        ({}, {"tensor-parallel-size": "2"}),
        ({}, {"kv-transfer-config": '{"kv_role": "kv_producer"}'}),
    ],
)
def test_unlike_replicas_are_not_peers(rig, readings, flags):
    _, other = steady(rig, USUAL, Traffic(itl=0.06), agents=True, flags=flags)
    show(other, **readings)
    run(rig, 5)
    assert named(rig) == []


@pytest.mark.parametrize("throttled_first", [True, False])
def test_a_throttled_gpu_that_slows_a_replica_is_one_page(rig, throttled_first):
    _, slow = steady(rig, USUAL, USUAL, agents=True, objectives={"itl": "40ms"})
    show(slow, **THROTTLED)
    run(rig, 6 * throttled_first)
    slow.page.traffic = SLOW
    run(rig, 7)
    assert named(rig) == [(slow.url, "gpu-throttled")]
    assert sent() == ["gpu-throttled" if throttled_first else "slow-replica"]
    assert rig.open("gpu-throttled")


def test_a_load_test_names_nobody(rig):
    steady(rig, USUAL, Traffic(itl=0.06))
    rig.after_step.append(lambda: record_load_test(rig.view().row.pk, rig.now))
    run(rig, 5)
    assert named(rig) == []


def test_a_replica_with_no_metrics_is_compared_by_its_probes(rig):
    servers = rig.endpoint(url=None, replicas=[{"url": f"http://gpu-{number}:8000"} for number in range(3)])
    for server, itl_ms in zip(servers, (20, 26, 90), strict=True):
        server.has_metrics, server.probe_itl_ms = False, itl_ms
    incident = wait_for(rig, 7)
    assert named(rig) == [("http://gpu-2:8000", "unknown")]
    assert "generation probes is 90 ms" in incident.evidence[0]


def test_a_simulated_replica_is_not_named_for_warming_up_but_is_for_staying_slow(rig):
    chat = Replay(rig, replicas=2, workload=Workload(rate=1))
    server, usual = chat.servers[0], chat.servers[0].engine.settings.roofline
    run(rig, 1)
    server.restart(roofline=usual.slowed(4))
    run(rig, 3)
    server.change(roofline=usual)
    run(rig, 3)
    assert named(rig) == []
    server.change(roofline=usual.slowed(1.4))
    assert wait_for(rig, 8).replicas == [server.url]


def test_a_slower_rolling_deploy_is_sent_as_a_regression_and_a_faster_one_not_at_all(rig):
    worse, better = (Replay(rig, name, replicas=2, workload=Workload(rate=1)) for name in ("worse", "better"))
    usual = worse.servers[0].engine.settings.roofline
    run(rig, 3)
    worse.servers[0].restart(version="0.33.0", roofline=usual.slowed(3))
    better.servers[0].restart(version="0.33.0", roofline=usual.slowed(0.4))
    run(rig, 11)
    assert (named(rig), sent()) == ([(worse.servers[0].url, "different-version")], ["regression"])


DRAFTING = Traffic(acceptance=0.7)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"acceptance": 0.2}, "speculation-decay"),
        ({"hit_rate": 0.1}, "prefix-cache-decay"),
        ({"itl": 0.03}, "decode-decay"),
        ({"hit_rate": 0.1, "prompt": 3000}, None),
    ],
)
def test_a_single_replica_is_compared_with_its_start_which_outlives_history_and_gpulse(rig, change, cause):
    (server,) = steady(rig, DRAFTING)
    run(rig, 11)
    Sample.objects.all().delete()
    Block.objects.all().delete()
    rig.evaluator, rig.slow_replicas = Evaluator(), SlowReplicaFinder()
    server.page.traffic = replace(DRAFTING, **change)
    run(rig, 12 if "itl" in change else 7)
    assert named(rig) == [(server.url, cause)] * bool(cause)
    assert all(incident.fix.startswith("Restart it") for incident in rig.open("slow-replica"))


def test_rates_that_fall_at_every_replica_are_the_traffic_and_a_restart_that_cures_one_clears_it(rig):
    first, second = steady(rig, DRAFTING, DRAFTING)
    run(rig, 11)
    first.page.traffic = replace(DRAFTING, hit_rate=0.1)
    second.page.traffic = replace(DRAFTING, hit_rate=0.1, acceptance=0.2)
    run(rig, 7)
    assert named(rig) == [(second.url, "speculation-decay")]
    rig.servers[second.url] = SteadyServer(rig, first.page.traffic)
    run(rig, 6)
    assert Incident.objects.get(rule="slow-replica").closed_as == "recovered"
