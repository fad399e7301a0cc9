"""Who is told what: one page for one cause, and a resolution for every page."""

from datetime import UTC, datetime, timedelta

import pytest

from gpulse.alerts.matchers import MaintenanceWindow
from gpulse.alerts.models import Incident, Notification, Receiver, Severity, Silence
from gpulse.alerts.rules import RULES
from gpulse.alerts.rules.base import AlertFinding
from gpulse.clients.health_check import Health
from gpulse.core import heartbeats
from gpulse.protocol import report as schema
from tests.diagnosis.samples import FREE_MEMORY
from tests.support.rig import gpu, process


@pytest.fixture(autouse=True)
def receiver(db):
    return Receiver.objects.create(name="ops", kind="webhook")


def pages(name="ops"):
    return [
        (notification.payload["rule"], notification.kind)
        for notification in Notification.objects.filter(receiver__name=name)
    ]


def host(rig, names="abcd", node_name="gpu-1"):
    """A node with one endpoint on each card."""
    node, servers = rig.node(node_name), []
    for index, name in enumerate(names):
        engine = node.launch(port=8000 + index)
        node.gpus.append(gpu(f"{node_name}-GPU-{index}", [process(70, engine, pid=engine.pid)]))
        servers.append(rig.endpoint(name, f"{node_name}:{8000 + index}"))
    rig.run(20)
    return node, servers


def switch_off(node, servers):
    node.is_reporting = False
    for server in servers:
        server.close_port()


def switch_on(node):
    """After a reboot its engines are new ones, and are still loading."""
    node.engines = []
    for index, card in enumerate(node.gpus):
        engine = node.launch(port=8000 + index, age=0, listening=False)
        node.gpus[index] = gpu(card.uuid, [process(20, engine, pid=engine.pid)])
    node.is_reporting = True


def reopen(rig, *names):
    for name in names:
        rig.servers[rig.view(name).replicas[0].row.url].health = Health.OK


@pytest.mark.parametrize("settings", [{}, {"pending": "0s", "group_wait": "0s"}, {"pending": "3m"}])
def test_a_dead_node_is_one_page_that_lists_what_it_took_down_and_one_resolution(rig, settings):
    rig.configure(**settings)
    node, servers = host(rig)
    switch_off(node, servers)
    rig.run(300)
    assert pages() == [("node-silent", "firing")]
    payload = Notification.objects.get().payload
    assert (payload["took_down"], "a, b, c, d" in payload["summary"]) == (list("abcd"), True)
    assert {incident.parent.rule for incident in rig.open("endpoint-down")} == {"node-silent"}

    switch_on(node)
    rig.run(420, step=20)
    reopen(rig, *"abcd")
    rig.run(700, step=30)
    assert (pages(), rig.open()) == ([("node-silent", "firing"), ("node-silent", "resolved")], [])


def test_an_endpoint_that_does_not_come_back_with_its_node_gets_a_page_of_its_own(rig):
    node, servers = host(rig, "ab")
    switch_off(node, servers)
    rig.run(120)
    node.is_reporting = True
    reopen(rig, "a")
    rig.run(240, step=10)
    assert len(pages()) == 2
    rig.run(120, step=10)
    assert [
        (notification.payload["endpoint"], notification.kind) for notification in Notification.objects.all()[2:]
    ] == [("b", "firing")]


def test_a_dead_agent_does_not_hide_an_outage_that_comes_later(rig):
    node, servers = host(rig, "a")
    node.is_reporting = False
    rig.run(120)
    servers[0].close_port()
    rig.run(60)
    assert pages() == [("node-silent", "firing"), ("endpoint-down", "firing")]


def test_a_dead_node_does_not_explain_an_endpoint_that_is_also_down_elsewhere(rig):
    node, _ = host(rig, "")
    node.launch()
    servers = rig.endpoint(url=None, replicas=["gpu-1:8000", "elsewhere:8000"])
    rig.run(20)
    switch_off(node, servers)
    rig.run(200)
    assert sorted(pages()) == [("endpoint-down", "firing"), ("node-silent", "firing")]


def test_an_outage_on_a_live_node_is_not_held_back(rig):
    _, servers = host(rig, "a")
    servers[0].close_port()
    rig.seconds_until(lambda: rig.open("endpoint-down"))
    assert pages() == [("endpoint-down", "firing")]


