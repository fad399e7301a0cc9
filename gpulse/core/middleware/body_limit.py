"""Django stores a request's whole body before any view can refuse it. This refuses one while it is still arriving."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from gpulse.core.middleware.limit_responses import LimitResponse, Message, Send, too_many_requests

__all__ = ["Application", "BodyLimit", "Receive", "Send", "limit_body"]

Receive = Callable[[], Awaitable[Message]]
Application = Callable[[Any, Any, Any], Awaitable[None]]

MAX_PAUSE_SECONDS = 30
MIN_BYTES_PER_SECOND = 8 * 2**10
# Of all the bodies that are held at one time. Each one's start is free, so that uploads cannot crowd reports out.
MAX_BUFFERED_BYTES, MAX_BUFFERED_BYTES_PER_ADDRESS, UNCOUNTED_BYTES = 512 * 2**20, 256 * 2**20, 64 * 2**10
LINGER_SECONDS = 10
_RETRY_SECONDS = 5


@dataclass(frozen=True)
class BodyLimit:
    max_bytes: int
    too_large: str
    on_too_large: Callable[[], Awaitable[None]] | None = None


def limit_body(application: Application, limit_for: Callable[[str], BodyLimit]) -> Application:
    """Django is told that the client has gone, so no view ever sees part of a body."""
    held: Counter[str] = Counter()

    async def limited(scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        limit = limit_for(scope["path"])
        body = _LimitedBody(scope, receive, limit, held)
        try:
            if not body.refusal:
                await application(scope, body.receive, send)
        finally:
            body.release_references()
        if not body.refusal:
            return
        if limit.on_too_large and body.refusal.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            await limit.on_too_large()
        await body.refusal.send(scope, send, more_body=True)
        await body.drop_rest()
        await send({"type": "http.response.body"})

    return limited


class _LimitedBody:
    def __init__(self, scope: Mapping[str, Any], receive: Receive, limit: BodyLimit, held: Counter[str]) -> None:
        self._receive, self._limit, self._held = receive, limit, held
        self._address = (scope.get("client") or [""])[0]
        self._now = asyncio.get_running_loop().time
        self._began = self._now()
        self._size = self._counted = 0
        self._is_whole = False
        declared = dict(scope["headers"]).get(b"content-length", b"")
        self.refusal = self._too_large(int(declared) if declared.isdigit() else 0)

    async def receive(self) -> Message:
        if self._is_whole:
            return await self._receive()
        deadline = MAX_PAUSE_SECONDS + min(self._now(), self._began + self._size / MIN_BYTES_PER_SECOND)
        try:
            async with asyncio.timeout_at(deadline):
                message = await self._receive()
        except TimeoutError:
            slowest = f"{MIN_BYTES_PER_SECOND // 2**10} KiB a second"
            detail = f"a body must arrive at {slowest} or more, with no pause of {MAX_PAUSE_SECONDS} s"
            self.refusal = LimitResponse(HTTPStatus.REQUEST_TIMEOUT, detail)
        else:
            self._is_whole = not message.get("more_body")
            self._size += len(message.get("body", b""))
            self.refusal = self._too_large(self._size) or self._hold()
        return {"type": "http.disconnect"} if self.refusal else message

    def _too_large(self, size: int) -> LimitResponse | None:
        is_over = size > self._limit.max_bytes
        return LimitResponse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, self._limit.too_large) if is_over else None

    def _hold(self) -> LimitResponse | None:
        if (more := self._size - UNCOUNTED_BYTES - self._counted) <= 0:
            return None
        self._held[self._address] += more
        self._counted += more
        for total, most, whose in (
            (self._held[self._address], MAX_BUFFERED_BYTES_PER_ADDRESS, "from one address"),
            (self._held.total(), MAX_BUFFERED_BYTES, "in all"),
        ):
            if total > most:
                return too_many_requests(
                    f"gpulse takes in at most {most // 2**20} MiB at a time {whose}", _RETRY_SECONDS
                )
        return None

    def release_references(self) -> None:
        if self._counted:
            self._held -= Counter({self._address: self._counted})

    async def drop_rest(self) -> None:
        """Many clients read no answer until they have sent everything, and closing on them would reset it away."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while not self._is_whole:
                    self._is_whole = not (await self._receive()).get("more_body")
