"""An incremental parser for server-sent events, shared by the generation probe, the benchmark and RunPod's logs.

Each `data:` line is one event, without waiting for the blank line that the SSE standard ends an event with. The servers
that gpulse reads put each JSON object on one line, and a token must be timed as soon as its line is complete.
"""

from typing import Literal

from gpulse.clients.limits import MAX_BODY_BYTES, MAX_STREAM_LINE_BYTES, LimitExceeded, format_limit

# A field's name and its value. `error` is not in the standard, but older llama.cpp sends it.
SseEvent = tuple[Literal["data", "error"], str]


class SseParser:
    """Turns the chunks of a response body, split anywhere, into events."""

    def __init__(self, max_line_bytes: int = MAX_BODY_BYTES, max_lines: int | None = None) -> None:
        self._max_line_bytes = max_line_bytes
        self._max_lines = max_lines
        self._line_count = 0
        self._partial_line = bytearray()
        self._other_lines = bytearray()

    @property
    def other_text(self) -> str:
        """Return the first 1 MiB of what was neither an event nor a comment, such as a plain JSON body."""
        return self._other_lines.decode(errors="replace")

    def feed(self, chunk: bytes) -> list[SseEvent]:
        """Return the events that this chunk completes. Raises LimitExceeded."""
        lines = chunk.split(b"\n")
        partial_line = self._partial_line
        if len(partial_line) + len(chunk) > self._max_line_bytes:
            self._check_line_lengths(lines)
        tail = lines.pop()
        if self._max_lines is not None:
            self._line_count += len(lines)
            if self._line_count > self._max_lines:
                raise LimitExceeded(f"the response has over {self._max_lines:,} lines")
        if partial_line and lines:
            lines[0] = bytes(partial_line) + lines[0]
            partial_line.clear()
        if tail:
            partial_line += tail
        return self._parse(lines)

    def finish(self) -> list[SseEvent]:
        """Return the event on the last line, if the body did not end with a newline."""
        return self._parse([bytes(self._partial_line)])

    def _check_line_lengths(self, lines: list[bytes]) -> None:
        if max(len(self._partial_line) + len(lines[0]), *map(len, lines)) > self._max_line_bytes:
            raise LimitExceeded(f"a line of the response is over {format_limit(self._max_line_bytes)}")

    def _parse(self, lines: list[bytes]) -> list[SseEvent]:
        events: list[SseEvent] = []
        for line in lines:
            if not line:
                continue
            if line.startswith(b"data:"):
                events.append(("data", line[5:].strip().decode(errors="replace")))
            elif line.startswith(b"error:"):
                events.append(("error", line[6:].strip().decode(errors="replace")))
            elif not line.startswith(b":"):
                self._other_lines += line[: MAX_STREAM_LINE_BYTES - len(self._other_lines)]
        return events
