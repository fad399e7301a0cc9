import asyncio
import socket

import pytest

from gpulse.bench import network
from gpulse.bench.errors import CannotStart
from gpulse.bench.plan import Objective, Plan, SweepSettings
from gpulse.bench.run import run
from gpulse.clients import http
from gpulse.clients.access import NO_ACCESS, Access
from tests.support.scripted_server import HANG, ScriptedServer
from tests.support.services import free_port
from tests.support.timed_server import TimedServer

TEXT = 'data: {"choices": [{"text": "a"}]}\n\n'


def measure(url, access=NO_ACCESS, **settings):
    return asyncio.run(run(Plan(**{"num_prompts": 3, "input_len": 40, "output_len": 4} | settings), url, access))


@pytest.mark.parametrize(("backend", "tokens"), [("openai", 300), ("openai-chat", 330)])
def test_prompts_are_calibrated_and_a_chat_template_comes_on_top(backend, tokens):
    with TimedServer(tokens_per_word=1.5, template_tokens=30) as server:
        result = measure(server.url, backend=backend, input_len=300)
    assert result.mean_input_tokens == pytest.approx(tokens, abs=3)
    assert (result.model_id, server.measured[0].body["model"], result.token_basis) == ("org/weights", "served", "usage")


def test_prompts_are_new_every_run_unless_seeded_and_warm_ups_are_not_among_them():
    with TimedServer() as server:
        results = [measure(server.url, seed=seed, num_warmups=1, max_concurrency=1) for seed in (None, None, 7, 7)]
    prompts = [request.body["prompt"] for request in server.measured]
    assert (len(prompts), len(set(prompts)), prompts[9:12]) == (16, 13, prompts[13:])
    assert [any("A seed" in text for text in result.warnings) for result in results] == [False, False, True, True]


def test_a_prefix_is_shared_and_adapters_take_turns():
    with TimedServer() as server:
        measure(server.url, prefix_len=20, lora_modules=["a", "b"], lora_assignment="round-robin", max_concurrency=1)
    words = [request.body["prompt"].split() for request in server.measured]
    assert (
        len({tuple(prompt_words[:20]) for prompt_words in words}),
        {len(prompt_words) for prompt_words in words},
    ) == (1, {60})
    assert ([request.body["model"] for request in server.measured], server.most_streams) == (["a", "b", "a"], 1)


def test_nothing_limits_the_connections_and_stopping_keeps_what_there_is():
    async def stopped_when_full(server):
        stop = asyncio.Event()
        plan = Plan(num_prompts=130, input_len=4, output_len=2)
        return await run(plan, server.url, stop=stop, on_progress=lambda _: server.open_streams == 130 and stop.set())

    with TimedServer(gap_seconds=600) as server:
        result = asyncio.run(stopped_when_full(server))
    assert (result.partial, result.completed, result.failed, result.unfinished) == (True, 0, 0, 130)


def test_a_sweep_runs_each_rate_with_new_prompts():
    search = SweepSettings(start_rate=100, max_rate=200, step_seconds=0.1, least_prompts=8, max_steps=2)
    with TimedServer() as server:
        sweep = measure(server.url, sweep=search, goodput=Objective(ttft_ms=60_000), seed=1)
    assert (len(sweep.steps), sweep.steps[0].result.completed) == (2, 10)
    assert len({request.body["prompt"] for request in server.measured}) == sum(
        step.result.completed for step in sweep.steps
    )


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        ((401, {"error": {"message": "hunter2-key is wrong"}}), "HTTP 401: [removed] is wrong"),
        ((307, "", {"Location": "/elsewhere"}), "HTTP 307: a redirect, which gpulse does not follow"),
        ((200, TEXT, {"Content-Length": "999"}), "the connection closed before the response was complete"),
    ],
)
def test_a_failure_is_counted_and_explained(answer, error):
    with ScriptedServer({"/v1/completions": answer}) as server:
        result = measure(server.url, Access("hunter2-key"), model="m", extra_body={"api_key": "hunter2-key"})
    assert (result.failed, result.errors[0].message, set(server.paths)) == (3, error, {"/v1/completions"})
    assert "hunter2" not in result.model_dump_json()


def test_a_request_has_a_deadline():
    with ScriptedServer({"/v1/completions": [TEXT, HANG]}) as server:
        assert measure(server.url, model="m", request_timeout_seconds=0.05).errors[0].message.endswith("within 0.05 s")


def test_without_usage_chunks_are_counted_and_that_is_said():
    with ScriptedServer({"/v1/completions": [TEXT, TEXT, "data: [DONE]\n\n"]}) as server:
        result = measure(server.url + "/v1", model="m")
    assert (result.token_basis, result.total_output_tokens) == ("chunks", 6)
    assert any("no usage" in warning for warning in result.warnings)


def test_an_embedding_has_one_latency_and_no_output():
    with ScriptedServer({"/v1/embeddings": {"data": [{"embedding": [1]}], "usage": {"prompt_tokens": 9}}}) as server:
        result = measure(server.url, model="m", backend="openai-embeddings")
    assert (list(result.latencies), result.total_input_tokens, result.total_output_tokens) == (["e2el"], 27, None)


def test_a_server_that_never_gets_ready_is_not_measured():
    with pytest.raises(CannotStart, match=r"not ready within 0\.1 s"):
        measure(f"http://127.0.0.1:{free_port()}", model="m", ready_timeout_seconds=0.1)


@pytest.mark.parametrize("host", ["gpu.test", "169.254.169.254", "[fd00:ec2::254]", "[::ffff:169.254.0.1]"])
def test_a_metadata_address_gets_no_socket(host, monkeypatch):
    async def resolve(*_):
        return ["169.254.169.254", "fe80::1"]

    async def measure_with_no_network():
        monkeypatch.setattr(socket, "socket", lambda *_, **__: pytest.fail("a socket was opened"))
        return await run(Plan(model="m", num_prompts=1), f"http://{host}")

    monkeypatch.setattr(http, "resolve", resolve)
    assert "does not call link-local" in asyncio.run(measure_with_no_network()).errors[0].message


def test_an_address_written_as_one_number_is_guarded_too():
    with pytest.raises(OSError, match="link-local"):
        network.guarded_socket((socket.AF_INET, socket.SOCK_STREAM, 0, "", ("2852039166", 80)))
