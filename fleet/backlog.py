"""How far behind the taking in of reports is."""

from datetime import datetime, timedelta

import redis
from django.conf import settings
from redis.backoff import NoBackoff
from redis.retry import Retry

from agent.wire import REPORT_QUEUE
from core.models import Heartbeat
from fleet.ingest import heartbeat_name
from fleet.models import Transport

_PATIENCE_SECONDS = 1


def ingest_lags(now: datetime) -> dict[str, timedelta]:
    """Since each transport last had nothing left to take in. One that has never run is left out."""
    transports = {heartbeat_name(transport): transport for transport in Transport.values}
    beats = Heartbeat.objects.filter(name__in=transports).order_by("name")
    return {transports[beat.name]: max(now - beat.at, timedelta(0)) for beat in beats}


def queue_depth() -> int | None:
    """None while Redis is away. Without Redis nothing can wait, since a report is stored before it is answered."""
    if not settings.REDIS_URL:
        return 0
    patience = {"socket_timeout": _PATIENCE_SECONDS, "socket_connect_timeout": _PATIENCE_SECONDS}
    try:
        with redis.Redis.from_url(settings.REDIS_URL, retry=Retry(NoBackoff(), 0), **patience) as client:
            return int(client.llen(REPORT_QUEUE))
    except (redis.RedisError, OSError):
        return None
