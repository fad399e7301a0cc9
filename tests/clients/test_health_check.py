import asyncio

import pytest

from gpulse.clients.health_check import Health, ServerIdentity, check_server
from tests.support.scripted_server import HANG, ScriptedServer, recorded, recorded_vllm

LITELLM = {"/v1/models": recorded("v1-models.json"), "/health/liveliness": '"I\'m alive!"', "/health": "paid"}


def check(routes, deadline_seconds=10, **options):
    with ScriptedServer(routes) as server:
        return asyncio.run(check_server(server.url, deadline_seconds=deadline_seconds, **options)), server


@pytest.mark.parametrize("settings", [{}, {"engine": "vllm"}, {"engine": "openai"}, {"health_path": "/health"}])
def test_litellms_paid_health_route_is_never_called(settings):
    assert "/health" not in check(LITELLM, **settings)[1].paths


def test_a_gateway_that_hides_its_model_list_is_not_asked_for_its_health_either():
    result, server = check({"/v1/models": (401, ""), "/health": "paid", "/": "<html>"})
    assert (result.health, "/health" in server.paths) == (Health.UNCLEAR, False)
    assert "api_key" in result.detail


def test_vllm_is_recognised_behind_an_api_key_or_without_metrics():
    assert check(recorded_vllm() | {"/v1/models": (401, "")})[0].identity == ServerIdentity(
        engine="vllm", version="0.32.0"
    )
    assert check(recorded_vllm() | {"/metrics": (404, "")})[0].identity.engine == "vllm"


def test_a_known_server_is_asked_only_for_health_and_metrics():
    result, server = check(recorded_vllm(), known=ServerIdentity(engine="vllm"), identify=False)
    assert (sorted(server.paths), result.metrics.total("waiting")) == (["/health", "/metrics"], 3)


def test_a_dead_engine_is_failing_even_though_its_metrics_answer():
    assert check(recorded_vllm() | {"/health": (503, "")})[0].health == Health.FAILING


def test_a_slow_health_route_is_no_outage_while_the_metrics_answer():
    assert check(recorded_vllm() | {"/health": HANG}, deadline_seconds=1)[0].health == Health.OK


def test_any_server_can_be_checked_by_its_own_health_path():
    assert check({"/ready": "yes"}, health_path="/ready")[0].health == Health.OK
    assert check({"/v1/models": "<html>"})[0].health == Health.UNCLEAR


def test_a_plain_server_is_asked_at_the_very_address_given_and_timed():
    with ScriptedServer({"/status": "fine"}) as server:
        result = asyncio.run(check_server(f"{server.url}/status", deadline_seconds=10))
    assert (result.identity.engine, result.health, result.response_ms > 0) == ("http", Health.OK, True)


def test_an_engine_that_has_lost_its_routes_does_not_become_a_serving_web_page():
    result, _ = check({"/": "Welcome to nginx"}, known=ServerIdentity(engine="vllm"))
    assert (result.identity, result.health) == (None, Health.UNCLEAR)


def test_a_known_engine_is_recognised_again_without_the_others_routes():
    _, server = check(recorded_vllm(), known=ServerIdentity(engine="vllm"))
    assert set(server.paths) == {"/v1/models", "/metrics", "/version", "/health"}


def test_metrics_can_be_left_unread():
    result, server = check(recorded_vllm(), metrics_url="none")
    assert (result.identity.engine, result.metrics, "/metrics" in server.paths) == ("vllm", None, False)
