"""A query in `health_path` or `metrics_url` is a secret: it is sent to the server, and shown to nobody."""

import ssl

import pytest

from endpoints.models import Endpoint
from gpulse.core.models import AuditEntry, Role
from tests.support.private_ca import PrivateCa
from tests.support.scripted_server import ScriptedServer, recorded_vllm

HEALTH, METRICS = "/ready?code=hunter2-health", "/stats?format=text&sig=hunter2%2Fmetrics"
JSON = {"content_type": "application/json"}


@pytest.fixture
def server(cleanup):
    routes = recorded_vllm()
    return cleanup(ScriptedServer(routes | {HEALTH: "", METRICS: routes["/metrics"]}))


@pytest.fixture
def admin(as_role, server):
    client = as_role(Role.ADMIN)
    settings = {"name": "chat", "url": server.url, "health_path": HEALTH, "metrics_url": METRICS, "probe": "passive"}
    assert client.post("/api/v1/endpoints", settings, **JSON).status_code == 201
    return client


def stored_settings(client):
    return client.get("/api/v1/endpoints/chat").json()["settings"]


def paths_requested(client, server, **changes):
    server.requests.clear()
    client.post("/api/v1/connection-tests", stored_settings(client) | changes, **JSON)
    return set(server.paths)


def test_the_queries_are_sent_but_are_in_no_page_response_export_or_row(admin, server):
    assert {HEALTH, METRICS} <= paths_requested(admin, server)
    pages = ["/api/v1/endpoints", "/endpoints/chat", "/edit-endpoint/chat", "/api/v1/fleet.yaml", "/api/v1/audit"]
    assert [page for page in pages if "hunter2" in admin.get(page).text] == []
    assert "hunter2" not in str([*Endpoint.objects.values(), *AuditEntry.objects.values()])


def test_an_export_applies_unchanged_and_names_the_queries_that_it_leaves_out(admin, server):
    exported = admin.get("/api/v1/fleet.yaml").text
    assert "endpoint chat: the query of health_path, the query of metrics_url" in exported
    applied = admin.post("/api/v1/fleet.yaml", exported, "application/yaml").json()
    assert {change["change"] for change in applied["changes"]} == {"unchanged"}
    assert {HEALTH, METRICS} <= paths_requested(admin, server)


def test_an_export_applied_to_a_fresh_install_sends_no_placeholder(admin, server):
    exported = admin.get("/api/v1/fleet.yaml").text
    admin.delete("/api/v1/endpoints/chat")
    admin.post("/api/v1/fleet.yaml", exported, "application/yaml")
    assert stored_settings(admin)["health_path"] == "/ready"
    assert {"/ready", "/stats"} <= paths_requested(admin, server)


def test_saving_the_form_as_it_is_shown_keeps_the_queries(admin, server):
    form = admin.get("/edit-endpoint/chat").context["form"]
    shown = {field.name: field.value() for field in form if field.value() is not None}
    assert admin.post("/edit-endpoint/chat", shown | {"labels": "team=a"}).status_code == 302
    assert {HEALTH, METRICS} <= paths_requested(admin, server)


def test_a_query_is_replaced_or_removed_by_writing_the_setting_anew(admin, server):
    changed = stored_settings(admin) | {"health_path": "/ready?code=new", "metrics_url": "/stats"}
    admin.put("/api/v1/endpoints/chat", changed, **JSON)
    assert {"/ready?code=new", "/stats"} <= paths_requested(admin, server)


def test_a_query_does_not_follow_its_endpoint_to_another_port(admin, cleanup):
    other = cleanup(ScriptedServer(recorded_vllm()))
    assert {"/ready", "/stats"} <= paths_requested(admin, other, url=other.url)
    assert "hunter2" not in str(other.requests)


def test_a_query_given_for_plain_http_metrics_is_sent_there_without_the_key(admin, server, cleanup, tmp_path):
    ca, tls = PrivateCa(tmp_path / "ca"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(ca.certificate, ca.key)
    secure = cleanup(ScriptedServer(server.routes, tls))
    settings = {"url": secure.url, "ca": ca.ca.read_text(), "api_key": "a-key", "metrics_url": server.url + METRICS}
    assert paths_requested(admin, server, **settings) == {METRICS}
    assert "a-key" not in str(server.requests)


def test_a_failed_check_does_not_quote_the_query(admin, server):
    server.routes[HEALTH] = (503, f"cannot serve {HEALTH}")
    settings = {"name": "new", "url": server.url, "health_path": HEALTH}
    trial = admin.post("/api/v1/connection-tests", settings, **JSON)
    assert "returned 503" in trial.text and "hunter2" not in trial.text


def test_real_probes_send_the_query_and_their_verdict_does_not_quote_it(gpulse, server, tmp_path):
    server.routes[HEALTH] = (503, "")
    (tmp_path / "fleet.yaml").write_text(f"endpoints: [{{name: chat, url: '{server.url}', health_path: '{HEALTH}'}}]")
    result = gpulse.call("check", str(tmp_path / "fleet.yaml"))
    assert HEALTH in server.paths
    assert "returned 503" in result.stdout and "hunter2" not in result.stdout + result.stderr
