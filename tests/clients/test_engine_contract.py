"""What every adapter in the registry must do."""

import asyncio
from dataclasses import dataclass, field

import pytest

from gpulse.clients.access import Access
from gpulse.clients.engines import ADAPTERS, FALLBACKS
from gpulse.clients.engines.fetcher import RouteFetcher
from gpulse.clients.generation_probe import CHAT_PATH, ProbeOutcome, generate
from gpulse.clients.health_check import Health, check_server
from gpulse.clients.http import Client
from tests.support.other_servers import (
    LLAMA_CPP,
    NIM,
    OLLAMA,
    SGLANG,
    TGI,
    TRITON,
    TRITON_OPENAI,
    TRTLLM_SERVE,
    model_list,
)
from tests.support.scripted_server import ScriptedServer, recorded, recorded_vllm

FIGURES = ("waiting", "running", "generation_tokens", "completed", "preemptions")


@dataclass
class Case:
    routes: dict
    version: str | None = None
    figures: tuple | None = None
    models: tuple = ("smollm2",)
    costly: tuple = ()  # routes that run a model, cost money, or lose what they return
    options: dict = field(default_factory=dict)


CASES = {
    "vllm": Case(recorded_vllm(), "0.32.0", (3, 4, "some", "some", 0)),
    "llama.cpp": Case(LLAMA_CPP, "b1-3c585b3", (4, 2, 53, None, None)),
    "ollama": Case(OLLAMA, "0.24.0", models=("smollm2:latest",)),
    "sglang": Case(SGLANG, "1.0.1", (5, 1, 120, 4, None), costly=("/health",)),
    "tgi": Case(TGI, "3.3.7", (5, 2, 120, 4, None), costly=("/health",)),
    "triton": Case(TRITON, "2.60.0", (5, None, 120, 10, None), options={"metrics_url": "/metrics"}),
    "triton-openai": Case(TRITON_OPENAI, None, (5, None, 120, 10, None)),
    "trtllm-serve": Case(TRTLLM_SERVE, "1.0.0", costly=("/metrics",)),
    "nim": Case(NIM, "1.8.4", (5, 2, 120, 4, None)),
    # A gateway may pass the engine's own model list through.
    "litellm": Case(
        {"/v1/models": recorded("v1-models.json"), "/health/liveliness": '"I\'m alive!"', "/health": "paid"},
        costly=("/health",),
    ),
    "openai": Case({"/v1/models": model_list("library")}),
    "http": Case({"/": "<html>"}, models=()),
}
pytestmark = pytest.mark.parametrize("name", ADAPTERS)


@pytest.fixture
def server(name):
    with ScriptedServer(CASES[name].routes) as server:
        yield server


def check(server, **options):
    return asyncio.run(check_server(server.url, deadline_seconds=10, **options))


def test_it_finds_its_server_by_the_address_alone_with_reads_that_cost_nothing(name, server):
    case, result = CASES[name], check(server, access=Access("key"))
    identity = result.identity
    assert (result.health, identity.engine, identity.version) == (Health.OK, name, case.version)
    assert tuple(identity.models) == case.models
    assert {(request.method, request.headers["Authorization"]) for request in server.requests} == {
        ("GET", "Bearer key")
    }
    assert len(server.paths) == len(set(server.paths))
    assert not set(case.costly) & set(server.paths)


def test_its_metrics_map_to_the_one_set_and_what_is_missing_is_none(name, server):
    case, metrics = CASES[name], check(server, **CASES[name].options).metrics
    assert (metrics is None) == (case.figures is None)
    for figure, expected in zip(FIGURES, case.figures or (), strict=False):
        assert metrics.total(figure) > 0 if expected == "some" else metrics.total(figure) == expected


def test_no_other_adapter_takes_its_server_for_its_own(name, server):
    async def claimants():
        async with Client() as client:
            survey = RouteFetcher(client, server.url, 10)
            return {
                adapter.name
                for adapter in ADAPTERS.values()
                if adapter not in FALLBACKS and await adapter.detect(survey)
            }

    assert asyncio.run(claimants()) <= {name}


def test_it_survives_nonsense_on_every_route(name, server):
    odd = {"data": [1, None, {"id": {}}], "version": [], "models": [{"name": 1}], "model_stats": 1, "error": []}
    for nonsense in ("<html>", b"\xff\0", odd, "[" * 9999, '[{"is_processing": 1}, 2]'):
        server.routes = dict.fromkeys(server.routes, nonsense)
        result = check(server, engine=name, **CASES[name].options)
        assert (result.metrics, result.identity.version, result.identity.models) == (None, None, [])


def test_it_is_failing_and_still_itself_when_its_proxy_has_lost_it(name, server):
    known = check(server).identity
    server.routes = dict.fromkeys(server.routes, (502, "Bad Gateway"))
    result = check(server, known=known)
    assert (result.health, (result.identity or known).engine) == (Health.FAILING, name)


def test_its_stream_is_a_sound_answer_where_one_was_recorded(name, server):
    result = asyncio.run(generate(server.url, "smollm2", deadline_seconds=10))
    is_recorded = CHAT_PATH in CASES[name].routes
    assert (result.outcome, result.flaw) == (ProbeOutcome.ANSWERED if is_recorded else ProbeOutcome.REFUSED, None)
    assert bool(result.tokens and result.prompt_tokens and result.ttft_ms) == is_recorded
