"""Tracks when ingest was able to receive reports, so that an outage of gpulse does not count against a node."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from django.conf import settings
from django.utils import timezone

from fleet.ingest.reports import heartbeat_name
from fleet.models import Node, Transport
from gpulse.core import heartbeats
from gpulse.core.db.outages import Outage
from gpulse.core.models import Heartbeat

# The heartbeat of workers that are running but cannot use Redis. Agents then report by HTTP(S).
QUEUE_UNAVAILABLE = "queue-unavailable"
_HEARTBEAT_PAUSE_SECONDS = heartbeats.MAX_PAUSE_AFTER_FAILURE.total_seconds() + 1
_REMEMBERED_SECONDS = 15
_STALLED_SECONDS = 1  # a batch of reports normally takes milliseconds


class HttpIngestHeartbeat:
    """One web process's share of the HTTP ingest heartbeat.

    It stops beating after a report fails to be stored. On a full disk the small heartbeat might still be written, and
    would wrongly show that reports can be received. It also skips its beats while a batch of reports is stalled, as on
    a locked row, since every other report waits behind that batch.
    """

    def __init__(self) -> None:
        self._failure: tuple[float, Outage] | None = None
        self._stalled_at = math.inf
        heartbeats.record_interruption(heartbeat_name(Transport.HTTP))

    @contextmanager
    def storing_batch(self) -> Iterator[None]:
        self._stalled_at = time.monotonic() + _STALLED_SECONDS
        try:
            yield
        finally:
            self._stalled_at = math.inf

    def note_failure(self, outage: Outage) -> None:
        self._failure = (time.monotonic(), outage)
        heartbeats.record_interruption(heartbeat_name(Transport.HTTP))

    def failure(self, within_seconds: float = _REMEMBERED_SECONDS) -> Outage | None:
        return self._failure[1] if self._failure and time.monotonic() - self._failure[0] < within_seconds else None

    def beat(self) -> None:
        if not self.failure(_HEARTBEAT_PAUSE_SECONDS) and time.monotonic() < self._stalled_at:
            heartbeats.beat(heartbeat_name(Transport.HTTP), timezone.now())


http_ingest = HttpIngestHeartbeat()


def ingest_heartbeat_for(node: Node, heartbeats: Mapping[str, Heartbeat]) -> Heartbeat | None:
    """Return the period in which ingest could have received this node's reports.

    Both transports must have been up: an agent that last used HTTP(S) may have gone back to the broker since. While
    Redis is down, HTTP(S) alone counts.
    """
    own = heartbeats.get(heartbeat_name(node.transport or Transport.HTTP))
    queue, unavailable = heartbeats.get(heartbeat_name(Transport.CELERY)), heartbeats.get(QUEUE_UNAVAILABLE)
    if unavailable and node.transport != Transport.DCGM and (queue is None or unavailable.at > queue.at):
        own, queue = heartbeats.get(heartbeat_name(Transport.HTTP)), unavailable
    if not settings.REDIS_URL or node.transport == Transport.DCGM:
        return own
    # The queue has no heartbeat until it has first been emptied, and the node's reports may be waiting in it.
    return own and queue and Heartbeat(since=max(own.since, queue.since), at=min(own.at, queue.at))
