"""Servers that answer too much. Each is refused by the limit's name, and one that is only large is read."""

import asyncio
import gzip
import itertools
import json
import socket
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from gpulse.clients import http, limits
from gpulse.clients.generation_probe import CHAT_PATH, EMBEDDINGS_PATH, ProbeOutcome, generate
from gpulse.clients.health_check import Health, check_server
from gpulse.clients.http import Client, Fault, RequestFailed
from tests.support.scripted_server import ScriptedServer, recorded, recorded_vllm

GZIP = {"Content-Encoding": "gzip"}
BOMB = gzip.compress(bytes(2**20)) * 4096  # 4 GiB unpacked
TOKEN = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def check(routes):
    with ScriptedServer(recorded_vllm() | routes) as server:
        return asyncio.run(check_server(server.url, deadline_seconds=30))


def series(count, padding=0):
    return "".join(f'vllm:num_requests_running{{n="{n}",pad="{"x" * padding}"}} 1\n' for n in range(count))


@contextmanager
def endless(head, piece, pause=0):
    def serve():
        with suppress(OSError), listener.accept()[0] as connection:
            connection.recv(65536)
            for data in itertools.chain([head], itertools.repeat(piece)):
                connection.sendall(data)
                time.sleep(pause)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(
    ("page", "why"),
    [
        (lambda: series(limits.MAX_SERIES + 1), "over 5,000 of the series"),
        (lambda: series(1, limits.MAX_SERIES_CHARACTERS), "a line of the page is over 64 KiB"),
        (lambda: series(100, 50_000), "are over 4 MiB"),
        (lambda: [b"#" * 2**20] * 9, "over 8 MiB"),
        (lambda: (200, BOMB, GZIP), "compressed"),
    ],
)
def test_a_metrics_page_past_a_limit_is_not_read_in_part_and_the_server_is_still_well(page, why):
    found = check({"/metrics": page()})
    assert (found.health, found.identity.engine, found.metrics) == (Health.OK, "vllm", None)
    assert "is not read, since" in found.detail and why in found.detail


def test_the_page_of_a_server_with_128_engines_is_read():
    page = recorded("metrics-loaded.txt")
    own = "".join(line for line in page.splitlines(keepends=True) if 'engine="0"' in line)
    found = check({"/metrics": "".join(own.replace('engine="0"', f'engine="{n}"') for n in range(128))})
    assert (len(found.metrics.loads), found.metrics.total("running"), found.detail) == (128, 4 * 128, "")


def test_a_long_line_that_is_not_read_costs_nothing_else():
    found = check({"/metrics": f'other{{a="{"x" * 2**21}"}} 1\n{series(3)}'})
    assert (found.metrics.total("running"), found.detail) == (3, "")


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (lambda: {"version": "9", "pad": "x" * limits.MAX_JSON_BYTES}, "over 4 MiB"),
        (lambda: {"version": "9", "pad": [[]] * limits.MAX_JSON_PARTS}, "over 500,000 names and values"),
        (lambda: '{"version": "9", "pad": ' + "[" * 64 + "]" * 64 + "}", "nested more than 64 deep"),
        (lambda: "[" * 100_000, "nested more than 64 deep"),
        (lambda: (200, BOMB, GZIP), "compressed"),
    ],
)
def test_json_past_a_limit_is_not_read_and_the_rest_of_the_check_stands(answer, why):
    found = check({"/version": answer()})
    assert (found.health, found.identity.version, found.metrics.total("running")) == (Health.OK, None, 4)
    assert found.detail.startswith("/version is not read, since") and why in found.detail


def test_json_at_the_limit_of_depth_and_a_list_of_thousands_of_models_are_read():
    [model] = json.loads(recorded("v1-models.json"))["data"]
    models = {"data": [model | {"id": f"lora-{n}"} for n in range(3000)]}
    found = check({"/v1/models": models, "/version": '{"version": "9", "a": [], "b": ' + "[" * 63 + "]" * 63 + "}"})
    assert (found.identity.version, found.identity.models[0], found.detail) == ("9", "lora-0", "")


@pytest.mark.parametrize(
    ("head", "piece", "why"),
    [
        (b"HTTP/1.1 200 OK\r\n", b"A: b\r\n" * 100, "headers are over 64 KiB"),
        (b"", b"HTTP/1.1 102 Processing\r\n\r\n" * 100, "headers are over 64 KiB"),
        (CHUNKED, b"1\r\nx\r\n" * 1000, "over 500 chunks"),
    ],
    ids=["headers", "interim answers", "chunks"],
)
def test_an_answer_that_never_ends_is_refused_before_its_deadline(monkeypatch, head, piece, why):
    monkeypatch.setattr(http, "MAX_BODY_CHUNKS", 500)

    async def fetch(url):
        async with Client() as client:
            await client.request("GET", url, 100)

    with endless(head, piece) as url, pytest.raises(RequestFailed) as raised:
        asyncio.run(fetch(url))
    assert raised.value.fault == Fault.TOO_LARGE and why in raised.value.detail


@pytest.mark.parametrize(
    ("headers", "piece", "why"),
    [
        (b"", b"data: " * 1000, "a line of the response is over 1 MiB"),
        (b"", b": ping\n\n" * 1000, "over 50,000 lines"),
        (b"", b": " + b"x" * 100_000 + b"\n", "over 8 MiB"),
        (b"Content-Encoding: gzip\r\n", BOMB, "compressed"),
    ],
    ids=["line", "lines", "bytes", "compressed"],
)
def test_a_stream_past_a_limit_fails_the_probe(headers, piece, why):
    with endless(b"HTTP/1.1 200 OK\r\n%s\r\n" % headers, piece) as url:
        result = asyncio.run(generate(url, "m", deadline_seconds=100))
    assert (result.outcome, result.fault) == (ProbeOutcome.FAILED, Fault.TOO_LARGE) and why in result.detail


def test_a_trickle_ends_at_the_deadline():
    with endless(b"HTTP/1.1 200 OK\r\n\r\n", b": ping\n\n", pause=0.02) as url:
        assert asyncio.run(generate(url, "m", deadline_seconds=0.3)).outcome == ProbeOutcome.UNANSWERED


def test_the_longest_answer_that_a_probe_may_ask_for_and_a_large_embedding_are_read():
    routes = {CHAT_PATH: TOKEN * 4096 + b"data: [DONE]\n\n"}
    routes[EMBEDDINGS_PATH] = {"data": [{"embedding": [-0.012345678901234567] * 16_384}]}
    with ScriptedServer(routes) as server:
        chat, embedding = (asyncio.run(generate(server.url, "m", path=path, deadline_seconds=30)) for path in routes)
    assert (chat.outcome, chat.tokens) == (ProbeOutcome.ANSWERED, 4096)
    assert (embedding.outcome, embedding.path) == (ProbeOutcome.ANSWERED, EMBEDDINGS_PATH)
