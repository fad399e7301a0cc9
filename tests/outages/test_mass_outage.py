"""Many incidents that open together are one page."""

import pytest

from gpulse.alerts.receivers.service import save_receiver
from gpulse.alerts.receivers.spec import ReceiverSpec
from gpulse.clients.health_check import Health, HealthCheck
from gpulse.clients.http import Fault
from tests.support.engine_process import OOM_LOG, deploy


def nodes(rig, count, prefix="gpu", **labels):
    made = [rig.node(f"{prefix}-{number}") for number in range(count)]
    for node in made:
        node.labels = labels
    return made


def endpoints(rig, count, prefix="model", **settings):
    return [rig.endpoint(f"{prefix}-{number}", f"{prefix}-{number}.test", **settings) for number in range(count)]


def time_out(server):
    server.check = lambda: HealthCheck(health=Health.UNREACHABLE, fault=Fault.TIMEOUT, detail="no response")


@pytest.fixture
def engines(rig, pager):
    """Five serving endpoints, each on a node of its own."""
    made = [deploy(rig, f"model-{number}", node) for number, node in enumerate(nodes(rig, 5))]
    rig.run(40, step=10)
    return made


def lose_power(rig, engines):
    for engine in engines:
        engine.node.is_reporting = False
        engine.exit(is_reported=False)
    rig.run(200, step=10)


def actions(events):
    return [event["event_action"] for event in events]


def test_a_rack_that_falls_silent_is_one_trigger_that_names_the_rack_and_one_resolve(rig, pagerduty):
    lost, _ = nodes(rig, 30, rack="b7", site="eu"), nodes(rig, 10, "other", rack="a1", site="eu")
    rig.run(20, step=10)
    for part in (lost[:2], lost[2:]):  # their reports were due at different times
        for node in part:
            node.is_reporting = False
        rig.run(10, step=10)
    rig.run(100)
    (trigger,) = pagerduty()
    assert "30 nodes are not reporting. They share rack=b7" in trigger["payload"]["summary"]
    for node in lost:
        node.is_reporting = True
    rig.run(40)
    assert actions(pagerduty()) == ["trigger", "resolve"]


def test_losing_everything_is_one_page_that_suspects_our_own_network(rig, pager, pagerduty):
    engines = [deploy(rig, node.name, node) for node in nodes(rig, 6)]
    unlinked = endpoints(rig, 12)
    rig.run(40)
    for engine in engines:
        engine.node.is_reporting = False
    for server in (*unlinked, *(engine.server for engine in engines)):
        time_out(server)
    rig.run(120)
    assert (pager.heard(), actions(pagerduty())) == ([("mass-outage", "open")], ["trigger"])
    assert (pager.last["cause"], len(pager.last["took_down"])) == ("gpulse-network", 18)
    assert "every node and endpoint that gpulse watches, so suspect gpulse's own network" in pager.last["summary"]


def test_engines_that_freeze_together_are_one_page(rig, pager):
    engines = [deploy(rig, f"model-{number}") for number in range(8)]
    rig.run(40)
    for engine in engines:
        engine.freeze()
    rig.run(120)
    assert pager.heard() == [("mass-outage", "open")]
    assert "8 engines are stuck: the engine stopped making progress, on " in pager.last["summary"]


def test_a_few_outages_are_sent_one_by_one(rig, pager):
    for server in endpoints(rig, 4):
        server.close_port()
    rig.run(60)
    assert pager.heard() == [("endpoint-down", "open")] * 4


def test_what_outlasts_the_rest_is_sent_for_itself_and_not_called_recovered(rig, pager):
    servers = endpoints(rig, 6)
    rig.run(20)
    for server in servers:
        server.close_port()
    rig.run(120)
    for server in servers[1:]:
        server.health = Health.OK
    rig.run(180)
    assert pager.heard() == [("mass-outage", "open"), ("mass-outage", "resolved"), ("endpoint-down", "open")]
    assert (pager.pages[1].incident["closed_as"], pager.last["endpoint"]) == ("superseded", "model-0")


def test_an_outage_that_comes_after_the_group_was_sent_is_not_hidden_by_it(rig, pager):
    *early, soon, late = endpoints(rig, 7)
    for server in early:
        server.close_port()
    rig.run(60)
    soon.close_port()
    rig.run(120)
    assert (pager.last["notification_kind"], "model-5" in pager.last["took_down"]) == ("changed", True)
    late.close_port()
    rig.run(60)
    assert (pager.last["rule"], pager.last["endpoint"]) == ("endpoint-down", "model-6")


def test_the_group_goes_to_each_receiver_that_one_of_its_members_would_reach(rig, pager):
    for team in ("search", "ads"):
        pager.server.routes[f"/{team}"] = ""
        save_receiver(ReceiverSpec(name=team, webhook=f"{pager.server.url}/{team}", labels={"team": team}))
    for server in (*endpoints(rig, 5), *endpoints(rig, 1, "search", labels={"team": "search"})):
        server.close_port()
    rig.run(120)
    assert sorted(pager.server.paths) == ["/hook", "/search"]


