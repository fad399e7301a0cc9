"""Reads the response to a generation probe as it arrives, whether or not it is streamed."""

import time
from collections.abc import AsyncIterable, Callable
from typing import Any

from gpulse.clients.http import parse_object
from gpulse.clients.limits import MAX_STREAM_LINE_BYTES, MAX_STREAM_LINES
from gpulse.clients.output_checks import ModelOutput
from gpulse.clients.sse import SseEvent, SseParser

_MAX_CHARACTERS = 64_000
_ERROR_FINISH_REASONS = ("error", "abort")


class CompletionReader:
    """Collects the text, timings, usage and error of one OpenAI-style response.

    Only chunks with text count as tokens, because even a frozen engine sends the headers and a role-only chunk.
    """

    def __init__(self, on_text: Callable[[], object] | None = None) -> None:
        self._on_text = on_text
        self._text = self._reasoning = ""
        self._has_hidden_reasoning = False
        self.sent_at = time.perf_counter()
        self.clock: Callable[[], float] = time.perf_counter  # returns the arrival time of the latest chunk
        self.text_times: list[float] = []
        self.prompt_tokens: int | None = None
        self.counted_tokens: int | None = None
        self.finish_reason: object = None
        self.finished = False
        self.embedding: object = None
        self.error: object = None
        self.error_status: int | None = None

    async def read(self, chunks: AsyncIterable[bytes]) -> None:
        """Read the response to its end. Raises LimitExceeded."""
        parser = SseParser(MAX_STREAM_LINE_BYTES, MAX_STREAM_LINES)
        async for chunk in chunks:
            self._handle_events(self.clock(), parser.feed(chunk))
        self._handle_events(self.clock(), parser.finish())
        body = parse_object(parser.other_text)  # an error, or a response that was not streamed
        self._handle_event(body)
        self.embedding = _first(body.get("data")).get("embedding")
        self.finished = self.finished or bool(body.get("choices")) or self.embedding is not None

    def _handle_events(self, arrived_at: float, events: list[SseEvent]) -> None:
        for field, value in events:
            if field == "error":
                self._handle_event({"error": parse_object(value) or value or "no message"})
            elif value == "[DONE]":
                self.finished = self.finished or bool(self.text_times)
            elif self._handle_event(parse_object(value)):
                self.text_times.append(arrived_at)
                if self._on_text:
                    self._on_text()

    def _handle_event(self, event: dict[str, Any]) -> bool:
        """Record one event, and return whether it contained text."""
        self._record_error(event)
        self._record_usage(event)
        choice = _first(event.get("choices"))
        if reason := choice.get("finish_reason"):
            self.finished, self.finish_reason = True, reason
            if reason in _ERROR_FINISH_REASONS:
                self.error = self.error or f"it ended with the reason {reason}"
        part = _object(choice.get("delta") or choice.get("message"))
        # Some releases of vLLM send the same text in both `reasoning` and `reasoning_content`.
        text, reasoning = (
            choice.get("text") or part.get("content"),
            part.get("reasoning") or part.get("reasoning_content"),
        )
        self._text = (self._text + _text_of(text))[:_MAX_CHARACTERS]
        self._reasoning = (self._reasoning + _text_of(reasoning))[:_MAX_CHARACTERS]
        return bool(text or reasoning)

    def _record_usage(self, event: dict[str, Any]) -> None:
        usage = _object(event.get("usage"))
        self.counted_tokens = _count(usage.get("completion_tokens")) or self.counted_tokens
        # Prefer `prompt_n` to match llama.cpp's metrics, which leave out the cached part of a prompt.
        evaluated = _count(_object(event.get("timings")).get("prompt_n"))
        self.prompt_tokens = evaluated or _count(usage.get("prompt_tokens")) or self.prompt_tokens
        if _object(usage.get("completion_tokens_details")).get("reasoning_tokens"):
            self._has_hidden_reasoning = True

    def _record_error(self, body: dict[str, Any]) -> None:
        error = body.get("error") or (body if body.get("object") == "error" else None)
        if self.error or not isinstance(error, dict):
            self.error = self.error or error
            return
        self.error, code = error.get("message") or "no message", error.get("code") or error.get("http_status_code")
        self.error_status = code if isinstance(code, int) and 400 <= code < 600 else None

    @property
    def tokens(self) -> int:
        """Return the number of output tokens. A chunk may hold several, so the server's count is preferred."""
        return max(self.counted_tokens or 0, len(self.text_times))

    def output(self) -> ModelOutput:
        has_ended = self.finished and self.finish_reason not in ("length", None)
        return ModelOutput(self._text, self._reasoning, self.tokens or None, has_ended, self._has_hidden_reasoning)

    def timings(self) -> dict[str, float | None]:
        times, total = self.text_times, _ms(self.clock() - self.sent_at) if self.finished else None
        return {
            # An embedding has no first token, so its total latency is reported as its TTFT.
            "ttft_ms": _ms(times[0] - self.sent_at) if times else None if self.embedding is None else total,
            "itl_ms": _ms((times[-1] - times[0]) / (self.tokens - 1)) if len(times) > 1 else None,
            "total_ms": total,
        }


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _first(values: object) -> dict[str, Any]:
    return _object(values[0]) if isinstance(values, list) and values else {}


def _text_of(content: object) -> str:
    parts = [_object(part).get("text") for part in content] if isinstance(content, list) else [content]
    return "".join(part for part in parts if isinstance(part, str))


def _count(value: object) -> int | None:
    return min(value, 10**6) if type(value) is int and value > 0 else None


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)
