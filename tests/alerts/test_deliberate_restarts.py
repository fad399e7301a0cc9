import pytest

from gpulse.alerts.models import Notification, Receiver
from gpulse.clients.health_check import Health
from tests.diagnosis.samples import STATS
from tests.support.rig import gpu

CLEAN = ["INFO:     Shutting down", "INFO:     Application shutdown complete."]


@pytest.fixture
def node(rig):
    Receiver.objects.create(name="ops", kind="webhook")
    node = rig.node()
    node.gpus = [gpu()]
    node.launch(image="vllm:1")
    rig.endpoint()
    rig.run(20, 10)
    return node


def restart(rig, node, successor=None, **evidence):
    server = rig.servers["http://gpu-1:8000"]
    node.end(node.engines[0], was_ready=True, **evidence), server.close_port()
    rig.run(20, 10)
    node.launch(**{"age": 0, "listening": False, "image": "vllm:1"} | (successor or {}))
    rig.run(20, 10)
    assert rig.state() == "starting"
    server.health, server.tokens = Health.OK, 0
    rig.run(20, 10)


def seen(rig):
    return [(incident.rule, incident.cause, incident.severity) for incident in rig.open()], Notification.objects.count()


@pytest.mark.parametrize("successor", [{"utilization": 0.8}, {"image": "vllm:2"}, {"version": "0.33.0"}])
def test_a_restart_with_a_change_is_recorded_and_not_sent(rig, node, successor):
    restart(rig, node, successor)
    assert seen(rig) == ([("engine-restart", "deliberate", "info")], 0)


def test_clean_shutdowns_make_no_crash_loop_however_many(rig, node):
    for _ in range(4):
        restart(rig, node, log_lines=["ValueError: a bad request", STATS, *CLEAN], exit_code=0)
    assert seen(rig) == ([("engine-restart", "deliberate", "info")], 0)


@pytest.mark.parametrize(
    ("successor", "evidence"),
    [({}, {}), ({}, {"log_lines": ["EngineDeadError", *CLEAN]}), ({"image": "vllm:2"}, {"exit_code": 139})],
)
def test_an_unexplained_exit_or_one_with_an_error_is_sent(rig, node, successor, evidence):
    restart(rig, node, successor, **evidence)
    assert Notification.objects.get().payload["rule"] == "engine-restart"


def test_a_later_deploy_does_not_excuse_an_unexplained_exit(rig, node):
    restart(rig, node)
    restart(rig, node, log_lines=CLEAN)
    assert seen(rig) == ([("engine-restart", "unknown", "warning")], 1)


def test_an_exit_that_nothing_follows_becomes_a_warning(rig, node):
    node.end(node.launch(port=9000, model="org/other"))
    rig.run(60, 30)
    assert Notification.objects.count() == 0
    rig.run(60, 30)
    assert seen(rig) == ([("engine-restart", "unknown", "warning")], 1)


@pytest.mark.parametrize(("version", "severity"), [("0.33.0", "info"), ("0.32.0", "warning")])
def test_with_no_agent_the_version_that_it_serves_tells_an_upgrade(rig, version, severity):
    server = rig.endpoint()
    server.tokens = 1000
    rig.run(20, 10)
    server.tokens, server.identity = 0, server.identity.model_copy(update={"version": version})
    rig.run(20, 10)
    assert [incident.severity for incident in rig.open()] == [severity]
