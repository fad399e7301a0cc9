from pathlib import Path

import pytest
from django.db import IntegrityError

from endpoints.models import Endpoint
from endpoints.tasks import EndpointStateJob
from gpulse.alerts.models import Incident, Notification
from gpulse.alerts.notifications import notify
from gpulse.alerts.receivers.service import save_receiver
from gpulse.alerts.receivers.spec import ReceiverSpec
from gpulse.alerts.rules import RULES
from gpulse.alerts.rules.base import RuleContext, thresholds_of
from gpulse.alerts.settings import AlertSettings
from gpulse.clients.platforms.base import PlatformError, PlatformSnapshot, QueueCounts
from gpulse.core.models import Role
from tests.support.rig import gpu, process

SERVERLESS = {"endpoint_id": "a", "price_per_hour": 1, "daily_spend_limit": 1}


def news():
    return [(item.payload["state"], item.payload["cause"]) for item in Notification.objects.all()]


@pytest.fixture
def receiver(db):
    save_receiver(ReceiverSpec(name="ops", webhook="http://receiver.invalid/hook"))


def test_every_rule_reads_only_the_facts_it_is_given(rig, django_assert_num_queries):
    node = rig.node()
    node.gpus = [gpu(processes=[process(79, node.launch(0.99))]), gpu("GPU-1", status="lost")]
    rig.endpoint().freeze()
    rig.endpoint("pods", url=None, kubernetes={"selector": "app=a"}).answer = PlatformError("it is away")
    rig.endpoint("jobs", url=None, runpod=SERVERLESS).answer = PlatformSnapshot(
        queue=QueueCounts(waiting=0, running=0), form="runpod"
    )
    rig.run(100)
    snapshot, statuses = EndpointStateJob().run(rig.now)
    facts = RuleContext(snapshot, AlertSettings(), statuses=statuses)
    for rule in RULES:
        with django_assert_num_queries(0, info=rule.name):
            assert all(isinstance(subject, str) for subject in rule.evaluate(facts))


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_every_rule_has_a_runbook_entry(rule):
    runbook = (Path(__file__).parents[2] / "docs" / "runbook.md").read_text()
    assert f"\n### {rule.name}\n" in runbook
    assert all(f"`{name}`" in runbook for name in thresholds_of(rule))


def test_opening_a_new_cause_and_resolving_are_news_but_moving_figures_are_not(rig, receiver):
    node = rig.node()
    own = process(60, node.launch(0.96))
    for neighbour_gib in (0, 12, 14):
        node.gpus = [gpu(processes=[own, process(neighbour_gib, pid=7)])]
        rig.run(40)
    assert Incident.objects.get().figures["others_gib"] == 14
    node.is_reporting = False
    node.row.delete()
    rig.run(10)
    assert news() == [("open", "low-headroom"), ("open", "will-not-restart"), ("resolved", "will-not-restart")]


def test_an_incident_is_not_stored_without_its_notification(rig, receiver, monkeypatch):
    monkeypatch.setattr(notify, "_enqueue", lambda *arguments: 1 / 0)
    rig.endpoint().close_port()
    rig.run(60)
    assert rig.ever() == []


def test_a_pass_that_can_store_nothing_fails_so_that_the_watchdog_notices(rig, monkeypatch):
    monkeypatch.setattr("gpulse.alerts.evaluation.evaluate.notify", lambda *arguments: 1 / 0)
    with pytest.raises(RuntimeError, match="could be stored"):
        rig.run(5)


def test_one_broken_rule_does_not_silence_the_others(rig, monkeypatch):
    monkeypatch.setattr(RULES[0], "evaluate", lambda facts: 1 / 0)
    rig.endpoint().close_port()
    rig.run(60)
    assert rig.ever() == [("endpoint-down", "connection-refused")]


def test_the_database_itself_allows_one_open_incident_a_subject(rig):
    rig.endpoint().close_port()
    rig.run(60)
    twin = Incident.objects.get()
    twin.pk = None
    with pytest.raises(IntegrityError):
        twin.save()


def test_removing_the_subject_resolves_it_and_the_record_stays_whole(rig, as_role):
    rig.endpoint().close_port()
    rig.run(60)
    Endpoint.objects.all().delete()
    rig.run(5)
    viewer = as_role(Role.VIEWER)
    assert viewer.get("/api/v1/incidents?state=open").json() == {"items": [], "count": 0}
    [item] = viewer.get("/api/v1/incidents").json()["items"]
    assert {"rule": "endpoint-down", "state": "resolved", "endpoint": "chat", "node": None}.items() <= item.items()
    assert all(
        item[field] for field in ("id", "cause", "severity", "opened_at", "resolved_at", "summary", "evidence", "fix")
    )
