import pytest

from endpoints.models import Endpoint
from endpoints.spec import EndpointSpec
from gpulse.core.models import Role
from tests.support.endpoints import save_endpoint
from tests.support.scripted_server import ScriptedServer, recorded_vllm

SECRET = "hunter2-hunter2"
PLATFORMS = {
    "kubernetes": ({"selector": "app=a", "api_url": "https://one"}, "token", {"api_url": "https://two"}),
    "ray_serve": ({"dashboard_url": "one:8265"}, "token", {"dashboard_url": "two:8265"}),
    "runpod": ({"endpoint_id": "abc"}, "api_key", {"management_url": "https://two"}),
}


@pytest.fixture
def operator(as_role):
    return as_role(Role.OPERATOR)


def send(client, method="put", path="/api/v1/endpoints/chat", **body):
    return getattr(client, method)(path, {"name": "chat"} | body, content_type="application/json")


def stored():
    return Endpoint.objects.get().credentials


@pytest.mark.parametrize("name", PLATFORMS)
def test_a_platforms_key_is_encrypted_never_shown_and_dropped_for_a_new_host(operator, name):
    settings, secret_field, elsewhere = PLATFORMS[name]
    created = send(operator, "post", "/api/v1/endpoints", **{name: settings | {secret_field: SECRET}})
    shown = [created.text, operator.get("/edit-endpoint/chat").text, str(list(Endpoint.objects.values()))]
    assert (created.json()["has_platform_key"], any(SECRET in text for text in shown)) == (True, False)
    send(operator, **created.json()["settings"] | {"labels": {"a": "b"}})
    assert stored().platform == SECRET
    send(operator, **{name: settings | elsewhere})
    assert stored().platform == ""


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"url": "one:8000"}, {"url": "two:8000"}),
        ({"replicas": ["one:8000"]}, {"replicas": ["one:8000"], "url": "gateway"}),
        ({"url": "one:8000"}, {"url": "one:8000", "kubernetes": {"selector": "app=mine"}}),
        ({"kubernetes": {"selector": "app=a"}}, {"kubernetes": {"selector": "app=mine"}}),
    ],
)
def test_an_engines_key_and_headers_go_to_no_server_that_they_were_not_given_for(operator, before, after):
    send(operator, "post", "/api/v1/endpoints", api_key=SECRET, headers={"X-Key": SECRET}, **before)
    assert send(operator, **before).json()["header_names"] == ["X-Key"]
    send(operator, **after)
    assert (stored().api_key, stored().headers) == ("", {})


@pytest.mark.parametrize("path", ["/api/v1/endpoints", "/api/v1/connection-tests"])
@pytest.mark.parametrize(
    "settings",
    [
        {"url": "one", "ca_file": "/etc/ssl/x"},
        {"kubernetes": {"selector": "a=b", "kubeconfig": "/root/.kube/config"}},
        {"kubernetes": {"selector": "a=b", "api_url": "one", "ca_file": "/etc/ssl/x"}},
    ],
)
def test_only_a_fleet_file_may_name_a_file(operator, path, settings):
    answer = send(operator, "post", path, **settings)
    assert (answer.status_code, "only from a fleet file" in answer.json()["detail"]) == (400, True)


def test_a_kubeconfig_survives_an_edit_but_cannot_be_turned_to_another_context(operator):
    cluster = {"selector": "a=b", "kubeconfig": "/etc/gpulse/kubeconfig", "context": "staging"}
    save_endpoint(EndpointSpec(name="chat", kubernetes=cluster))
    assert operator.post("/edit-endpoint/chat", {"name": "chat", "kubernetes__selector": "a=c"}).status_code == 302
    assert Endpoint.objects.get().settings["kubernetes"] == cluster | {"selector": "a=c"}
    assert send(operator, kubernetes=cluster | {"context": "production"}).status_code == 400


def test_a_connection_test_saves_nothing_generates_nothing_and_lends_the_stored_key_to_no_other_host(operator, cleanup):
    server = cleanup(ScriptedServer(recorded_vllm()))
    send(operator, "post", "/api/v1/endpoints", url=server.url, api_key=SECRET)
    for url, key in ((server.url, f"Bearer {SECRET}"), (f"localhost:{server.port}", None)):
        server.requests.clear()
        answer = send(operator, "post", "/api/v1/connection-tests", url=url).json()
        assert (answer["ok"], answer["attempts"][0]["detail"].startswith("vllm 0.32.0")) == (True, True)
        assert {(request.method, request.headers.get("Authorization")) for request in server.requests} == {("GET", key)}
    assert Endpoint.objects.get().spec.url == server.url


@pytest.mark.parametrize("name", PLATFORMS)
def test_each_form_tests_its_connection_and_then_saves(operator, cleanup, name):
    class Refusing(dict):
        def get(self, *_):
            return 401, {"error": f"{SECRET} is wrong"}

    server = cleanup(ScriptedServer())
    server.routes = Refusing()
    settings, secret_field, _ = PLATFORMS[name]
    addresses = {"kubernetes": ["api_url"], "ray_serve": ["dashboard_url"], "runpod": ["api_url", "management_url"]}
    values = settings | dict.fromkeys(addresses[name], server.url) | {secret_field: SECRET}
    typed = {"name": "chat"} | {f"{name}__{field}": value for field, value in values.items()}
    page = operator.post(f"/add-endpoint?on={name}", typed | {"test": "1"}).text
    assert ("Could not connect to" in page, "401" in page, Endpoint.objects.exists()) == (True, True, False)
    assert operator.post(f"/add-endpoint?on={name}", typed).status_code == 302
    assert (Endpoint.objects.get().spec.platform_name, stored().platform) == (name, SECRET)
    assert operator.get("/endpoints/chat").status_code == 200
    operator.post("/edit-endpoint/chat", typed | {f"{name}__{secret_field}": "", "remove_secrets": "on"})
    assert stored().platform == ""


def test_a_mistake_in_a_platforms_field_is_shown_at_that_field(operator):
    page = operator.post("/add-endpoint?on=runpod", {"name": "a", "runpod__endpoint_id": "a/../b"}).text
    assert "Endpoint ID must be a name" in page
