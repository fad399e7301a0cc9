"""PagerDuty alerts nobody for a trigger whose key it holds open, so an incident that gets worse needs a new key."""

from datetime import timedelta

import pytest

from gpulse.alerts.models import Incident, Notification, Receiver
from gpulse.alerts.notifications.after_restore import held_alerts, settle_after_restore
from gpulse.alerts.receivers.service import remove_receiver
from tests.support.engine_process import CLEAN_LOG, OOM_LOG, EngineProcess, deploy


class Alerts:
    """What PagerDuty makes of the events that it has been sent."""

    def __init__(self, events):
        self.opened, self.open = 0, set()
        for event in events():
            if event["event_action"] == "resolve":
                self.open.discard(event["dedup_key"])
            elif event["dedup_key"] not in self.open:
                self.opened += 1
                self.open.add(event["dedup_key"])


@pytest.fixture
def crashed(rig, chat, pagerduty):
    """An engine that serves again, while the incident of its crash is still open."""
    chat.restart(rig, OOM_LOG)
    rig.run(70)
    assert Alerts(pagerduty).opened == 1
    return chat


def relapse(rig, engine):
    engine.restart(rig, OOM_LOG, loading=110)
    rig.run(30)


def test_a_relapse_alerts_again_and_the_resolution_closes_both_alerts(rig, crashed, pagerduty):
    relapse(rig, crashed)
    key = str(Incident.objects.get(rule="oom-restart").key)
    assert Alerts(pagerduty).open == {key, f"{key}-1"}
    rig.run(660, 30)
    assert (Alerts(pagerduty).opened, Alerts(pagerduty).open) == (2, set())


def test_each_further_lost_replica_alerts_again_but_few_alerts_stay_open(rig, pager, pagerduty):
    servers = rig.endpoint(url=None, replicas=[f"host-{number}:8000" for number in range(8)])
    engines = [EngineProcess(server) for server in servers]
    rig.run(20)
    for lost, engine in enumerate(engines[1:], 1):
        engine.exit()
        rig.run(60 if lost == 1 else 30)
        assert (Alerts(pagerduty).opened, len(Alerts(pagerduty).open)) == (lost, min(lost, 4))
    remove_receiver(Receiver.objects.get(name="pagerduty"))
    rig.run(20)
    assert Alerts(pagerduty).open == set()


def test_a_higher_severity_alerts_again(rig, pager, pagerduty):
    deploy(rig).exit()
    rig.configure(rules={"endpoint-down": {"severity": "warning"}})
    rig.run(60)
    rig.configure()
    rig.run(30)
    assert Alerts(pagerduty).opened == 2


def test_getting_worse_before_anything_was_sent_opens_one_alert(rig, pager, pagerduty):
    deploy(rig).exit()
    rig.configure(rules={"endpoint-down": {"severity": "warning"}}, group_wait="1m")
    rig.run(60)
    rig.configure(group_wait="1m")
    rig.run(90)
    assert (len(pagerduty()), Alerts(pagerduty).opened) == (2, 1)


def test_repeats_and_a_late_diagnosis_of_the_same_outage_open_no_second_alert(rig, pager, chat, pagerduty):
    rig.configure(repeat_interval="2m")
    chat.exit(CLEAN_LOG)
    rig.run(60)
    chat.start()
    rig.run(20)
    chat.exit(OOM_LOG)
    rig.run(200)
    assert {page.incident["notification_kind"] for page in pager.pages} == {"firing", "changed", "repeat"}
    assert Alerts(pagerduty).opened == 1


@pytest.mark.parametrize("age", [timedelta(minutes=3), timedelta(days=1)])
def test_a_backup_from_before_the_relapse_leaves_no_alert_open(rig, crashed, pagerduty, age):
    backed_up = Notification.objects.last().pk
    relapse(rig, crashed)
    held = held_alerts()
    Notification.objects.filter(pk__gt=backed_up).delete()
    Incident.objects.update(escalations=0)
    settle_after_restore(rig.now - age, rig.now, held)
    rig.run(660, 30)
    assert Alerts(pagerduty).open == set()
