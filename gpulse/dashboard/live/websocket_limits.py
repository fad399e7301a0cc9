"""How many sockets this process keeps open, and how fast they may come and talk."""

from collections.abc import Hashable

from gpulse.common.token_bucket import Rate
from gpulse.core.auth.principals import Principal
from gpulse.core.middleware.limit_responses import Refusal, too_many

MOST_SOCKETS, MOST_FOR_AN_ACCOUNT = 2000, 500
OPENINGS = Rate(per_second=20, burst=1000)  # for an account
MESSAGES = Rate(per_second=10, burst=100)  # for a socket
_RETRY_SECONDS = 30


class Seats:
    def __init__(self) -> None:
        self._holders: dict[Hashable, Principal] = {}

    def take(self, socket: Hashable, holder: Principal) -> Refusal | None:
        if wait := OPENINGS.wait_for(holder):
            return too_many(f"too many new sockets from {holder.name}: the limit is {OPENINGS}", wait)
        if sum(other.name == holder.name for other in self._holders.values()) >= MOST_FOR_AN_ACCOUNT:
            return too_many(f"{holder.name} has {MOST_FOR_AN_ACCOUNT:,} live pages open, the limit", _RETRY_SECONDS)
        if len(self._holders) >= MOST_SOCKETS:
            return too_many(f"this server has {MOST_SOCKETS:,} live pages open, the limit", _RETRY_SECONDS)
        self._holders[socket] = holder
        return None

    def give_up(self, socket: Hashable) -> None:
        self._holders.pop(socket, None)


seats = Seats()
