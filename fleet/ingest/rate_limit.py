"""Rate-limits each node's reports, so that a noisy node cannot starve the rest."""

import threading
from dataclasses import dataclass
from datetime import datetime

from fleet.models import Node
from gpulse.protocol.envelope import Envelope

# The limit must allow for an agent that replays its spool of unsent reports, which sends 51 reports an interval.
REPORTS_PER_SECOND = 100
BURST = 2000
BYTES_PER_REPORT = 32 * 1024  # a larger report counts as several
_IDLE_SECONDS = 3600


@dataclass
class _TokenBucket:
    left: float
    filled_at: float  # by the server's clock
    sent_until: float  # the latest report send time up to which tokens have been granted


class NodeRateLimiter:
    """A token bucket for each node, in this process. A node also earns tokens for the time its reports were queued."""

    def __init__(self) -> None:
        self._buckets: dict[str, _TokenBucket] = {}
        self._lock = threading.Lock()

    def admit(self, node: Node, envelope: Envelope, now: datetime) -> bool:
        """Take a report's tokens, or return False.

        Verify the signature first, or anyone could use up a node's tokens.
        """
        clock = now.timestamp()
        sent_at = min(envelope.sent_at_ms / 1000 - node.clock_error.total_seconds(), clock)
        with self._lock:
            if (bucket := self._buckets.get(node.encrypted_key)) is None:
                self._forget_idle(clock)
                heard_at = (node.last_seen or node.enrolled_at).timestamp()
                bucket = self._buckets[node.encrypted_key] = _TokenBucket(BURST, clock, heard_at)
            earned = max(0, clock - bucket.filled_at, sent_at - bucket.sent_until) * REPORTS_PER_SECOND
            bucket.left = min(BURST, bucket.left + earned)
            bucket.filled_at, bucket.sent_until = clock, max(bucket.sent_until, sent_at)
            if bucket.left < 1:
                return False
            bucket.left -= max(1, len(envelope.report) / BYTES_PER_REPORT)
            return True

    def charge(self, node: Node, reports: float) -> None:
        """Take more tokens, counted in reports, for the extra work that an admitted report has caused."""
        with self._lock:
            self._buckets[node.encrypted_key].left -= reports

    def _forget_idle(self, clock: float) -> None:
        if len(self._buckets) % 1000 == 0:
            self._buckets = {
                key: bucket for key, bucket in self._buckets.items() if clock - bucket.filled_at < _IDLE_SECONDS
            }
