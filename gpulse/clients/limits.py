"""How much another server may answer. Answers are parsed on the loop that all probes share, so each is bounded."""

import re
from collections.abc import AsyncIterable, AsyncIterator

from gpulse.common.json_limits import ShapeOverLimit, check_shape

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
MOST_JSON_PARTS = 500_000  # names and values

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
    try:
        check_shape(body, MOST_JSON_PARTS)
    except ShapeOverLimit as error:
        raise PastLimit(f"the JSON {error}") from None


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
