import pytest

from gpulse.clients.generation_probe import ProbeOutcome
from gpulse.clients.health_check import Health

REPLICAS = ["gpu-1:8000", "gpu-2:8000", "gpu-3:8000"]


def test_one_lost_replica_is_degraded_and_fewer_than_min_ready_is_an_outage(rig):
    first, second, _ = rig.endpoint(replicas=REPLICAS, min_ready=2)
    rig.run(10)
    assert rig.state() == "serving"
    first.close_port()
    rig.run(60)
    assert (rig.state(), rig.ever()) == ("degraded", [("replica-down", "connection-refused")])
    second.close_port()
    rig.run(60)
    assert (rig.state(), rig.ever()[1:]) == ("down", [("endpoint-down", "too-few-replicas")])
    second.health = Health.OK
    rig.run(10)
    assert (rig.state(), rig.open("endpoint-down")) == ("degraded", [])


def test_one_hung_replica_behind_a_balancer_shows(rig):
    servers = rig.endpoint(replicas=REPLICAS)
    rig.run(10)
    servers[1].freeze()
    rig.run(90)
    [incident] = rig.open()
    assert (rig.state(), incident.rule, "gpu-2:8000" in incident.summary) == ("degraded", "stuck-queue", True)


def test_a_young_process_with_a_closed_port_is_starting_until_its_timeout(rig):
    rig.node().launch(age=0, listening=False)
    rig.endpoint(start_timeout="5m").close_port()
    rig.run(280, step=10)
    assert (rig.state(), rig.ever()) == ("starting", [])
    rig.run(70)
    assert (rig.state(), rig.ever()) == ("down", [("endpoint-down", "slow-start")])


def test_a_restart_within_a_second_of_the_last_answer_is_starting_too(rig):
    node = rig.node()
    engine, server = node.launch(), rig.endpoint()
    rig.run(15)
    node.end(engine), server.close_port(), node.launch(age=1, listening=False)
    rig.run(20)
    assert rig.state() == "starting"


def test_a_young_process_whose_port_is_open_but_out_of_reach_is_down(rig):
    rig.node().launch(age=0)
    rig.endpoint().close_port()
    rig.run(30)
    assert rig.state() == "down"


def test_an_engine_that_keeps_exiting_does_not_pass_for_starting(rig):
    node = rig.node()
    rig.endpoint().close_port()
    engine = node.launch(age=0, listening=False)
    for _ in range(4):
        rig.run(40)
        node.end(engine)
        engine = node.launch(age=0, listening=False)
    rig.run(10)
    assert (rig.state(), len(rig.open("crash-loop")), rig.open("endpoint-down")) == ("crash-looping", 1, [])


def test_a_server_that_answers_but_cannot_generate_is_down(rig):
    rig.endpoint().probe_outcome = ProbeOutcome.FAILED
    rig.run(20)
    assert rig.state() == "serving"
    rig.run(60)
    assert rig.ever() == [("endpoint-down", "generation-fails")]


def test_a_server_that_sheds_our_probe_while_tokens_flow_is_not_down(rig):
    server = rig.endpoint()
    server.probe_outcome, server.running, server.tokens_per_second = ProbeOutcome.FAILED, 8, 100
    rig.run(300)
    assert (rig.state(), rig.ever()) == ("serving", [])


@pytest.mark.parametrize("settings", [{"probe": "off"}, {"url": "https://api.runpod.ai/v2/abc/openai/v1"}])
def test_what_is_not_probed_is_unknown_and_says_why(rig, settings):
    rig.endpoint(**settings)
    rig.run(60)
    assert (rig.state(), "prob" in rig.view().row.state_reason, rig.ever()) == ("unknown", True, [])


def test_a_latency_is_not_shown_once_the_server_is_gone(rig):
    server = rig.endpoint()
    rig.run(10)
    assert rig.view().latency("ttft_ms") == 50
    server.close_port()
    rig.run(10)
    assert rig.view().latency("ttft_ms") is None
