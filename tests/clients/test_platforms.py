"""The contract that every platform adapter meets, on recorded output where there is any."""

import asyncio
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endpoints.spec import PLATFORM_KEYS, EndpointSpec
from gpulse.clients.platforms import PLATFORMS
from gpulse.clients.platforms.base import PlatformError, PlatformSnapshot, PollContext
from gpulse.clients.platforms.poll import read_platform
from tests.support.scripted_server import FIXTURES, ScriptedServer
from tests.support.services import free_port

KEY, LEAK = "key-of-the-platform", "opensesame-12345"
NOW = datetime(2026, 12, 25, 12, tzinfo=UTC)
# Its settings for an address, the end of the path that it cannot do without, and the answer there.
RECORDED = {
    "kubernetes": (
        lambda url: {"api_url": url, "selector": "app=chat"},
        "/pods",
        json.loads((FIXTURES / "kubernetes/pods.json").read_text()),
    ),
    "ray_serve": (
        lambda url: {"dashboard_url": url, "application": "healthy"},
        "/api/serve/applications/",
        json.loads((FIXTURES / "ray-serve/applications-mixed.json").read_text()),
    ),
    # Written from RunPod's documentation.
    "runpod": (
        lambda url: {"endpoint_id": "abc", "api_url": url, "management_url": url},
        "/health",
        {
            "jobs": {"completed": 9, "failed": 0, "inProgress": 1, "inQueue": 2, "retried": 0},
            "workers": {"idle": 0, "initializing": 0, "ready": 0, "running": 1, "throttled": 0, "unhealthy": 0},
        },
    ),
}


class Routes:
    def __init__(self, ending, answer):
        self.ending, self.answer = ending, answer

    def get(self, path, default):
        return self.answer if path.partition("?")[0].endswith(self.ending) else default


@pytest.fixture(scope="module")
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture(params=PLATFORMS)
def name(request, server):
    server.requests.clear()
    return request.param


def read(name, server, answer=None, earlier=None, url=None):
    describe, ending, recorded = RECORDED[name]
    server.routes = Routes(ending, recorded if answer is None else answer)
    spec = EndpointSpec(name="chat", **{name: describe(url or server.url)})
    return asyncio.run(read_platform(PLATFORMS[name], PollContext(spec.platform, KEY, NOW, earlier)))


def with_secrets(value):
    """Wherever these APIs really hand them out, and under a name that no adapter knows."""
    if isinstance(value, list):
        return [with_secrets(item) for item in value]
    if not isinstance(value, dict):
        return value
    found = {key: with_secrets(item) for key, item in value.items()}
    if "image" in found:
        found["env"] = [{"name": "DB", "value": LEAK}]
        found["args"] = ["--model", "m", "--api-key", LEAK]
    if "name" in found:
        found |= {"annotations": {"applied": LEAK}, "runtime_env": {"env_vars": {"HF_TOKEN": LEAK}}, "added": LEAK}
    return found


def test_every_platform_has_its_settings_and_its_recording():
    assert set(PLATFORMS) == set(PLATFORM_KEYS) == set(RECORDED)


def test_it_only_reads_and_its_snapshot_survives_storage_and_a_second_reading(name, server):
    first = read(name, server)
    assert first.instances or first.queue
    assert {(request.method, request.headers["Authorization"]) for request in server.requests} == {
        ("GET", f"Bearer {KEY}")
    }
    stored = PlatformSnapshot.model_validate_json(first.model_dump_json(exclude_defaults=True))
    assert stored == first
    second = read(name, server, earlier=stored)
    assert [(instance.key, instance.phase) for instance in second.instances] == [
        (instance.key, instance.phase) for instance in first.instances
    ]
    assert {termination.id for termination in second.terminations} <= {
        termination.id for termination in first.terminations
    }


def test_no_secret_is_kept(name, server):
    kept = read(name, server, with_secrets(RECORDED[name][2]) | {"env": {"HF_TOKEN": LEAK}}).model_dump_json()
    assert LEAK not in kept
    assert KEY not in kept


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ((401, {"message": f"{KEY} is wrong"}), "401"),
        ((403, {"message": f"{KEY} may not"}), "403"),
        ((500, "oops"), "500"),
        ((302, "", {"Location": "/login"}), "redirect"),
        ("<html>Sign in</html>", "check the URL"),
        ("[]", "check the URL"),
        ({"hello": "world"}, "check the URL"),
        ("x" * 9 * 2**20, "over 8 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_or_nonsense_is_an_error_with_its_reason_and_without_the_key(name, server, answer, reason):
    with pytest.raises(PlatformError, match=reason) as raised:
        read(name, server, answer)
    assert KEY not in str(raised.value)


def test_a_platform_that_is_away_is_said_to_be(name, server):
    with pytest.raises(PlatformError, match="cannot be reached"):
        read(name, server, url=f"http://127.0.0.1:{free_port()}")


def test_a_429_carries_its_wait(name, server):
    with pytest.raises(PlatformError) as raised:
        read(name, server, (429, "", {"Retry-After": "77"}))
    assert raised.value.retry_after_seconds == 77


def places(value, path=()):
    yield path
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in members:
        yield from places(item, (*path, key))


@given(data=st.data())
@settings(max_examples=40)
def test_a_field_of_any_type_gives_a_snapshot_that_can_be_stored_or_an_error(name, server, data):
    answer = json.loads(json.dumps(RECORDED[name][2]))
    *parents, last = data.draw(st.sampled_from(list(places(answer))[1:]))
    holder = answer
    for key in parents:
        holder = holder[key]
    holder[last] = data.draw(st.sampled_from([None, -1, 10**30, "\0\ud800", "", [], {}, True]))
    try:
        snapshot = read(name, server, answer)
    except PlatformError as error:
        assert str(error)
    else:
        assert PlatformSnapshot.model_validate_json(snapshot.model_dump_json()) == snapshot
