"""What is particular to the webhook's, PagerDuty's and Apprise's requests."""

import hashlib
import hmac
import json

import pytest
from pydantic import ValidationError

from gpulse.alerts.receivers.apprise import Apprise
from gpulse.alerts.receivers.base import DeliveryFailed
from gpulse.alerts.receivers.pagerduty import PagerDuty
from gpulse.alerts.receivers.webhook import Webhook
from tests.support.receivers import certificate_for_loopback, notice, send
from tests.support.scripted_server import ScriptedServer


@pytest.fixture
def server(cleanup):
    return cleanup(ScriptedServer({"/": ""}))


def test_a_webhook_signs_its_body_and_the_time(server):
    sent = notice()
    send(Webhook(url=server.url, secret="hunter2"), sent)
    (request,) = server.requests
    signed = f"{request.headers['X-Gpulse-Timestamp']}.{json.dumps(request.body, separators=(',', ':'))}"
    digest = hmac.new(b"hunter2", signed.encode(), hashlib.sha256).hexdigest()
    assert request.headers["X-Gpulse-Signature"] == f"sha256={digest}"
    added = {"notification_key": str(sent.key), "notification_kind": "firing"}
    assert request.body == {"incidents": [sent.payload | added]}


def test_pagerduty_resolves_by_the_keys_that_it_triggered_with_and_leaves_no_test_open(server):
    firing, test = notice(summary="x" * 5000), notice("test")
    key = firing.payload["key"]
    send(PagerDuty(routing_key="R", url=server.url), firing, notice("resolved", key=key), test)
    bodies = [request.body for request in server.requests]
    assert [(body["routing_key"], body["dedup_key"], body["event_action"]) for body in bodies] == [
        ("R", dedup_key, action) for dedup_key in (key, test.payload["key"]) for action in ("trigger", "resolve")
    ]
    payload = bodies[0]["payload"]
    assert (payload["source"], payload["severity"], len(payload["summary"]) <= 1024) == ("gpu-1", "critical", True)


def test_apprise_reaches_an_ntfy_server_and_follows_no_redirect(server):
    target = Apprise(url=f"ntfy://127.0.0.1:{server.port}/topic?mode=private")
    send(target, notice())
    assert (server.requests[0].body["topic"], "fell off" in server.requests[0].body["message"]) == ("topic", True)
    server.routes["/"] = (307, "", {"Location": f"{server.url}/elsewhere"})
    with pytest.raises(DeliveryFailed):
        send(target, notice())
    assert "/elsewhere" not in server.paths


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_a_teams_card_has_our_link_and_no_other(tmp_path):
    with ScriptedServer(tls=certificate_for_loopback(tmp_path)[0]) as teams, pytest.raises(DeliveryFailed):
        send(Apprise(url=f"workflows://127.0.0.1:{teams.port}/flow/key?verify=no"), notice(fix="[x](/a) *b* " * 500))
    (block,) = teams.requests[0].body["attachments"][0]["content"]["body"]
    assert block["text"].endswith("[Open in gpulse](https://gpulse.test/incidents/7)")
    assert (block["text"].count("]("), "\\*b\\*" in block["text"]) == (1, True)


@pytest.mark.parametrize(
    "url",
    [
        *(f"{scheme}://hunter2" for scheme in ("dbus", "gnome", "macosx", "windows", "syslog", "file", "mailto")),
        *(f"json://127.0.0.1/hunter2?{option}" for option in ("template=a", "a=b&%54emplate=a", "optional=yes")),
        "discord://hunter2",
    ],
)
def test_apprise_takes_no_address_that_is_local_reads_a_file_or_is_malformed(url):
    with pytest.raises(ValidationError) as raised:
        Apprise(url=url)
    assert "hunter2" not in str(raised.value)
