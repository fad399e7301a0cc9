"""Measures how far ingest is behind the reports that agents have sent."""

import logging
from datetime import datetime, timedelta
from functools import lru_cache
from typing import TYPE_CHECKING

from django.conf import settings

from fleet.ingest.reports import heartbeat_name
from fleet.models import Transport
from gpulse.core import heartbeats
from gpulse.core.db.outages import Outage, classify_outage
from gpulse.protocol.envelope import REPORT_QUEUE

if TYPE_CHECKING:
    from redis import Redis

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 1


def ingest_lags(now: datetime) -> dict[str, timedelta]:
    """Return the time since each transport last had no report waiting. A transport that has never run is left out."""
    beats = heartbeats.read_all()
    return {
        transport: max(now - beat.at, timedelta(0))
        for transport in sorted(Transport.values)
        if (beat := beats.get(heartbeat_name(transport)))
    }


def queue_depth() -> int | None:
    """Return the number of queued reports, or None if Redis is unreachable. Without Redis it is always 0."""
    return queue_state()[0]


def queue_state() -> tuple[int | None, Outage | None]:
    """Return the number of queued reports, and the outage if Redis is unreachable or full."""
    if not settings.REDIS_URL:
        return 0, None
    import redis

    try:
        # Redis refuses any SET while it is full. Otherwise this SET does nothing, since its key never exists.
        pipeline = _client(settings.REDIS_URL).pipeline(transaction=False)
        pipeline.llen(REPORT_QUEUE)
        pipeline.set("gpulse.absent", "", xx=True)
        waiting, set_result = pipeline.execute(raise_on_error=False)
    except (redis.RedisError, OSError) as error:
        if classify_outage(error):  # which the log shows once a minute
            logger.warning("The report queue cannot be measured", exc_info=error)
        return None, Outage.REDIS_AWAY
    if isinstance(waiting, Exception):
        return None, Outage.REDIS_AWAY
    return waiting, classify_outage(set_result)


@lru_cache(maxsize=1)
def _client(url: str) -> "Redis":
    from redis import Redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    timeouts = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS}
    return Redis.from_url(url, retry=Retry(NoBackoff(), 1), **timeouts)
