"""Uptime counts an outage from when its impact began until requests are served again."""

import pytest

from endpoints.state.uptime import record_uptime
from gpulse.clients.health_check import Health
from gpulse.clients.platforms.base import InstancePhase, PlatformError
from tests.endpoints.test_platforms import ended, pod, snapshot

CRASH = {"exit_code": 1, "log_lines": ["torch.OutOfMemoryError: CUDA out of memory."], "was_ready": True}
CLEAN_EXIT = {"exit_code": 0, "log_lines": ["INFO:     Application shutdown complete."], "was_ready": True}


@pytest.fixture
def counted(rig, pager, as_role):
    """Returns the seconds that the API counts as down and as starting."""
    rig.after_step.append(record_uptime)
    viewer = as_role("viewer")

    def read():
        [uptime] = viewer.get("/api/v1/uptime").json()["items"]
        return uptime["down_seconds"], uptime["starting_seconds"]

    return read


def about(*seconds):
    """Within the interval between two checks."""
    return pytest.approx(seconds, abs=10)


def restart(rig, node, engine, server, **exit):
    """The new process loads for 100 s."""
    node.end(engine, **exit)
    server.close_port()
    rig.run(10)
    successor = node.launch(age=0, listening=False)
    rig.run(90)
    node.engines, server.health = [successor.model_copy(update={"listening": True})], Health.OK
    server.thaw()
    rig.run(40)


@pytest.fixture
def running(rig):
    node = rig.node()
    engine, server = node.launch(), rig.endpoint()
    server.running, server.tokens_per_second = 2, 20
    return node, engine, server


def test_a_freeze_counts_from_its_last_token(rig, counted, running):
    *_, server = running
    rig.run(40)
    server.freeze()
    rig.run(120)
    server.thaw()
    rig.run(40)
    assert counted() == about(120, 0)


def test_the_restart_that_ends_a_freeze_is_part_of_the_outage(rig, counted, running):
    rig.run(40)
    running[-1].freeze()
    rig.run(120)
    restart(rig, *running, **CLEAN_EXIT)
    assert counted() == about(220, 0)


def test_loading_after_a_crash_is_downtime(rig, counted, running):
    rig.run(40)
    restart(rig, *running, **CRASH)
    assert counted() == about(100, 0)


@pytest.mark.parametrize("exit", [CLEAN_EXIT, {"stopped_on_purpose": True}])
def test_loading_after_a_planned_restart_is_not_downtime(rig, counted, running, exit):
    rig.run(40)
    restart(rig, *running, **exit)
    assert counted() == about(10, 90)


def test_a_first_start_is_not_downtime(rig, counted):
    node, server = rig.node(), rig.endpoint()
    server.close_port()
    rig.run(10)
    node.launch(age=0, listening=False)
    rig.run(100)
    assert counted() == about(10, 90)


@pytest.mark.parametrize("has_crashed", [True, False])
def test_a_pod_that_loads_is_downtime_only_after_a_crash(rig, counted, has_crashed):
    platform = rig.endpoint(url=None, kubernetes={"selector": "app=chat"})
    platform.answer = snapshot(pod())
    rig.run(40)
    platform.answer = snapshot(
        pod("b", InstancePhase.STARTING), terminations=[ended(rig, was_ready=True)] * has_crashed
    )
    rig.run(150)
    platform.answer = snapshot(pod("b"))
    rig.run(20)
    assert counted() == (about(150, 0) if has_crashed else about(0, 150))


def test_an_outage_of_several_replicas_begins_when_too_few_are_left(rig, counted):
    first, second = rig.endpoint(url=None, replicas=["a:8000", "b:8000"])
    rig.run(20)
    first.close_port()
    rig.run(100)
    second.close_port()
    rig.run(60)
    assert counted() == about(60, 0)


def test_a_failing_url_is_downtime_while_the_platform_cannot_be_read(rig, counted):
    platform = rig.endpoint(url="http://gateway", kubernetes={"selector": "app=chat"})
    platform.answer = snapshot(pod(url=None))
    rig.run(20)
    platform.answer, rig.servers["http://gateway"].health = PlatformError("refused"), Health.FAILING
    rig.run(60)
    assert counted() == about(60, 0)
