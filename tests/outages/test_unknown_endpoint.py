"""What was watched and can no longer be judged is an incident."""

from datetime import timedelta

import pytest

from gpulse.clients.health_check import Health, HealthCheck
from gpulse.clients.http import Fault
from gpulse.clients.platforms.base import PlatformError
from tests.endpoints.test_platforms import pod, snapshot

NO_RESOLVER = HealthCheck(health=Health.OFFLINE, fault=Fault.OFFLINE, detail="the name server does not answer")
NOT_FOUND = HealthCheck(health=Health.UNCLEAR, detail="/health answered 404")
PAGED = [("endpoint-unknown", "open")]


def answer(server, check):
    server.check = lambda: check
    server.probe_outcome = "refused"


@pytest.mark.parametrize(("check", "cause"), [(NO_RESOLVER, "no-route"), (NOT_FOUND, "health-unclear")])
def test_an_endpoint_that_can_no_longer_be_judged_pages_and_resolves_when_it_can(rig, pager, as_role, check, cause):
    server = rig.endpoint()
    rig.run(20)
    answer(server, check)
    rig.run(120)
    assert (pager.heard(), pager.last["severity"], pager.last["cause"]) == (PAGED, "critical", cause)
    assert as_role("viewer").get("/api/v1/status").json()["verdict"] == "unwell"
    del server.check
    rig.run(40)
    assert pager.heard() == [*PAGED, ("endpoint-unknown", "resolved")]


def test_a_gateway_whose_name_stops_resolving_pages_although_its_replicas_serve(rig, pager):
    rig.endpoint(url="http://gateway", replicas=["a:8000", "b:8000"])
    rig.run(20)
    answer(rig.servers["http://gateway"], NO_RESOLVER)
    rig.run(120)
    assert (rig.state(), pager.heard(), pager.last["severity"]) == ("unknown", PAGED, "critical")


def test_one_replica_that_can_no_longer_be_judged_is_a_warning(rig, pager):
    _, second = rig.endpoint(url=None, replicas=["a:8000", "b:8000"])
    rig.run(20)
    answer(second, NO_RESOLVER)
    rig.run(120)
    assert (pager.heard(), pager.last["severity"], "b:8000" in pager.last["summary"]) == (PAGED, "warning", True)


def test_a_pod_without_metrics_that_can_no_longer_be_judged_is_not_taken_at_its_platforms_word(rig, pager):
    server = rig.endpoint(url="http://a:8000")
    server.has_metrics = False
    rig.endpoint(url=None, kubernetes={"selector": "app=chat"}).answer = snapshot(pod())
    rig.run(20)
    answer(server, NOT_FOUND)
    rig.run(120)
    assert pager.heard() == PAGED


def test_probes_that_stop_running_page(rig, pager, monkeypatch):
    rig.endpoint()
    rig.run(20)
    monkeypatch.setattr(rig, "_probe", lambda: None)
    rig.run(130, step=5)
    assert (pager.heard(), pager.last["cause"]) == (PAGED, "not-checked")


def test_an_endpoint_that_alternates_between_down_and_unknown_pages_once(rig, pager):
    server = rig.endpoint()
    rig.run(20)
    for _ in range(6):
        answer(server, HealthCheck(health=Health.UNREACHABLE, fault=Fault.NO_SUCH_HOST, detail="no such name"))
        rig.run(10)
        answer(server, NO_RESOLVER)
        rig.run(10)
    assert pager.heard() == [("endpoint-down", "open")]


def test_what_was_never_judged_pages_nobody(rig, pager):
    answer(rig.endpoint("wrong-path", "http://a:8000"), NOT_FOUND)
    rig.endpoint("not-probed", "http://b:8000", probe="off")
    rig.endpoint("wrong-token", None, kubernetes={"selector": "app=chat"}).answer = PlatformError("refused")
    rig.run(180)
    assert pager.heard() == []


def test_turning_probes_off_pages_nobody(rig, pager):
    rig.endpoint()
    rig.run(20)
    rig.endpoint(probe="off")
    rig.run(180)
    assert pager.heard() == []


def test_a_restart_of_gpulse_pages_nobody_while_its_first_checks_are_slow(rig, pager, monkeypatch):
    rig.endpoint()
    rig.endpoint("pods", None, kubernetes={"selector": "app=chat"}).answer = snapshot(pod())
    rig.run(20)
    rig.now += timedelta(hours=1)
    with monkeypatch.context() as patch:
        patch.setattr(rig, "_probe", lambda: None)
        rig.run(40)
    rig.run(60)
    assert pager.heard() == []
