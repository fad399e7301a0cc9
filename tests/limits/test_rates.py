import contextlib
import json

import pytest
from asgiref.sync import async_to_sync
from asgiref.testing import ApplicationCommunicator
from django.test import Client

from endpoints.models import Endpoint
from fleet.models import Node
from gpulse.asgi import application
from gpulse.common.token_bucket import RateLimiter
from gpulse.core.auth import users
from gpulse.core.auth.principals import create_token
from gpulse.core.middleware import rate_limit
from gpulse.core.models import Role
from gpulse.dashboard.live import websocket_limits
from gpulse.protocol.envelope import ENROL_PATH
from tests.dashboard.conftest import keep_connection  # noqa: F401


def test_a_rate_allows_its_burst_and_then_its_pace_to_each_key():
    now = [1000.0]
    rate = RateLimiter(per_second=20, burst=1250, clock=lambda: now[0])
    assert [rate.throttle("a") for _ in range(1252)] == [0] * 1250 + [1, 1]
    assert rate.throttle("b") == 0
    now[0] += 61
    assert [rate.throttle("a") for _ in range(1221)] == [0] * 1220 + [1]


@pytest.mark.parametrize(
    ("rate", "path", "body", "made"),
    [
        ("ENROLMENTS", ENROL_PATH, lambda name: {"name": name, "claim": "c" * 16}, Node),
        ("CHANGES", "/api/v1/endpoints", lambda name: {"name": name, "url": "gpu-1:8000"}, Endpoint),
        ("UPLOADS", "/api/v1/fleet.yaml", lambda name: {"endpoints": [{"name": name, "url": "gpu-1:1"}]}, Endpoint),
    ],
)
def test_past_its_rate_a_token_is_refused_and_another_is_not(as_role, monkeypatch, rate, path, body, made):
    monkeypatch.setattr(rate_limit, rate, RateLimiter(per_second=1, burst=2, clock=lambda: 0))
    admin, other = as_role(Role.ADMIN), Client(headers={"Authorization": f"Bearer {create_token('u', Role.ADMIN)}"})
    for client, name in ((admin, "a"), (admin, "b"), (other, "c")):
        assert client.post(path, body(name), content_type="application/json").status_code < 300
    refused = admin.post(path, body("d"), content_type="application/json")
    assert (refused.status_code, refused["Retry-After"]) == (429, "1")
    assert refused.json()["detail"].endswith("from t: the limit is 2 at once, then 1 a second; try again in 1 s")
    assert sorted(made.objects.values_list("name", flat=True)) == ["a", "b", "c"]
    assert admin.get("/api/v1/endpoints").status_code == 200


def test_a_form_past_one_of_djangos_own_limits_gets_a_page_that_names_it(db):
    browser = Client()
    browser.force_login(users.add_user("ada", Role.ADMIN)[0])
    pasted = browser.post("/diagnose", {"log": "x" * 3 * 2**20})
    assert pasted.status_code == 413 and "is over 2 MiB; if the page accepts a file" in pasted.text
    crowded = browser.post("/diagnose", "a=1&" * 5001, content_type="application/x-www-form-urlencoded")
    assert crowded.status_code == 413 and "at most 5,000 fields" in crowded.text


@contextlib.asynccontextmanager
async def opened(token):
    """Yields the socket, and what it was refused with, if it was."""
    headers = [(b"authorization", f"Bearer {token}".encode())]
    scope = {"type": "websocket", "path": "/ws/live", "query_string": b"", "headers": headers}
    socket = ApplicationCommunicator(application, scope)
    await socket.send_input({"type": "websocket.connect"})
    if (first := await socket.receive_output(30))["type"] == "websocket.accept":
        yield socket, None
        await socket.send_input({"type": "websocket.disconnect", "code": 1000})
    else:
        assert first["status"] == 429 and b"retry-after" in dict(first["headers"])
        yield socket, json.loads((await socket.receive_output(30))["body"])["detail"].partition(";")[0]
    await socket.wait(30)


@pytest.mark.usefixtures("keep_connection")
def test_sockets_are_limited_for_an_account_and_in_all_and_by_how_fast_they_come(monkeypatch):
    monkeypatch.setattr(websocket_limits, "MAX_SOCKETS_PER_ACCOUNT", 2)
    monkeypatch.setattr(websocket_limits, "MAX_SOCKETS", 3)
    monkeypatch.setattr(websocket_limits, "OPENINGS", RateLimiter(per_second=1, burst=4, clock=lambda: 0))
    ada, bob = (create_token(name, Role.VIEWER) for name in ("ada", "bob"))

    async def refusals(*tokens):
        async with contextlib.AsyncExitStack() as stack:
            return [(await stack.enter_async_context(opened(token)))[1] for token in tokens]

    assert async_to_sync(refusals)(ada, ada, ada, bob, bob) == [
        None,
        None,
        "ada has 2 live pages open, the limit",
        None,
        "this server has 3 live pages open, the limit",
    ]
    too_fast = "too many new sockets from ada: the limit is 4 at once, then 1 a second"
    assert async_to_sync(refusals)(ada, ada, bob) == [None, too_fast, None]
