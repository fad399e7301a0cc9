"""Replicas that die while others still serve."""

import pytest

from gpulse.clients.generation_probe import ProbeOutcome
from gpulse.clients.health_check import Health, HealthCheck
from tests.endpoints.test_platforms import pod, snapshot

REPLICAS = ["a:8000", "b:8000", "c:8000"]
PAGED = [("replica-down", "open")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"health": Health.UNREACHABLE}, "connection-refused"),
        ({"health": Health.FAILING}, "unhealthy"),
        ({"probe_outcome": ProbeOutcome.FAILED}, "generation-fails"),
    ],
)
@pytest.mark.parametrize("source", [{"replicas": REPLICAS}, {"kubernetes": {"selector": "app=chat"}}])
def test_two_of_three_replicas_that_die_page_and_resolve_when_both_are_back(rig, pager, source, change, cause):
    rig.endpoint(url=None, **source)
    for platform in rig.platforms.values():
        platform.answer = snapshot(*map(pod, "abc"))
    rig.run(20)
    dying = [rig.servers[f"http://{name}:8000"] for name in "bc"]
    for server in dying:
        vars(server).update(change)
    rig.run(120)
    assert (pager.heard(), pager.last["cause"], "2 of 3" in pager.last["summary"]) == (PAGED, cause, True)
    for server in dying:
        assert pager.heard() == PAGED
        server.health, server.probe_outcome = Health.OK, ProbeOutcome.ANSWERED
        rig.run(60)
    assert pager.heard() == [*PAGED, ("replica-down", "resolved")]


@pytest.mark.parametrize("health", [Health.LOADING, Health.UNCLEAR])
def test_the_death_of_the_only_replica_known_to_serve_is_critical(rig, pager, health):
    serving, other = rig.endpoint(url=None, replicas=REPLICAS[:2])
    other.check = lambda: HealthCheck(health=health)
    rig.run(20)
    serving.close_port()
    rig.run(120)
    assert (pager.heard(), pager.last["severity"]) == (PAGED, "critical")


def test_a_dead_replica_that_is_only_loading_has_not_recovered(rig, pager):
    _, second, _ = rig.endpoint(url=None, replicas=REPLICAS)
    rig.run(20)
    second.close_port()
    rig.run(60)
    second.health = Health.LOADING
    rig.run(60)
    assert pager.heard() == PAGED


def test_the_death_of_every_replica_is_one_page(rig, pager):
    servers = rig.endpoint(url=None, replicas=REPLICAS)
    rig.run(20)
    for server in servers:
        server.close_port()
    rig.run(120)
    assert pager.heard() == [("endpoint-down", "open")]
