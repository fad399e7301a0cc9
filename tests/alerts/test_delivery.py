import asyncio
from datetime import timedelta

import pytest
from django.db import OperationalError
from django.utils import timezone

from gpulse.alerts.models import DeliveryAttempt, Notification, Receiver
from gpulse.alerts.notifications import event_loop
from gpulse.alerts.notifications.claiming import claim_deliveries
from gpulse.alerts.notifications.delivery import deliver, drain
from gpulse.alerts.receivers.service import remove_receiver, save_receiver
from gpulse.alerts.receivers.spec import ReceiverSpec
from gpulse.alerts.tasks import dispatch_notifications
from gpulse.core import heartbeats
from tests.support.receivers import dispatch
from tests.support.scripted_server import HANG, ScriptedServer
from tests.support.services import wait_for

pytestmark = pytest.mark.usefixtures("close_background_connection")
SECRET_PATH = "/hook/hunter2"


@pytest.fixture
def hook(cleanup, rig):
    hook = cleanup(ScriptedServer({SECRET_PATH: ""}))
    save_receiver(ReceiverSpec(name="ops", webhook=hook.url + SECRET_PATH))
    rig.configure(pending="0s")
    return hook


def heard(hook):
    return [[(item["endpoint"], item["state"]) for item in request.body["incidents"]] for request in hook.requests]


def test_what_opens_within_group_wait_goes_in_one_message_once(rig, hook):
    for name in "ab":
        rig.endpoint(name, name).close_port()
        rig.run(5)
        dispatch(rig.now)
    assert heard(hook) == []
    dispatch(rig.now + timedelta(seconds=5)), dispatch(rig.now + timedelta(hours=1))
    assert heard(hook) == [[("a", "open"), ("b", "open")]]


def test_a_failed_delivery_is_retried_in_order_and_recorded_only_when_accepted(rig, hook, caplog):
    hook.routes[SECRET_PATH] = (503, "")
    server = rig.endpoint()
    server.close_port()
    rig.run(15)
    dispatch(rig.now)
    assert (Notification.objects.get().sent_at, Receiver.objects.get().last_error) == (None, "it answered 503")

    hook.routes[SECRET_PATH], server.health = "", "ok"
    rig.run(15)
    dispatch(rig.now)
    assert heard(hook)[-1] == [("chat", "open"), ("chat", "resolved")]
    assert not Notification.objects.filter(sent_at=None).exists()
    assert "hunter2" not in caplog.text + str(Receiver.objects.values().get())


def test_a_result_waits_out_a_database_outage():
    answers = iter([OperationalError(), "written"])

    def write():
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer

    assert asyncio.run(event_loop.run_in_database_thread(write)) == "written"


def test_a_delivery_lost_with_its_worker_is_claimed_again(rig, hook):
    rig.endpoint().close_port()
    rig.run(15)
    assert [len(claim_deliveries(rig.now + timedelta(seconds=later))) for later in (0, 5, 60)] == [1, 0, 1]


def test_a_hung_receiver_delays_no_other(rig, hook):
    with ScriptedServer({"/": HANG}) as hung:
        save_receiver(ReceiverSpec(name="a hung one", webhook=hung.url))
        rig.now -= timedelta(minutes=1)
        rig.endpoint().close_port()
        rig.run(5)
        dispatch_notifications()
        wait_for(lambda: Receiver.objects.get(name="ops").last_delivery_at and hung.requests, "the delivery")
        assert Receiver.objects.get(name="a hung one").failures == 0
    wait_for(lambda: Receiver.objects.get(name="a hung one").failures, "the hung delivery to end")


def fail(rig, *names):
    servers = [rig.endpoint(name, name) for name in names]
    for server in servers:
        server.close_port()
    rig.run(15)
    return servers


def pause():
    return round((Receiver.objects.get().next_attempt_at - DeliveryAttempt.objects.first().at).total_seconds())


def later(rig):
    return rig.now + timedelta(days=1)


def test_retries_back_off_obey_retry_after_keep_their_key_and_fill_a_bounded_log(rig, hook, monkeypatch):
    monkeypatch.setattr("gpulse.alerts.notifications.delivery._MAX_ATTEMPTS_KEPT", 5)
    fail(rig, "a")
    pauses = []
    for wait in ("", "", "", "120", "soon", "nan", "99999999", "Mon, 01 Jan 2001 00:00:00 GMT", "", ""):
        hook.routes[SECRET_PATH] = (429, "", {"Retry-After": wait})
        dispatch(later(rig))
        pauses.append(pause())
    assert pauses == [1, 2, 4, 120, 16, 32, 3600, 128, 256, 300]
    assert len({request.body["incidents"][0]["notification_key"] for request in hook.requests}) == 1
    assert DeliveryAttempt.objects.count() == 5


