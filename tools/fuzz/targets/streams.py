"""Fuzzes the reader of an engine's response to a generation probe, streamed or not."""

import asyncio
import json
import random
from collections.abc import AsyncIterator
from functools import cache

from gpulse.clients.completion_reader import CompletionReader
from gpulse.clients.http import one_line
from gpulse.clients.output_checks import is_degenerate_vector
from tools.fuzz.mutations import chunks, mutate_text
from tools.fuzz.targets import FIXTURES

_PLAIN = [
    {"choices": [{"message": {"content": "1, 2", "reasoning_content": "so"}, "finish_reason": "stop"}]},
    {"choices": [{"text": "!!!!!!!"}], "usage": {"completion_tokens_details": {"reasoning_tokens": 3}}},
    {"data": [{"embedding": [0.25, -1, None]}], "usage": {"prompt_tokens": 7}},
    {"object": "error", "message": "no such model", "code": 404},
    {"choices": [{"text": "1"}], "usage": {"prompt_tokens": True, "completion_tokens": True}},
]
_LOOP = asyncio.new_event_loop()


@cache
def seeds() -> list[bytes]:
    recorded = [path.read_bytes() for path in sorted(FIXTURES.glob("*/*.sse"))]
    return [*recorded, *(json.dumps(body, indent=1).encode() for body in _PLAIN), b'error: {"code": 503}\n\n']


def mutate(data: bytes, choices: random.Random) -> bytes | None:
    return mutate_text(data, seeds(), choices)


def check(data: bytes) -> None:
    stream = _read([data])
    assert _seen(stream) == _seen(_read(chunks(data))), "what was read depends on how it arrived"
    for count in (stream.tokens, stream.prompt_tokens, stream.error_status):
        assert count is None or (type(count) is int and 0 <= count <= 10**6), f"{count!r} is not a count"
    assert all(value is None or value >= 0 for value in stream.timings().values())
    reply = stream.output()
    reply.contains("1")
    for shown in (stream.error, reply.answer, reply.degenerate_part):
        one_line(shown).encode()
    if isinstance(stream.embedding, list):
        is_degenerate_vector(stream.embedding)


def _read(parts: list[bytes]) -> CompletionReader:
    async def arriving() -> AsyncIterator[bytes]:
        for part in parts:
            yield part

    stream = CompletionReader()
    _LOOP.run_until_complete(stream.read(arriving()))
    return stream


def _seen(stream: CompletionReader) -> str:
    """Return the result as text, so that NaN compares equal to itself."""
    ending = (stream.finished, stream.finish_reason, stream.error, stream.error_status)
    return repr((stream.output(), len(stream.text_times), stream.prompt_tokens, stream.embedding, ending))
