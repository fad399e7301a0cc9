from datetime import timedelta

from gpulse.alerts.models import Incident, Notification, Receiver
from gpulse.alerts.receivers.service import remove_receiver, save_receiver
from gpulse.alerts.receivers.spec import ReceiverSpec
from tests.support.receivers import alertmanager, dispatch
from tests.support.scripted_server import ScriptedServer
from tests.support.services import wait_for


def test_a_real_alertmanager_sees_one_alert_fire_stay_change_and_resolve(
    rig, cleanup, tmp_path, close_background_connection
):
    def firing():
        return real.get("/api/v2/alerts").json()

    def passed_on(status):
        wait_for(lambda: hook.requests and hook.requests[-1].body["status"] == status, f"its webhook to hear {status}")

    hook = cleanup(ScriptedServer({"/": ""}))
    real = cleanup(alertmanager(tmp_path, hook.url))
    save_receiver(ReceiverSpec(name="am", alertmanager=str(real.base_url)))
    rig.configure(pending="0s", group_wait="0s")
    chat = rig.endpoint(labels={"app.example/team": "search"})
    chat.close_port()
    rig.run(15), dispatch(rig.now)
    (first,) = firing()
    assert first["labels"].items() >= {"alertname": "endpoint-down", "app_example_team": "search"}.items()
    passed_on("firing")

    Incident.objects.update(acknowledged_at=rig.now, silenced_until=rig.now + timedelta(days=1))
    dispatch(rig.now + timedelta(minutes=2))
    (resent,) = firing()
    assert (resent["fingerprint"], resent["endsAt"] > first["endsAt"]) == (first["fingerprint"], True)
    assert Notification.objects.count() == 1

    rig.configure(pending="0s", group_wait="0s", rules={"endpoint-down": {"severity": "warning"}})
    rig.run(15), dispatch(rig.now)
    assert [alert["labels"]["severity"] for alert in firing()] == ["warning"]

    chat.health = "ok"
    rig.run(15), dispatch(rig.now)
    assert firing() == []
    passed_on("resolved")

    chat.close_port()
    rig.run(15), dispatch(rig.now)
    assert len(firing()) == 1
    remove_receiver(Receiver.objects.get())
    dispatch(rig.now), dispatch(rig.now)
    assert (firing(), Receiver.with_retired.exclude(encrypted_target="").count()) == ([], 0)