def test_a_lost_gpu_is_one_page_for_the_engine_that_died_on_it_and_not_for_its_neighbour(rig):
    node, servers = host(rig, "ab")
    node.gpus[0] = schema.Gpu(uuid=node.gpus[0].uuid, index=0, status="lost")
    node.end(node.engines[0], was_ready=True)
    servers[0].close_port()
    rig.run(200)
    assert (pages(), Notification.objects.get().payload["took_down"]) == ([("gpu-lost", "firing")], ["a"])
    servers[1].close_port()
    rig.run(60)
    assert pages()[1:] == [("endpoint-down", "firing")]


def test_cards_that_fail_together_are_one_page(rig):
    node, servers = host(rig, "abc")
    node.gpus = [schema.Gpu(uuid=card.uuid, index=card.index, status="lost") for card in node.gpus]
    for server in servers:
        server.close_port()
    rig.run(200)
    assert (pages(), Notification.objects.get().payload["took_down"]) == ([("gpu-lost", "firing")], list("abc"))


def test_a_crash_its_loop_and_the_outage_are_one_page(rig):
    node, servers = host(rig, "a")
    servers[0].close_port()
    for _ in range(4):
        node.end(node.engines[0], log_lines=FREE_MEMORY.splitlines(), was_ready=False)
        rig.run(60)
        node.launch(age=0, listening=False)
        rig.run(10)
    assert {rule for rule, _ in rig.ever()} == {"oom-restart", "endpoint-down", "crash-loop"}
    assert pages() == [("oom-restart", "firing")]


def test_a_page_repeats_until_it_is_acknowledged_and_never_piles_up(rig):
    rig.configure(repeat_interval="2m")
    rig.endpoint().close_port()
    rig.run(400, step=20)
    assert [kind for _, kind in pages()] == ["firing"]
    Notification.objects.update(sent_at=rig.now)
    rig.run(20, step=20)
    assert [kind for _, kind in pages()] == ["firing", "repeat"]
    Notification.objects.update(sent_at=rig.now)
    Incident.objects.update(acknowledged_at=rig.now)
    rig.run(400, step=20)
    assert len(pages()) == 2


def test_what_flaps_stays_open_until_it_has_stayed_clear(rig):
    server = rig.endpoint()
    for _ in range(8):
        server.close_port()
        rig.run(60, step=10)
        reopen(rig, "chat")
        rig.run(40, step=10)
    assert [kind for _, kind in pages()] == ["firing", "resolved"] * 2 + ["firing"]
    rig.run(620, step=20)
    assert (pages()[-1], rig.open()) == (("endpoint-down", "resolved"), [])


def silence(rig, minutes, **matcher):
    ends_at = rig.now + timedelta(minutes=minutes)
    return Silence.objects.create(matcher_json=matcher, starts_at=rig.now, ends_at=ends_at, created_by="deploy")


def test_a_silence_holds_a_page_back_only_for_what_it_matches_and_only_until_it_ends(rig):
    silence(rig, 3, labels={"team": "sea*"})
    rig.endpoint("a", "a", labels={"team": "search"}).close_port()
    rig.endpoint("b", "b", labels={"team": "ads"}).close_port()
    rig.run(120, step=10)
    assert [notification.payload["endpoint"] for notification in Notification.objects.all()] == ["b"]
    rig.run(80, step=10)
    assert [notification.payload["endpoint"] for notification in Notification.objects.all()] == ["b", "a"]
    kinds = [moment.kind for moment in Incident.objects.get(endpoint="a").timeline_entries.all()]
    assert kinds == ["opened", "silenced", "unsilenced"]


def test_what_was_sent_as_firing_is_sent_as_resolved_though_silenced_and_what_was_not_is_not(rig, receiver):
    told, untold = rig.endpoint("a", "a"), rig.endpoint("b", "b")
    told.close_port()
    rig.run(60)
    silence(rig, 60)
    Receiver.objects.update(labels={"team": "another"})
    untold.close_port()
    rig.run(60)
    reopen(rig, "a", "b")
    rig.run(20)
    assert [(notification.payload["endpoint"], notification.kind) for notification in Notification.objects.all()] == [
        ("a", "firing"),
        ("a", "resolved"),
    ]


def test_silencing_a_node_covers_what_runs_on_it(rig):
    node, servers = host(rig)
    silence(rig, 60, node="gpu-1")
    switch_off(node, servers)
    rig.run(200, step=10)
    assert (len(rig.open()), pages()) == (5, [])


def test_silencing_one_rule_does_not_cover_the_outage_that_comes_with_it(rig):
    node, servers = host(rig, "a")
    silence(rig, 60, rule="node-silent")
    switch_off(node, servers)
    rig.run(200, step=10)
    assert pages() == [("endpoint-down", "firing")]


