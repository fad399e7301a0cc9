import pytest

from gpulse.clients.limits import LimitExceeded
from gpulse.clients.sse import SseParser

STREAM = ': ping\r\n\r\ndata: {"a": "é"}\r\n\r\ndata:2\nerror: no slot\n\ndata: [DONE]'.encode()


def parse(chunks, **limits):
    parser = SseParser(**limits)
    return [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish()


@pytest.mark.parametrize("size", [1, 2, 7, len(STREAM)])
def test_the_events_do_not_depend_on_where_chunks_are_split(size):
    chunks = [STREAM[start : start + size] for start in range(0, len(STREAM), size)]
    assert parse(chunks) == [("data", '{"a": "é"}'), ("data", "2"), ("error", "no slot"), ("data", "[DONE]")]


def test_a_body_that_is_not_a_stream_is_kept_up_to_a_limit():
    parser = SseParser()
    assert parser.feed(b': ping\n{\n"error": 1}\n') == []
    assert parser.other_text == '{"error": 1}'
    parser.feed(b"x" * 2**21 + b"\nmore\n")
    assert len(parser.other_text) == 2**20


@pytest.mark.parametrize("chunks", [[b"x" * 1025], [b"x" * 1000, b"x" * 25 + b"\n"], [b"\n" + b"x" * 1025 + b"\n"]])
def test_a_line_over_the_limit_is_refused_whether_or_not_it_has_ended(chunks):
    with pytest.raises(LimitExceeded, match="line of the response is over 1 KiB"):
        parse(chunks, max_line_bytes=1024)


def test_a_stream_at_both_limits_is_read_and_one_more_line_is_refused():
    chunk = (b"data:" + b"x" * 1019 + b"\n") * 3
    assert len(parse([chunk], max_line_bytes=1024, max_lines=3)) == 3
    with pytest.raises(LimitExceeded, match="over 3 lines"):
        parse([chunk, b"\n"], max_lines=3)
