"""The audit log gives each action's true outcome, and says what it changed without saying any secret."""

import pytest
from typer.testing import CliRunner

from gpulse.cli.main import app
from gpulse.core.auth import users
from gpulse.core.models import Role
from tests.support.scripted_server import ScriptedServer, recorded_vllm

JSON = {"content_type": "application/json"}
SECRET = "hunter2-hunter2"


@pytest.fixture
def admin(as_role):
    return as_role(Role.ADMIN)


@pytest.fixture
def server(cleanup):
    return cleanup(ScriptedServer(recorded_vllm()))


@pytest.fixture
def incident(rig):
    from gpulse.alerts.models import Incident

    times = {"began_at": rig.now, "opened_at": rig.now}
    return Incident.objects.create(rule="endpoint-down", subject="chat", cause="down", severity="critical", **times)


@pytest.fixture
def command(db, monkeypatch):
    for name in ("gpulse.server.startup.open_database", "gpulse.cli.manage.open_database"):
        monkeypatch.setattr(name, lambda **_: None)
    return lambda line: CliRunner().invoke(app, line).stdout


def newest(admin):
    log = admin.get("/api/v1/audit")
    assert SECRET not in log.text
    return log.json()["items"][0]


@pytest.mark.parametrize("path", ["/api/v1/test-receiver/ops", "/test-receiver/ops"])
def test_a_receiver_test_is_done_only_if_it_was_accepted(close_background_connection, admin, server, path):
    admin.post("/api/v1/receivers", {"name": "ops", "webhook": f"{server.url}/{SECRET}"}, **JSON)
    admin.post(path)
    assert newest(admin)["outcome"] == "failed" and "answered 404" in newest(admin)["detail"]
    server.routes[f"/{SECRET}"] = ""
    admin.post(path)
    assert newest(admin)["outcome"] == "done"


def test_a_refused_note_is_not_done_and_a_saved_one_is(admin, incident):
    for text in ("", "x" * 5000):
        admin.post(f"/add-note/{incident.pk}", {"note": text})
        assert (newest(admin)["outcome"], newest(admin)["changes"]) == ("failed", [])
    admin.post(f"/add-note/{incident.pk}", {"note": "restarted it"})
    assert newest(admin)["outcome"] == "done"
    assert newest(admin)["changes"] == [f'note on incident {incident.pk}: created, with text="restarted it"']


def test_a_button_that_did_nothing_is_not_done(admin, rig, incident):
    incident.resolved_at = rig.now
    incident.save()
    admin.post("/api/v1/nodes", {"name": "gpu-1", "dcgm": "127.0.0.1:1"}, **JSON)
    for path in (f"/acknowledge/{incident.pk}", "/watch-engine/1", "/approve-takeover/gpu-1", "/remove-window/none"):
        admin.post(path)
        assert (newest(admin)["action"], newest(admin)["outcome"] != "done") == (f"POST {path}", True)


def test_a_connection_test_says_where_it_went_and_whether_it_got_through(admin, server):
    settings = {"name": "chat", "url": server.url, "api_key": SECRET, "metrics_url": f"/metrics?key={SECRET}"}
    admin.post("/api/v1/connection-tests", settings, **JSON)
    entry = newest(admin)
    assert (entry["outcome"], entry["detail"]) == (
        "done",
        f"connection test of chat: {server.url}, metrics at /metrics",
    )
    admin.post("/add-endpoint?on=ray_serve", {"name": "chat", "ray_serve__dashboard_url": server.url, "test": "1"})
    entry = newest(admin)
    assert (entry["outcome"], server.url in entry["detail"], "404" in entry["detail"]) == ("failed", True, True)


def test_an_exporter_test_says_where_it_went(admin, server):
    admin.post("/api/v1/test-exporter", {"dcgm": server.url}, **JSON)
    assert (newest(admin)["outcome"], server.url in newest(admin)["detail"]) == ("failed", True)
    admin.post("/add-exporter", {"dcgm": f"{server.url}/other", "test": "1"})
    assert (newest(admin)["outcome"], f"{server.url}/other" in newest(admin)["detail"]) == ("failed", True)


def test_an_endpoints_changes_are_listed_with_what_they_replaced(admin):
    chat = {"name": "chat", "url": "gpu-1:8000", "api_key": SECRET, "headers": {"X-Key": SECRET}}
    admin.post("/api/v1/endpoints", chat, **JSON)
    assert newest(admin)["changes"] == [
        'endpoint chat: created, with url="http://gpu-1:8000", api_key=(a secret), headers.X-Key=(a secret)'
    ]
    edited = {"name": "talk", "url": "gpu-2:8000", "api_key": SECRET * 2, "labels": {"team": "a"}}
    admin.put("/api/v1/endpoints/chat", edited, **JSON)
    assert newest(admin)["changes"] == [
        "endpoint chat: renamed to endpoint talk",
        'endpoint talk: url: "http://gpu-1:8000" -> "http://gpu-2:8000"',
        "endpoint talk: api_key: (a secret) -> (a new secret)",
        "endpoint talk: headers.X-Key: (a secret) -> (not set)",
        'endpoint talk: labels.team: (not set) -> "a"',
    ]
    assert "gpu-1:8000&quot; -&gt;" in admin.get("/audit?text=labels.team").text
    assert "labels.team" in admin.get("/api/v1/audit.csv").text
    admin.post("/remove-endpoint/talk")
    assert newest(admin)["changes"][0].startswith("endpoint talk: removed, with ")


