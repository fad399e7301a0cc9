"""Adding, changing, testing and removing receivers."""

import pytest

from gpulse.alerts.models import Receiver
from gpulse.alerts.receivers import KINDS
from gpulse.alerts.receivers.service import config_of
from gpulse.common.errors import InputError
from gpulse.core.models import Role
from gpulse.fleetfile.apply import apply_fleet
from gpulse.fleetfile.fleet_file import read_fleet_file
from tests.support.scripted_server import ScriptedServer

MAIL = "to: [a@a.test], sender: b@a.test, username: me"
EVERY_KIND = [
    "{name: a, webhook: {url: 'http://127.0.0.1:1/hunter2', secret: hunter2}, severity: info, labels: {team: search}}",
    "{name: b, slack: 'http://127.0.0.1:1/hunter2'}",
    "{name: c, pagerduty: {routing_key: hunter2, url: 'http://127.0.0.1:1'}}",
    "{name: d, alertmanager: 'http://me:hunter2@127.0.0.1:1'}",
    f"{{name: e, email: {{{MAIL}, host: 127.0.0.1, port: 1, password: hunter2}}}}",
    "{name: f, apprise: 'json://127.0.0.1:1/hunter2'}",
    "{name: g, heartbeat: {url: 'http://127.0.0.1:1/hunter2', interval: 30s}}",
]


@pytest.fixture
def apply(db, tmp_path):
    def apply(*receivers):
        (path := tmp_path / "fleet.yaml").write_text(
            "receivers:\n" + "".join(f"  - {receiver}\n" for receiver in receivers)
        )
        return [applied.change.name for applied in apply_fleet(read_fleet_file(path, {}))]

    return apply


def stored():
    return config_of(Receiver.objects.get())


def test_every_kind_is_stored_encrypted_is_never_shown_and_survives_its_form(apply, as_role):
    assert apply(*EVERY_KIND) == ["CREATED"] * len(KINDS)
    admin = as_role(Role.ADMIN)
    shown = str(list(Receiver.objects.values())) + admin.get("/api/v1/receivers").text
    for name in "abcdefg":
        page = admin.get(f"/receivers/{name}")
        shown += page.text
        untouched = {field.name: field.value() or "" for field in page.context["form"]}
        assert admin.post(f"/receivers/{name}", untouched).status_code == 302
    assert "hunter2" not in shown
    assert apply(*EVERY_KIND) == ["UNCHANGED"] * len(KINDS)


@pytest.mark.parametrize(
    ("kind", "first", "same_host", "new_host", "secret"),
    [
        ("webhook", "url: 'http://127.0.0.1:1/a'", "url: 'http://127.0.0.1:1/b'", "url: 'http://[::1]:1/a'", "secret"),
        ("email", f"{MAIL}, host: localhost", f"{MAIL}2, host: localhost", f"{MAIL}, host: 127.0.0.1", "password"),
    ],
)
def test_an_omitted_secret_is_kept_unless_the_host_changes(apply, kind, first, same_host, new_host, secret):
    apply(f"{{name: a, {kind}: {{{first}, {secret}: hunter2}}}}")
    assert (apply(f"{{name: a, {kind}: {{{same_host}}}}}"), getattr(stored(), secret)) == (["UPDATED"], "hunter2")
    assert (apply(f"{{name: a, {kind}: {{{new_host}}}}}"), getattr(stored(), secret)) == (["KEY_DROPPED"], "")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("pagerduty: {url: 'http://127.0.0.1:2'}", "needs its routing_key, since it has a new scheme, host or port"),
        ("slack: 'ftp://hunter2'", "line 2: url must start with http"),
        ("slack: 'http://127.0.0.1', webhook: 'http://127.0.0.1'", "must be of one kind"),
        ("webhook: {url: 'http://127.0.0.1', secert: hunter2}", "did you mean secret"),
        ("email: {to: a@a.test}", "needs its sender and host"),
        ('email: {to: ["a@a.test\\nBcc: b@a.test"]}', "must be a plain email address"),
        (f"email: {{{MAIL}, host: mail.test, security: none}}", "username needs starttls or tls"),
        ("heartbeat: {url: 'http://127.0.0.1', interval: 0s}", "must be from 1s to 1d"),
    ],
)
def test_a_mistake_is_named_without_its_secret(apply, settings, complaint):
    apply(EVERY_KIND[2])
    with pytest.raises(InputError, match=complaint) as raised:
        apply(f"{{name: c, {settings}}}")
    assert "hunter2" not in str(raised.value)


def test_a_test_is_sent_by_button_or_api_and_shows_in_the_log(as_role, cleanup):
    admin, slack = as_role(Role.ADMIN), cleanup(ScriptedServer({"/": ""}))
    form = {"name": "a/b", "slack": slack.url, "severity": "critical", "labels": "team=search, env=prod*"}
    admin.post("/receivers?kind=slack", form)
    assert "already a receiver" in admin.post("/receivers?kind=slack", form).text
    assert admin.get("/api/v1/receivers").json()["items"][0]["labels"] == {"team": "search", "env": "prod*"}
    assert "accepted the test" in admin.post("/test-receiver/a/b", follow=True).text
    assert "A test of the gpulse receiver a/b" in slack.requests[0].body["text"]

    slack.routes["/"] = (403, "")
    assert admin.post("/api/v1/test-receiver/a/b").json()["error"] == "it answered 403"
    log = admin.get("/api/v1/deliveries?receiver=a/b").json()["items"]
    assert [(delivery["message"], delivery["outcome"]) for delivery in log] == [
        ("test", "failed"),
        ("test", "accepted"),
    ]
    assert admin.delete("/api/v1/receivers/a/b").status_code == 204
