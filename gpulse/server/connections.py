"""The limits on a connection that no application can see: how long its headers take, and how often it pings."""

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
    """uvicorn would wait for ever for a request's headers."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def handle_events(self) -> None:
        super().handle_events()
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._watch()

    def _watch(self) -> None:
        # It leaves `connections` when it closes, or becomes a websocket.
        is_waiting = self in self.connections and (self.cycle is None or self.cycle.response_complete)
        if is_waiting and not self._timer:
            self._timer = self.loop.call_later(HEADER_SECONDS, self.transport.close)
        elif self._timer and not is_waiting:
            self._timer.cancel()
            self._timer = None


class _PingLimitProtocol(WebSocketsSansIOProtocol):
    """Each ping's answer is queued, whether or not the other side reads."""

    def handle_ping(self) -> None:
        if PINGS.wait_for(self):
            self.transport.abort()
        else:
            super().handle_ping()


UVICORN_OPTIONS: dict[str, Any] = {
    "http": _HeaderTimeoutProtocol,
    "ws": _PingLimitProtocol,
    "h11_max_incomplete_event_size": MAX_HEADER_BYTES,
    "ws_max_size": MAX_MESSAGE_BYTES,
}
