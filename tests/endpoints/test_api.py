import pytest

from endpoints.models import Endpoint
from endpoints.service import watch_url
from gpulse.core.models import Role

CHAT = {"name": "org/chat", "url": "gpu-1:8000/v1", "api_key": "hunter2", "launch": "vllm serve m --api-key hunter2"}


@pytest.fixture
def send(as_role):
    client = as_role(Role.OPERATOR)
    return lambda method, path="", body=None: getattr(client, method)(
        f"/api/v1/endpoints{path}", body, content_type="application/json"
    )


def stored_key():
    return Endpoint.objects.get().credentials.api_key


def test_an_endpoint_is_added_changed_and_removed(send):
    created = send("post", body=CHAT)
    assert created.status_code == 201
    expected = {"url": "http://gpu-1:8000", "engine": None, "state": "unknown", "gpus": [], "ttft_ms": None}
    assert expected.items() <= created.json().items()
    assert send("post", body=CHAT).status_code == 409

    settings = created.json()["settings"] | {"name": "renamed", "stuck_after": "2m"}
    assert send("put", "/org/chat", settings).json()["settings"] == settings
    assert send("delete", "/renamed").status_code == 204
    assert send("get", "/renamed").status_code == 404


def test_a_key_is_stored_encrypted_and_never_shown(send):
    shown = send("post", body=CHAT).text + send("get").text
    assert stored_key() == "hunter2"
    assert "hunter2" not in shown + str(Endpoint.objects.values().get())


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"url": "gpu-1:8000/v1"}, "hunter2"),
        ({"url": "gpu-1:9000"}, ""),
        ({"url": "elsewhere:8000"}, ""),
        ({"replicas": ["elsewhere"]}, ""),
        ({"api_key": ""}, ""),
    ],
)
def test_an_omitted_key_is_kept_unless_it_would_go_to_another_server(send, change, key):
    send("post", body=CHAT)
    send("put", "/org/chat", {"name": "org/chat", "url": "gpu-1:8000"} | change)
    assert stored_key() == key


def test_a_variable_is_never_expanded_from_the_api(send):
    send("post", body=CHAT | {"api_key": "${HOME}"})
    assert stored_key() == "${HOME}"


@pytest.mark.parametrize(
    ("change", "detail"),
    [
        ({"url": "ftp://x"}, "url must start with http:// or https:// and name a host"),
        ({"api_key": "a\r\nX-Evil: 1"}, "api_key must be one line of plain ASCII text"),
        ({"name": "a\0"}, "name must be one line of printable text"),
        ({"interval": "0s"}, "interval must be at least 1s"),
        ({"min_ready": 2}, "the body has min_ready 2, but only 1 replica(s)"),
        (
            {"launch": "vllm serve m" + "".join(f" --a{n} b" for n in range(1300))},
            "launch must be at most 20000 characters",
        ),
        ({"colour": "red"}, "colour is not a known setting"),
    ],
)
def test_bad_input_is_named(send, change, detail):
    answer = send("post", body=CHAT | change)
    assert (answer.status_code, answer.json()) == (422, {"detail": detail})


def test_a_body_that_is_not_json_is_named(send):
    assert send("post", body="{").json() == {"detail": "the body is not valid JSON"}


def test_lists_take_limit_and_offset(send):
    for name in "abc":
        send("post", body={"name": name, "url": name})
    page = send("get", "?limit=1&offset=1").json()
    assert (page["count"], [item["name"] for item in page["items"]]) == (3, ["b"])
    assert send("get", "?limit=0").json()["detail"].startswith("limit must be")


def test_watching_an_address_twice_adds_it_once(db):
    assert [watch_url(url).name for url in ("gpu-1:8000", "http://gpu-1:8000/v1", "https://gpu-1:8000")] == [
        "gpu-1-8000",
        "gpu-1-8000",
        "gpu-1-8000-2",
    ]
