import json

import pytest

from gpulse.bench.request_record import BadResponse, RequestRecord, TokenTimer
from tests.support.scripted_server import recorded
from tests.support.shared import shared_files

DONE = b"data: [DONE]\n\n"


def chunk(finish_reason=None, **delta):
    return event(choices=[{"delta": delta, "finish_reason": finish_reason}])


def event(**fields):
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n".encode()


def usage(tokens):
    return event(choices=[], usage={"prompt_tokens": 7, "completion_tokens": tokens})


def read(*pieces):
    """Piece n arrives at second n."""
    exchange = RequestRecord(5, 5)
    reader = TokenTimer(exchange, keep_text=True)
    for second, piece in enumerate(pieces, start=1):
        reader.feed(piece, second)
    reader.finish(len(pieces))
    return exchange


@pytest.mark.parametrize("field", ["content", "reasoning", "reasoning_content", "tool_calls"])
def test_the_first_text_is_timed_and_not_a_comment_or_a_role(field):
    exchange = read(b": ping\n\n", chunk(role="assistant", content=""), chunk(**{field: "a"}), chunk("stop"), DONE)
    assert (exchange.ttft_seconds, exchange.e2el_seconds, exchange.output_tokens) == (3, 3, 1)


def test_usage_counts_the_tokens_of_chunks_that_hold_several():
    exchange = read(chunk(content="a b c"), chunk(content=" d e"), chunk("length"), usage(5), DONE)
    assert (exchange.output_tokens, exchange.input_tokens, exchange.tpot_seconds) == (5, 7, 0.25)


def test_an_empty_chunk_is_a_token_only_where_usage_says_so():
    pieces = (chunk(content="a"), chunk(content=""), chunk("length", content=""))
    assert list(read(*pieces, usage(3)).chunk_times) == [1, 2, 3]
    assert list(read(*pieces, usage(1)).chunk_times) == list(read(*pieces).chunk_times) == [1]


def test_a_lone_special_token_is_an_answer():
    assert read(chunk("length", content=""), usage(1), DONE).is_textless


def test_events_may_be_split_anywhere_and_end_in_crlf():
    stream = (chunk(content="é") + chunk("stop", content="✓")).replace(b"\n", b"\r\n").replace(b"data: ", b"data:")
    assert read(*(bytes([byte]) for byte in stream)).text == "é✓"


@pytest.mark.parametrize(
    ("pieces", "error"),
    [
        ([recorded("chat-stream-engine-dead.sse").encode()], "200 stream: EngineCore encountered"),
        ([chunk(content="a"), event(error="overloaded"), DONE], "overloaded"),
        ([chunk(content="a"), event(object="error", message="too long"), DONE], "too long"),
        ([b'error: {"message": "no slot"}\n\n'], "no slot"),
        ([chunk(content="a"), chunk("abort"), DONE], "reason abort"),
        ([chunk(content="a"), chunk(content="b")], "ended before"),
        ([chunk(role="assistant"), chunk("stop"), DONE], "no text"),
        ([chunk(content="a"), b'data: {"choi'], "broken event"),
        ([event(choices=[7]), DONE], "broken event"),
        ([b'{"error": {"message": "no quota"}}'], "no quota"),
        ([b"<html>Sign in</html>"], "not a stream"),
        ([b"x" * 2**22] * 3, "over 8 MiB"),
    ],
)
def test_a_200_can_be_a_failure(pieces, error):
    with pytest.raises(BadResponse, match=error):
        read(*pieces)


@pytest.mark.parametrize("path", shared_files("captures", "*/chat-stream.sse"))
def test_real_servers_have_a_chunk_for_each_token(path):
    exchange = read(path.read_bytes())
    assert exchange.text.startswith("The capital")
    assert exchange.completion_tokens == len(exchange.chunk_times)
