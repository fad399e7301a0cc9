"""An endpoint is judged by its gateway and its last known replicas while its platform cannot be read."""

import pytest

from gpulse.clients.health_check import Health
from gpulse.clients.platforms.base import InstancePhase, PlatformError
from tests.endpoints.test_platforms import NO_GPU, pod, snapshot
from tests.support.runpod import HEALTH, FakeRunPod

GATEWAY = "http://gateway"
KUBERNETES, RAY = {"kubernetes": {"selector": "app=chat"}}, {"ray_serve": {"dashboard_url": "http://head:8265"}}
UNREADABLE = PlatformError("the platform refuses the token (status 401)")


def served_by(rig, *pods, url=GATEWAY, settings=KUBERNETES, **fields):
    platform = rig.endpoint(url=url, **settings)
    platform.answer = snapshot(*pods, **fields)
    rig.run(20)
    return platform


@pytest.mark.parametrize("settings", [KUBERNETES, RAY])
def test_a_failing_url_pages_as_down_although_the_platform_cannot_be_read(rig, pager, as_role, settings):
    platform = served_by(rig, pod(url=None), settings=settings)
    platform.answer, rig.servers[GATEWAY].health = UNREADABLE, Health.FAILING
    rig.run(120)
    status = as_role("viewer").get("/api/v1/status").json()
    assert (pager.heard(), rig.state(), status["verdict"]) == ([("endpoint-down", "open")], "down", "unwell")
    assert "refuses the token" in pager.last["summary"]


def test_a_failing_url_pages_although_the_platform_was_never_read(rig, pager):
    rig.endpoint(url=GATEWAY, **RAY).answer = UNREADABLE
    rig.servers[GATEWAY].health = Health.FAILING
    rig.run(120)
    assert pager.heard() == [("endpoint-down", "open")]


def test_last_known_replicas_that_die_page_as_down(rig, pager):
    served_by(rig, pod(), url=None).answer = UNREADABLE
    rig.servers["http://a:8000"].close_port()
    rig.run(120)
    assert pager.heard() == [("endpoint-down", "open")]


def test_a_last_known_replica_that_freezes_pages_as_stuck(rig, pager):
    served_by(rig, pod(), url=None).answer = UNREADABLE
    rig.servers["http://a:8000"].freeze()
    rig.run(120)
    assert ("stuck-queue", "open") in pager.heard()


def test_an_endpoint_that_still_serves_gives_a_warning_until_its_platform_is_back(rig, pager):
    platform = served_by(rig, pod())
    readable, platform.answer = platform.answer, UNREADABLE
    rig.run(120)
    assert (rig.state(), pager.last["severity"], pager.last["cause"]) == ("serving", "warning", "platform-unreadable")
    platform.answer = readable
    rig.run(40)
    assert pager.heard() == [("endpoint-unknown", "open"), ("endpoint-unknown", "resolved")]


def test_replicas_that_were_replaced_unseen_are_no_outage_while_the_gateway_generates(rig, pager):
    served_by(rig, pod()).answer = UNREADABLE
    rig.servers["http://a:8000"].close_port()
    rig.run(120)
    assert (rig.state(), {page.incident["severity"] for page in pager.pages}) == ("serving", {"warning"})


def test_an_endpoint_that_was_scaled_to_zero_is_not_woken_and_is_unknown(rig, pager):
    served_by(rig, desired=0, scales_to_zero=True).answer = UNREADABLE
    rig.run(120)
    assert rig.view().gateway.observation.checked_at is None
    assert (pager.heard(), pager.last["severity"]) == ([("endpoint-unknown", "open")], "critical")


def test_a_gateway_that_only_says_it_is_alive_resolves_no_outage(rig, pager):
    platform = served_by(rig, pod(phase=InstancePhase.BLOCKED, trouble=NO_GPU))
    rig.servers[GATEWAY].has_metrics, rig.servers[GATEWAY].identity.engine = False, "litellm"
    rig.run(120)
    platform.answer = UNREADABLE
    rig.run(120)
    assert (rig.state(), pager.heard()) == ("unknown", [("endpoint-down", "open")])


@pytest.mark.parametrize("phase", [InstancePhase.BLOCKED, InstancePhase.CRASH_LOOPING])
@pytest.mark.parametrize("settings", [KUBERNETES, RAY])
def test_a_lost_replica_is_not_reported_as_recovered_while_the_platform_cannot_be_read(rig, pager, phase, settings):
    platform = served_by(rig, pod(), pod("b", phase, trouble=NO_GPU), settings=settings)
    rig.run(120)
    platform.answer = UNREADABLE
    rig.run(80)
    assert [state for _, state in pager.heard()] == ["open", "open"]


def test_runpod_that_refuses_the_key_pages_and_no_worker_is_woken(rig, pager, cleanup):
    runpod = cleanup(FakeRunPod())
    runpod.watch(rig)
    rig.run(20)
    runpod.routes[HEALTH] = (401, {})
    rig.run(120)
    assert (pager.heard(), pager.last["severity"]) == ([("endpoint-unknown", "open")], "critical")
    assert {request.method for request in runpod.requests} == {"GET"}
