"""Many incidents that open together are one page."""

from gpulse.alerts.receivers.service import save_receiver
from gpulse.alerts.receivers.spec import ReceiverSpec
from gpulse.clients.health_check import Health
from tests.support.engine_process import deploy


def nodes(rig, count, prefix="gpu", **labels):
    made = [rig.node(f"{prefix}-{number}") for number in range(count)]
    for node in made:
        node.labels = labels
    return made


def endpoints(rig, count, prefix="model", **settings):
    return [rig.endpoint(f"{prefix}-{number}", f"{prefix}-{number}.test", **settings) for number in range(count)]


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
        server.close_port()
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
    assert "8 incidents of stuck-queue" in pager.last["summary"]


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
    assert "Did not tell pagerduty that it opened, since it had resolved by then." in [one["text"] for one in timeline]
