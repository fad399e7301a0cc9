"""How much another server may answer. Answers are parsed on the loop that all probes share, so each is bounded."""

import json
import re
from collections.abc import AsyncIterable, AsyncIterator

_KIB, _MIB = 2**10, 2**20
_JSON_START = re.compile(rb"\s*+[{\[]")

MOST_HEAD_BYTES = 64 * _KIB
MOST_BODY_BYTES = 8 * _MIB
MOST_BODY_PIECES = 50_000

# Of the lines of a metrics page that are read. The others are only passed over.
MOST_SERIES = 5000
MOST_SERIES_CHARACTERS = 64 * _KIB
MOST_CHARACTERS_OF_ALL_SERIES = 4 * _MIB

MOST_JSON_BYTES = 4 * _MIB
MOST_JSON_VALUES = 250_000
MOST_JSON_DEPTH = 64

MOST_STREAM_LINE_BYTES = _MIB  # an embedding is one line
MOST_STREAM_LINES = 50_000


class PastLimit(Exception):
    """Its message names the limit, and quotes nothing of the answer."""


def size(count: int) -> str:
    return f"{count // _MIB} MiB" if count >= _MIB else f"{count // _KIB} KiB"


def check_json(body: bytes) -> None:
    """Raises PastLimit. What is not JSON passes."""
    if not _JSON_START.match(body):
        return
    if len(body) > MOST_JSON_BYTES:
        raise PastLimit(f"the JSON is over {size(MOST_JSON_BYTES)}")
    # Counted before parsing, since `[],` takes twenty times its size in memory.
    containers = body.count(b"[") + body.count(b"{")
    if containers + body.count(b",") > MOST_JSON_VALUES:
        raise PastLimit(f"the JSON has over {MOST_JSON_VALUES:,} values")
    if containers > MOST_JSON_DEPTH and _is_too_deep(body):
        raise PastLimit(f"the JSON is nested over {MOST_JSON_DEPTH} deep")


def _is_too_deep(body: bytes) -> bool:
    try:
        level = [json.loads(body.decode(errors="replace"))]
    except (ValueError, RecursionError) as error:
        return isinstance(error, RecursionError)
    for _ in range(MOST_JSON_DEPTH):
        inside = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        if not (level := [one for group in inside for one in group if isinstance(one, dict | list)]):
            return False
    return True


async def bounded_lines(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """The same chunks, until a line is too long or there are too many. Raises PastLimit."""
    lines = unfinished = 0
    async for chunk in chunks:
        lengths = [*map(len, chunk.split(b"\n"))]
        lengths[0] += unfinished
        lines, unfinished = lines + len(lengths) - 1, lengths[-1]
        if max(lengths) > MOST_STREAM_LINE_BYTES:
            raise PastLimit(f"a line of the answer is over {size(MOST_STREAM_LINE_BYTES)}")
        if lines > MOST_STREAM_LINES:
            raise PastLimit(f"the answer has over {MOST_STREAM_LINES:,} lines")
        yield chunk