def test_every_kind_of_setting_says_what_changed(admin, incident):
    users.reset_admin_password()
    window = {"name": "nightly", "days": ["mon"], "start": "02:00", "duration": "1h"}
    hook = {"url": f"http://127.0.0.1:1/{SECRET}", "secret": SECRET}
    steps = [
        ("post", "receivers", {"name": "ops", "webhook": hook}, "webhook.url=(a secret), webhook.secret=(a secret)"),
        ("post", "receivers", {"name": "ops", "severity": "critical"}, 'severity: "warning" -> "critical"'),
        ("delete", "receivers/ops", "", "receiver ops: removed"),
        ("put", "alert-settings", {"pending": "7m"}, '-> "7m"'),
        ("put", "rules/latency", {"enabled": False}, "alerts: rules.latency.enabled: (not set) -> false"),
        ("post", "maintenance-windows", window, 'maintenance.nightly.duration: (not set) -> "1h"'),
        ("put", "prices", {"currency": "EUR"}, 'prices: currency: "USD" -> "EUR"'),
        ("post", "nodes", {"name": "gpu-1", "dcgm": "127.0.0.1:1"}, "node gpu-1: created"),
        ("put", "nodes/gpu-1", {"dcgm": "127.0.0.1:2"}, 'dcgm: "http://127.0.0.1:1" -> "http://127.0.0.1:2"'),
        ("delete", "nodes/gpu-1", "", "node gpu-1: removed"),
        ("post", "silences", {"endpoint": "chat", "duration": "1h"}, 'created, with endpoint="chat"'),
        ("post", f"incidents/{incident.pk}/acknowledgement", "", 'acknowledged_by: (not set) -> "t"'),
        ("post", "users", {"name": "ada", "role": "viewer"}, 'user ada: created, with role="viewer"'),
        ("patch", "users/ada", {"role": "operator"}, 'user ada: role: "viewer" -> "operator"'),
        ("post", "users/ada/reset-password", "", "user ada: password: (a secret) -> (a new secret)"),
        ("delete", "users/ada", "", "user ada: removed"),
    ]
    for method, route, body, expected in steps:
        response = getattr(admin, method)(f"/api/v1/{route}", body, **JSON)
        assert response.status_code < 300, response.text
        assert expected in "\n".join(newest(admin)["changes"])


def test_a_nodes_enrolment_revocation_and_approval_say_what_changed(admin):
    def enrol():
        return admin.post("/api/v1/enrol", {"name": "gpu-1", "claim": "c" * 64}, **JSON)

    key = enrol().json()["key"]
    assert "node gpu-1: created, with key=(a secret)" in newest(admin)["changes"][0]
    admin.delete("/api/v1/node-keys/gpu-1")
    assert newest(admin)["changes"][0] == "node gpu-1: key: (a secret) -> (not set)"
    enrol()
    takeover = admin.get("/api/v1/node-keys").json()["items"][0]["takeover"]["id"]
    admin.post("/api/v1/node-keys/gpu-1/approve", {"takeover": takeover}, **JSON)
    assert newest(admin)["changes"] == ['node gpu-1: takeover_approved_for: (not set) -> "127.0.0.1"']
    assert key not in admin.get("/api/v1/audit").text


def test_a_fleet_file_that_was_only_tried_or_was_refused_changed_nothing(admin):
    file = "endpoints: [{name: chat, url: 'gpu-1:8000'}]"
    admin.post("/api/v1/fleet.yaml?dry_run=true", file, "application/yaml")
    assert (newest(admin)["outcome"], newest(admin)["changes"]) == ("done", [])
    admin.post("/api/v1/fleet.yaml", file + "\nreceivers: [{name: ops}]", "application/yaml")
    assert (newest(admin)["outcome"], newest(admin)["changes"]) == ("failed", [])


def test_a_command_says_what_it_changed_or_that_it_was_refused(admin, command, tmp_path):
    for port in (8000, 8001):
        (tmp_path / "fleet.yaml").write_text(f"endpoints: [{{name: chat, url: 'gpu-1:{port}', api_key: {SECRET}}}]")
        command(f"apply {tmp_path / 'fleet.yaml'}")
    assert 'endpoint chat: url: "http://gpu-1:8000" -> "http://gpu-1:8001"' in command("audit --limit 1")
    command("user add ada --role admin")
    command("user role ada viewer")
    assert [newest(admin)[key] for key in ("action", "outcome", "changes")] == ["gpulse user role", "refused", []]
