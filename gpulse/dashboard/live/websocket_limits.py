"""Limits the number of open websockets, the rate of new ones, and the rate of their messages."""

from collections.abc import Hashable

from gpulse.common.token_bucket import RateLimiter
from gpulse.core.auth.principals import Principal
from gpulse.core.middleware.limit_responses import LimitResponse, too_many_requests

MAX_SOCKETS = 2000
MAX_SOCKETS_PER_ACCOUNT = 500
OPENINGS = RateLimiter(per_second=20, burst=1000)  # per account
MESSAGES = RateLimiter(per_second=10, burst=100)  # per socket
_RETRY_SECONDS = 30


class SocketLimiter:
    def __init__(self) -> None:
        self._principals: dict[Hashable, Principal] = {}

    def acquire(self, socket: Hashable, principal: Principal) -> LimitResponse | None:
        """Count the socket as open and return None, or return the 429 response that refuses it."""
        if wait := OPENINGS.throttle(principal):
            return too_many_requests(f"too many new sockets from {principal.name}: the limit is {OPENINGS}", wait)
        if sum(other.name == principal.name for other in self._principals.values()) >= MAX_SOCKETS_PER_ACCOUNT:
            return too_many_requests(
                f"{principal.name} has {MAX_SOCKETS_PER_ACCOUNT:,} live pages open, the limit", _RETRY_SECONDS
            )
        if len(self._principals) >= MAX_SOCKETS:
            return too_many_requests(f"this server has {MAX_SOCKETS:,} live pages open, the limit", _RETRY_SECONDS)
        self._principals[socket] = principal
        return None

    def release(self, socket: Hashable) -> None:
        self._principals.pop(socket, None)


socket_limiter = SocketLimiter()
