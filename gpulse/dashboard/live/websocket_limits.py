"""How many sockets this process keeps open, and how fast they may come and talk."""

from collections.abc import Hashable

from gpulse.common.token_bucket import RateLimiter
from gpulse.core.auth.principals import Principal
from gpulse.core.middleware.limit_responses import LimitResponse, too_many_requests

MAX_SOCKETS, MAX_SOCKETS_PER_ACCOUNT = 2000, 500
OPENINGS = RateLimiter(per_second=20, burst=1000)  # for an account
MESSAGES = RateLimiter(per_second=10, burst=100)  # for a socket
_RETRY_SECONDS = 30


class SocketLimiter:
    def __init__(self) -> None:
        self._holders: dict[Hashable, Principal] = {}

    def take(self, socket: Hashable, holder: Principal) -> LimitResponse | None:
        if wait := OPENINGS.wait_for(holder):
            return too_many_requests(f"too many new sockets from {holder.name}: the limit is {OPENINGS}", wait)
        if sum(other.name == holder.name for other in self._holders.values()) >= MAX_SOCKETS_PER_ACCOUNT:
            return too_many_requests(
                f"{holder.name} has {MAX_SOCKETS_PER_ACCOUNT:,} live pages open, the limit", _RETRY_SECONDS
            )
        if len(self._holders) >= MAX_SOCKETS:
            return too_many_requests(f"this server has {MAX_SOCKETS:,} live pages open, the limit", _RETRY_SECONDS)
        self._holders[socket] = holder
        return None

    def give_up(self, socket: Hashable) -> None:
        self._holders.pop(socket, None)


socket_limiter = SocketLimiter()
