"""Connection limits that an ASGI application cannot enforce: a timeout for headers, and a rate for WebSocket pings."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from gpulse.common.token_bucket import RateLimiter

HEADER_SECONDS = 30
MAX_HEADER_BYTES = 64 * 2**10
MAX_MESSAGE_BYTES = 4 * 2**10
PINGS = RateLimiter(per_second=10, burst=100)


class _HeaderTimeoutProtocol(H11Protocol):
    """Closes a connection whose request headers take too long. uvicorn has no such timeout."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update_timer()

    def handle_events(self) -> None:
        super().handle_events()
        self._update_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._update_timer()

    def _update_timer(self) -> None:
        # uvicorn removes this protocol from `connections` when the connection closes or is upgraded to a WebSocket.
        is_waiting = self in self.connections and (self.cycle is None or self.cycle.response_complete)
        if is_waiting and not self._timer:
            self._timer = self.loop.call_later(HEADER_SECONDS, self.transport.close)
        elif self._timer and not is_waiting:
            self._timer.cancel()
            self._timer = None


class _PingLimitProtocol(WebSocketsSansIOProtocol):
    """Aborts a WebSocket that pings too often, because each pong is buffered even if the client never reads it."""

    def handle_ping(self) -> None:
        if PINGS.throttle(self):
            self.transport.abort()
        else:
            super().handle_ping()


UVICORN_OPTIONS: dict[str, Any] = {
    "http": _HeaderTimeoutProtocol,
    "ws": _PingLimitProtocol,
    "h11_max_incomplete_event_size": MAX_HEADER_BYTES,
    "ws_max_size": MAX_MESSAGE_BYTES,
}
