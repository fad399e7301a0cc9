"""A stored secret goes only to the scheme, host and port that it was given for."""

import pytest

from gpulse.core.models import Role
from tests.support.private_ca import PrivateCa
from tests.support.scripted_server import ScriptedServer, recorded_vllm

SECRET = "hunter2-hunter2"
SECRETS = {"api_key": SECRET, "headers": {"X-Key": SECRET}}
PODS = {"selector": "app=chat", "api_url": "https://cluster"}


@pytest.fixture
def operator(as_role):
    return as_role(Role.OPERATOR)


@pytest.fixture
def own(cleanup):
    return cleanup(ScriptedServer(recorded_vllm()))


@pytest.fixture
def other(cleanup):
    """On the same host as `own`, at another port."""
    return cleanup(ScriptedServer(recorded_vllm()))


def post(client, route, **settings):
    response = client.post(f"/api/v1/{route}", {"name": "chat"} | settings, content_type="application/json")
    assert response.status_code in (200, 201), response.text
    return response.json()


def put(client, **settings):
    return client.put("/api/v1/endpoints/chat", {"name": "chat"} | settings, content_type="application/json").json()


def got_the_secret(server):
    assert server.requests
    return SECRET in str(server.requests)


@pytest.mark.parametrize("setting", ["url", "replicas", "metrics_url"])
def test_a_connection_test_sends_no_stored_secret_to_another_port(operator, own, other, setting):
    post(operator, "endpoints", url=own.url, **SECRETS)
    moved = {"url": other.url, "replicas": [own.url, other.url], "metrics_url": f":{other.port}/metrics"}[setting]
    trial = post(operator, "connection-tests", **{"url": own.url, setting: moved})
    assert not got_the_secret(other)
    assert "stored secrets" in trial["attempts"][-1]["target"]


def test_the_forms_connection_test_sends_no_stored_secret_to_another_port(operator, own, other):
    post(operator, "endpoints", url=own.url, **SECRETS)
    operator.post("/edit-endpoint/chat", {"name": "chat", "url": other.url, "test": "1"})
    assert not got_the_secret(other)


def test_a_metrics_port_that_was_given_with_the_key_gets_it(operator, own, other):
    settings = {"url": own.url, "metrics_url": f":{other.port}/metrics"}
    post(operator, "endpoints", **settings, **SECRETS)
    post(operator, "connection-tests", **settings)
    assert got_the_secret(own) and got_the_secret(other)


@pytest.mark.parametrize(
    ("platform", "settings", "secret", "url_field"),
    [
        ("ray_serve", {}, "token", "dashboard_url"),
        ("kubernetes", {"selector": "a=b"}, "token", "api_url"),
        ("runpod", {"endpoint_id": "abc"}, "api_key", "api_url"),
    ],
)
def test_a_platforms_token_is_not_sent_to_another_port(operator, own, other, platform, settings, secret, url_field):
    settings = settings | ({"management_url": own.url} if platform == "runpod" else {})
    post(operator, "endpoints", **{platform: settings | {url_field: own.url, secret: SECRET}})
    for server in (own, other):
        post(operator, "connection-tests", **{platform: settings | {url_field: server.url}})
    assert got_the_secret(own) and SECRET not in str(other.requests)
    assert not put(operator, **{platform: settings | {url_field: other.url}})["has_platform_key"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"url": "one:8000"}, {"url": "one:8001"}),
        ({"url": "https://one:8000"}, {"url": "http://one:8000"}),
        ({"url": "https://one"}, {"url": "http://one"}),
        ({"url": "one:8000"}, {"url": "one:8000", "metrics_url": "8002"}),
        ({"url": "one:8000"}, {"url": "one:8000", "headers": {"Host": "another-tenant"}}),
        ({"kubernetes": PODS}, {"kubernetes": PODS | {"port": 9000}}),
        ({"kubernetes": PODS}, {"kubernetes": PODS | {"container": "sidecar"}}),
        ({"kubernetes": PODS}, {"kubernetes": PODS, "metrics_url": ":9000"}),
    ],
)
def test_an_edit_that_would_send_the_key_elsewhere_drops_it(operator, before, after):
    post(operator, "endpoints", **before, **SECRETS)
    edited = put(operator, **after)
    assert (edited["has_api_key"], "X-Key" in edited["header_names"]) == (False, False)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"url": "https://one"}, {"url": "https://ONE:443/v1"}),
        ({"url": "one:8000"}, {"url": "one:8000", "metrics_url": "/stats", "health_path": "/ready"}),
        ({"url": "one:8000", "metrics_url": ":8002"}, {"url": "one:8000", "metrics_url": "none"}),
        ({"replicas": ["one:8000", "two:8000"]}, {"replicas": ["two:8000"]}),
        ({"kubernetes": PODS}, {"kubernetes": PODS, "metrics_url": "/stats"}),
    ],
)
def test_an_edit_that_adds_no_destination_keeps_the_key(operator, before, after):
    post(operator, "endpoints", **before, **SECRETS)
    edited = put(operator, **after)
    assert (edited["has_api_key"], edited["header_names"]) == (True, ["X-Key"])


def test_trusting_another_ca_drops_the_secrets_that_it_would_guard(operator, tmp_path):
    first, second = (PrivateCa(tmp_path / name).ca.read_text() for name in ("first", "second"))
    ray = {"dashboard_url": "https://head:8265"}

    def kept(engine_ca, ray_ca):
        edited = put(operator, url="https://one", ca=engine_ca, ray_serve=ray | {"ca": ray_ca})
        return edited["has_api_key"], edited["has_platform_key"]

    both = first + second
    post(operator, "endpoints", url="https://one", ca=both, ray_serve=ray | {"ca": both, "token": SECRET}, **SECRETS)
    assert kept(first, first) == (True, True)
    assert kept(second, first) == (False, True)
    assert kept(second, None) == (False, False)


def test_an_operator_cannot_choose_the_ca_that_guards_the_service_accounts_token(operator, tmp_path):
    settings = {"name": "chat", "kubernetes": {"selector": "a=b", "ca": PrivateCa(tmp_path / "ca").ca.read_text()}}
    response = operator.post("/api/v1/endpoints", settings, content_type="application/json")
    assert (response.status_code, "only from a fleet file" in response.text) == (400, True)


def test_a_sent_fleet_file_says_that_a_new_port_dropped_the_key(operator, as_role):
    post(operator, "endpoints", url="one:8000", **SECRETS)
    file = "endpoints: [{name: chat, url: 'one:8001'}]"
    applied = as_role(Role.ADMIN).post("/api/v1/fleet.yaml", file, "application/yaml").json()
    assert applied["changes"] == [{"what": "endpoint chat", "change": "updated", "keys_dropped": True}]


def test_a_redirect_takes_the_key_nowhere(operator, own, other):
    own.routes = dict.fromkeys(own.routes, (307, "", {"Location": f"{other.url}/health"}))
    post(operator, "connection-tests", url=own.url, **SECRETS)
    assert got_the_secret(own) and other.requests == []
