import asyncio
import json
from types import SimpleNamespace

import pytest

from gpulse.clients import completion_reader as streams
from gpulse.clients.access import Access
from gpulse.clients.generation_probe import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    DEFAULT_PROMPT,
    EMBEDDINGS_PATH,
    ProbeOutcome,
    generate,
)
from tests.support.scripted_server import HANG, ScriptedServer, recorded

DONE = "data: [DONE]\n\n"


def event(**choice):
    return f"data: {json.dumps({'choices': [choice]})}\n\n"


ROLE = event(delta={"role": "assistant", "content": ""})


def probe(answer, deadline_seconds=10, question=DEFAULT_PROMPT, path=CHAT_PATH, **routes):
    options = {"access": Access("hunter2"), "question": question, "path": path, "deadline_seconds": deadline_seconds}
    with ScriptedServer({CHAT_PATH: answer} | routes) as server:
        return asyncio.run(generate(server.url, "m", **options)), server


def test_a_recorded_stream_is_answered_and_the_request_is_tiny():
    result, server = probe(recorded("chat-stream.sse"))
    assert result.outcome == ProbeOutcome.ANSWERED
    assert 0 < result.ttft_ms <= result.total_ms
    assert (server.requests[0].body["max_tokens"], server.requests[0].body["stream"]) == (8, True)


def test_latency_is_taken_at_text_and_divided_by_the_servers_own_token_count(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(streams, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    usage = 'data: {"choices": [], "usage": {"completion_tokens": 5}}\n\n'
    text = event(delta={"content": "é"})
    script = [(0.01, ROLE), (0.02, ": ping\n\n"), (0.29, text[:9]), (0.3, text[9:]), (0.5, text), (0.6, usage + DONE)]

    async def chunks():
        for moment, piece in script:
            clock.now = moment
            yield piece.encode()

    stream = streams.CompletionReader()
    asyncio.run(stream.read(chunks()))
    assert stream.timings() == {"ttft_ms": 300, "itl_ms": 50, "total_ms": 600}


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_counts_as_text(field):
    assert probe([ROLE, event(delta={field: "hm"}), DONE])[0].ttft_ms is not None


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        ([ROLE, HANG], ProbeOutcome.UNANSWERED),
        ((504, "gateway timeout"), ProbeOutcome.UNANSWERED),
        ([event(delta={"content": "1"}), HANG], ProbeOutcome.UNANSWERED),
        (
            {"object": "error", "message": "The model does not support Chat Completions API", "code": 400},
            ProbeOutcome.REFUSED,
        ),
        ((501, {"error": {"message": "The model does not support Chat Completions API"}}), ProbeOutcome.REFUSED),
        ([ROLE, event(delta={}, finish_reason="length"), DONE], ProbeOutcome.ANSWERED),
        ({"choices": [{"message": {"content": "not streamed"}}]}, ProbeOutcome.ANSWERED),
        (recorded("chat-stream-engine-dead.sse"), ProbeOutcome.FAILED),
        ([ROLE], ProbeOutcome.FAILED),
        (
            [event(delta={"content": "1"}), 'data: {"error": "CUDA error", "error_type": "generation"}'],
            ProbeOutcome.FAILED,
        ),
        ('data: {"error": {"message": "Model is overloaded", "http_status_code": 429}}', ProbeOutcome.REFUSED),
        ([event(delta={"content": "1"}), 'error: {"code": 500, "message": "no slot"}\n\n', DONE], ProbeOutcome.FAILED),
        ([event(delta={"content": "1"}, finish_reason="abort"), DONE], ProbeOutcome.FAILED),
        ("<html>", ProbeOutcome.FAILED),
        ((500, ""), ProbeOutcome.FAILED),
        ((401, ""), ProbeOutcome.REFUSED),
        ((404, {"error": {"message": "no such model"}}), ProbeOutcome.REFUSED),
        ((429, ""), ProbeOutcome.REFUSED),
    ],
)
def test_status_200_proves_nothing_and_a_refusal_is_no_failure(answer, outcome):
    assert probe(answer, deadline_seconds=1)[0].outcome == outcome


def test_a_model_with_no_chat_template_is_probed_by_completions():
    result, server = probe((400, "no chat template"), **{COMPLETIONS_PATH: [event(text="1"), DONE]})
    assert (result.outcome, result.path, "prompt" in server.requests[1].body) == (
        ProbeOutcome.ANSWERED,
        COMPLETIONS_PATH,
        True,
    )


def test_a_key_that_the_server_repeats_is_not_kept():
    result, _ = probe((401, {"error": {"message": "hunter2 is wrong\0\n"}}))
    assert result.detail == "status 401: [removed] is wrong"


def test_an_embedding_model_is_found_by_trying_and_then_asked_directly():
    routes = {COMPLETIONS_PATH: (501, ""), EMBEDDINGS_PATH: {"data": [{"embedding": [0.1, -0.2]}]}}
    result, server = probe((400, ""), **routes)
    assert (result.path, result.ttft_ms, len(server.paths)) == (EMBEDDINGS_PATH, result.total_ms, 3)
    assert probe((400, ""), path=result.path, **routes)[1].paths == [EMBEDDINGS_PATH]


def test_a_field_that_the_server_objects_to_is_changed_once():
    _, server = probe((400, {"error": {"message": "Use max_completion_tokens instead of max_tokens"}}))
    assert [request.body.get("max_completion_tokens") for request in server.requests[:3]] == [None, 8, None]
