"""Rejects a request body that is too large or too slow while it is still arriving.

Django buffers a whole body before any view can reject it, so this is ASGI middleware.
"""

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
# The limits on all the bodies that are buffered at one time. The first UNCOUNTED_BYTES of each body do not count, so
# that uploads cannot crowd out reports.
MAX_BUFFERED_BYTES = 512 * 2**20
MAX_BUFFERED_BYTES_PER_ADDRESS = 256 * 2**20
UNCOUNTED_BYTES = 64 * 2**10
LINGER_SECONDS = 10
_RETRY_SECONDS = 5


@dataclass(frozen=True)
class BodyLimit:
    """The largest body that a route accepts, and the error message for a larger one."""

    max_bytes: int
    too_large: str
    on_too_large: Callable[[], Awaitable[None]] | None = None


def limit_body(application: Application, limit_for: Callable[[str], BodyLimit]) -> Application:
    """Enforce each path's body limit. A rejected body looks like a disconnect to Django, so no view sees part of it."""
    buffered: Counter[str] = Counter()

    async def limited(scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        limit = limit_for(scope["path"])
        body = _LimitedBody(scope, receive, limit, buffered)
        try:
            if not body.rejection:
                await application(scope, body.receive, send)
        finally:
            body.release()
        if not body.rejection:
            return
        if limit.on_too_large and body.rejection.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            await limit.on_too_large()
        await body.rejection.send(scope, send, more_body=True)
        await body.drain()
        await send({"type": "http.response.body"})

    return limited


class _LimitedBody:
    def __init__(self, scope: Mapping[str, Any], receive: Receive, limit: BodyLimit, buffered: Counter[str]) -> None:
        self._receive, self._limit, self._buffered = receive, limit, buffered
        self._address = (scope.get("client") or [""])[0]
        self._now = asyncio.get_running_loop().time
        self._began = self._now()
        self._size = self._counted = 0
        self._is_complete = False
        declared = dict(scope["headers"]).get(b"content-length", b"")
        self.rejection = self._too_large(int(declared) if declared.isdigit() else 0)

    async def receive(self) -> Message:
        if self._is_complete:
            return await self._receive()
        deadline = MAX_PAUSE_SECONDS + min(self._now(), self._began + self._size / MIN_BYTES_PER_SECOND)
        try:
            async with asyncio.timeout_at(deadline):
                message = await self._receive()
        except TimeoutError:
            min_rate = f"{MIN_BYTES_PER_SECOND // 2**10} KiB a second"
            detail = f"a body must arrive at {min_rate} or more, with no pause of {MAX_PAUSE_SECONDS} s"
            self.rejection = LimitResponse(HTTPStatus.REQUEST_TIMEOUT, detail)
        else:
            self._is_complete = not message.get("more_body")
            self._size += len(message.get("body", b""))
            self.rejection = self._too_large(self._size) or self._count_buffered()
        return {"type": "http.disconnect"} if self.rejection else message

    def _too_large(self, size: int) -> LimitResponse | None:
        is_over = size > self._limit.max_bytes
        return LimitResponse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, self._limit.too_large) if is_over else None

    def _count_buffered(self) -> LimitResponse | None:
        if (more := self._size - UNCOUNTED_BYTES - self._counted) <= 0:
            return None
        self._buffered[self._address] += more
        self._counted += more
        for total, max_bytes, qualifier in (
            (self._buffered[self._address], MAX_BUFFERED_BYTES_PER_ADDRESS, "from one address"),
            (self._buffered.total(), MAX_BUFFERED_BYTES, "in all"),
        ):
            if total > max_bytes:
                return too_many_requests(
                    f"gpulse buffers at most {max_bytes // 2**20} MiB at a time {qualifier}", _RETRY_SECONDS
                )
        return None

    def release(self) -> None:
        if self._counted:
            self._buffered -= Counter({self._address: self._counted})

    async def drain(self) -> None:
        """Read and discard the rest of the body.

        Many clients read no response until they have sent everything. Closing earlier would reset the connection, and
        they would never see the error.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while not self._is_complete:
                    self._is_complete = not (await self._receive()).get("more_body")