def test_a_message_that_is_refused_for_good_is_singled_out_shown_and_passed_over(rig, hook):
    class RefusesB(dict):
        def get(self, *_):
            return (400, "") if ("b", "open") in heard(hook)[-1] else ""

    hook.routes = RefusesB()
    fail(rig, *"abc")
    for _ in range(9):
        dispatch(later(rig))
    assert ["".join(name for name, _ in message) for message in heard(hook)] == ["abc", "a", "b", "b", "c"]
    assert Notification.objects.get(sent_at=None, refused_at__isnull=False).incident.endpoint == "b"
    assert DeliveryAttempt.objects.get(outcome="refused").error == "it answered 400"


def test_an_acceptance_by_an_address_that_has_just_been_replaced_does_not_count(rig, hook):
    fail(rig, "a")
    (delivery,) = claim_deliveries(later(rig))
    save_receiver(ReceiverSpec(name="ops", webhook=hook.url + "/new"))
    event_loop.submit(deliver(delivery)).result()
    dispatch(later(rig))
    assert hook.paths == [SECRET_PATH, "/new"]


@pytest.fixture
def pagerduty(cleanup, rig):
    server = cleanup(ScriptedServer({"/": (202, "")}))
    server.save = lambda name, key: save_receiver(
        ReceiverSpec(name=name, pagerduty={"routing_key": key, "url": server.url})
    )
    server.events = lambda: [(request.body["routing_key"], request.body["event_action"]) for request in server.requests]
    server.save("pager", "old")
    rig.configure(pending="0s", group_wait="0s")
    return server


def test_a_partly_accepted_burst_goes_on_where_it_stopped(rig, pagerduty):
    class FailsOnce(dict):
        def get(self, *_):
            return (503, "") if len(pagerduty.requests) == 2 else (202, "")

    pagerduty.routes = FailsOnce()
    rig.now -= timedelta(minutes=1)
    fail(rig, *"abc")
    for _ in range(2):
        event_loop.submit(drain(*claim_deliveries(later(rig)))).result()
    assert [request.body["payload"]["component"] for request in pagerduty.requests] == list("abbc")


def test_pointing_pagerduty_elsewhere_resolves_at_the_old_key_and_fires_at_the_new(rig, pagerduty):
    fail(rig, "a"), dispatch(rig.now)
    pagerduty.save("pager", "new")
    dispatch(rig.now), dispatch(rig.now)
    assert sorted(pagerduty.events()[1:]) == [("new", "trigger"), ("old", "resolve")]
    assert Receiver.with_retired.exclude(encrypted_target="").count() == 1


def test_renaming_pagerduty_leaves_the_alert_firing(rig, pagerduty):
    fail(rig, "a"), dispatch(rig.now)
    pagerduty.save("a new name", "old")
    remove_receiver(Receiver.objects.get(name="pager"))
    rig.run(5), dispatch(rig.now), dispatch(rig.now)
    assert [action for _, action in pagerduty.events()] == ["trigger", "resolve", "trigger"]


def test_a_heartbeat_is_pinged_only_while_evaluation_and_delivery_both_move(rig, hook, cleanup):
    def pings_after(minutes, *, is_evaluating=True):
        before, now = len(watchdog.requests), timezone.now() + timedelta(minutes=minutes)
        if is_evaluating:
            heartbeats.beat(heartbeats.EVALUATION, now)
        dispatch(now), dispatch(now)
        return len(watchdog.requests) > before

    watchdog = cleanup(ScriptedServer({"/": ""}))
    save_receiver(ReceiverSpec(name="watchdog", heartbeat=watchdog.url))
    assert [pings_after(0), pings_after(0), pings_after(2), pings_after(4, is_evaluating=False)] == [1, 0, 1, 0]
    hook.routes[SECRET_PATH] = (503, "")
    fail(rig, "a")
    assert not pings_after(6)
    hook.routes[SECRET_PATH] = (400, "")
    assert [pings_after(7), pings_after(8), Notification.objects.get().refused_at is None] == [0, 0, 0]
    hook.routes[SECRET_PATH] = ""
    fail(rig, "b")
    assert pings_after(9)
    assert {request.method for request in watchdog.requests} == {"GET"}