def test_a_team_hears_of_the_dead_node_that_took_its_endpoint_down(rig):
    for name in ("a", "z"):
        Receiver.objects.create(name=name, kind="webhook", labels={"endpoint": name})
    switch_off(*host(rig, "ab"))
    rig.run(200, step=10)
    assert (pages("a"), pages("z")) == ([("node-silent", "firing")], [])


@pytest.mark.parametrize(
    ("moment", "is_open"),
    [
        ("2026-03-28T22:29", False),
        ("2026-03-28T22:30", True),
        ("2026-03-29T02:29", True),  # past midnight, and past the change of clocks
        ("2026-03-29T02:30", False),
        ("2026-03-29T22:30", False),
        ("2026-04-04T21:30", True),
    ],
)
def test_a_maintenance_window_follows_its_own_time_zone(moment, is_open):
    window = MaintenanceWindow(name="patching", days="Sat", start="23:30", duration="4h", timezone="Europe/Berlin")
    assert bool(window.ends_at(datetime.fromisoformat(moment).replace(tzinfo=UTC))) == is_open


def test_a_maintenance_window_silences(rig):
    rig.configure(maintenance=[{"name": "now", "start": f"{rig.now:%H:%M}", "duration": "4m", "endpoint": "chat"}])
    rig.endpoint().close_port()
    rig.run(120, step=10)
    assert pages() == []
    rig.run(130, step=10)
    assert pages() == [("endpoint-down", "firing")]


def test_receivers_are_chosen_by_severity_and_by_the_labels_of_endpoint_and_node(rig):
    for name, route in {"pager": {"min_severity": "critical"}, "eu": {"labels": {"site": "eu"}}}.items():
        Receiver.objects.create(name=name, kind="webhook", **route)
    node = rig.node()
    node.report = lambda report=node.report, **fields: report(labels={"site": "eu"}, **fields)
    node.gpus = [gpu(processes=[process(79, node.launch(0.99))])]
    rig.endpoint("far", "far").close_port()
    rig.run(60)
    assert (pages("pager"), pages("eu")) == ([("endpoint-down", "firing")], [("memory-mismatch", "firing")])
    Receiver.objects.create(name="late", kind="webhook")
    rig.run(5)
    assert len(pages("late")) == len(pages()) == 2


def test_a_rule_is_tuned_for_the_fleet_and_by_label(rig):
    overrides = [{"labels": {"tier": "dev"}, "enabled": False}, {"labels": {"endpoint": "c"}, "pending": "5m"}]
    rig.configure(rules={"endpoint-down": {"severity": "Warning", "overrides": overrides}})
    for name, tier in (("a", "prod"), ("b", "dev"), ("c", "prod")):
        rig.endpoint(name, name, labels={"tier": tier}).close_port()
    rig.run(120, step=10)
    assert [(incident.endpoint, incident.severity) for incident in rig.open()] == [("a", "warning")]
    rig.configure(rules={"endpoint-down": "off"})
    rig.run(5)
    assert (rig.open(), Incident.objects.get().closed_as) == ([], "rule-disabled")


def test_a_replayed_crash_is_recorded_and_pages_nobody_until_it_happens_again(rig):
    node = rig.node()
    engine = node.launch()
    node.engines = []
    old = schema.EngineExitEvent(id="old", at=rig.now.timestamp() - 400, engine=engine, cgroup_oom_kills=1)
    node.events.append(old)
    rig.run(20)
    assert (rig.ever(), pages()) == ([("oom-restart", "host-oom-kill")], [])
    node.events.append(old.model_copy(update={"id": "new", "at": rig.now.timestamp()}))
    rig.run(20)
    assert pages() == [("oom-restart", "firing")]


def test_after_our_own_outage_nothing_counts_as_having_lasted_through_it(rig):
    node, _ = host(rig, "")
    node.gpus = [gpu(processes=[process(79, node.launch(0.99))])]
    rig.run(15)
    heartbeats.beat(heartbeats.EVALUATION, rig.now)
    rig.now += timedelta(hours=2)
    rig.run(5)
    assert rig.ever() == []


def test_a_finding_that_cannot_be_stored_holds_up_no_other_rules(rig, monkeypatch):
    unstorable = AlertFinding("odd", Severity.CRITICAL, "", [], "", figures={"figure": object()})
    monkeypatch.setattr(RULES[1], "evaluate", lambda facts: {"subject": unstorable})
    rig.endpoint().close_port()
    rig.run(60, step=20)
    assert pages() == [("endpoint-down", "firing")]