def test_a_silence_of_the_group_rule_does_not_hide_its_members(rig, pager, operator):
    wanted = {"rule": "mass-outage", "duration": "1h"}
    assert operator.post("/api/v1/silences", wanted, content_type="application/json").status_code == 201
    for server in endpoints(rig, 5):
        server.close_port()
    rig.run(120)
    assert pager.heard() == [("endpoint-down", "open")] * 5


def test_no_trigger_is_sent_for_an_incident_that_resolved_while_its_delivery_waited(rig, pager, pagerduty, operator):
    pager.server.routes["/pagerduty"] = (503, "")
    engine = deploy(rig)
    rig.run(20)
    engine.restart(rig, loading=60)
    rig.run(40)
    pager.server.routes["/pagerduty"], failed = (202, ""), len(pagerduty())
    rig.run(120)
    assert actions(pagerduty()[failed:]) == ["resolve"]
    timeline = operator.get(f"/api/v1/incidents/{pager.last['id']}/timeline").json()["items"]
    assert "Did not tell pagerduty that it opened, since it had resolved by then." in [
        entry["text"] for entry in timeline
    ]


def test_the_group_stays_open_until_the_endpoints_of_returned_nodes_serve(rig, pager, engines, operator):
    lose_power(rig, engines)
    for engine in engines:
        engine.node.is_reporting = True
        engine.start()
    rig.run(400, step=20)
    assert pager.heard() == [("mass-outage", "open")]
    overview = operator.get("/").text
    assert "Not serving yet: model-0" in overview
    assert "nodes are not reporting" not in overview
    for engine in engines:
        engine.serve()
    rig.run(60, step=10)
    assert pager.heard() == [("mass-outage", "open"), ("mass-outage", "resolved")]
    assert (pager.last["closed_as"], pager.last["impact_seconds"]) == ("recovered", pytest.approx(610, abs=30))
    assert "5 nodes are not reporting" in pager.last["summary"]


@pytest.mark.parametrize("apart", [0, 20])
def test_engines_that_do_not_return_with_their_nodes_are_one_page_and_no_recovery(rig, pager, engines, apart):
    lose_power(rig, engines)
    for engine in engines:
        engine.node.is_reporting = True
        rig.run(apart, step=10)
    rig.run(240, step=20)
    assert pager.heard() == [("mass-outage", "open")]
    rig.run(120, step=10)
    closed, opened = sorted((page.incident for page in pager.pages[1:]), key=lambda incident: incident["id"])
    assert (closed["closed_as"], "Not serving yet: model-0" in closed["resolution"]) == ("superseded", True)
    assert (opened["state"], opened["cause"]) == ("open", "common-cause")
    assert "5 endpoints are down" in opened["summary"]


def test_the_summary_counts_only_the_nodes_that_have_not_returned(rig, pager, operator):
    lost = nodes(rig, 8)
    rig.run(20, step=10)
    for node in lost:
        node.is_reporting = False
    rig.run(120, step=10)
    for node in lost[:2]:
        node.is_reporting = True
    rig.run(30, step=10)
    assert "6 nodes are not reporting" in operator.get("/").text
    assert pager.heard() == [("mass-outage", "open")]


def test_our_own_network_is_not_suspected_while_the_endpoints_serve(rig, pager, engines):
    for engine in engines:
        engine.node.is_reporting = False
    rig.run(140, step=10)
    assert (pager.last["rule"], pager.last["cause"]) == ("mass-outage", "common-cause")


def test_our_own_network_is_not_suspected_while_the_nodes_report(rig, pager, engines):
    for engine in engines:
        time_out(engine.server)
    rig.run(140, step=10)
    assert (pager.last["rule"], pager.last["cause"]) == ("mass-outage", "common-cause")


@pytest.mark.parametrize(
    ("fail", "cause"), [(time_out, "gpulse-network"), (lambda server: server.close_port(), "common-cause")]
)
def test_our_own_network_is_suspected_for_timeouts_but_not_for_refused_connections(rig, pager, fail, cause):
    servers = endpoints(rig, 5)
    rig.run(20, step=10)
    for server in servers:
        fail(server)
    rig.run(140, step=10)
    assert (pager.last["rule"], pager.last["cause"]) == ("mass-outage", cause)


def test_one_more_crash_after_a_mass_outage_is_one_page(rig, pager, engines):
    for engine in engines:
        engine.exit(OOM_LOG)
        engine.start()
    rig.run(60)
    for engine in engines:
        engine.serve()
    rig.run(120, step=10)
    before = len(pager.pages)
    engines[0].exit(OOM_LOG)
    rig.run(120, step=10)
    assert pager.heard()[before:] == [("oom-restart", "open")]
    engines[0].start()
    engines[0].serve()
    rig.run(60, step=10)
    engines[0].exit()
    rig.run(120, step=10)
    assert [page.incident["took_down"] for page in pager.pages[before:]] == [["model-0"]] * 2


def test_a_group_whose_members_rule_is_turned_off_says_so(rig, pager):
    for server in endpoints(rig, 5):
        server.close_port()
    rig.run(100, step=10)
    rig.configure(rules={"endpoint-down": "off"})
    rig.run(40, step=10)
    assert pager.last["closed_as"] == "rule-disabled"
    assert "The rule endpoint-down was turned off." in pager.last["resolution"]
