"""Tells an agent that reports through Celery which of its reports are stored.

The answer is looked up in the node's time series, so ingest needs to record nothing extra.
"""

from datetime import datetime
from functools import lru_cache

from django.conf import settings
from pydantic import ValidationError

from fleet import history
from fleet.ingest.availability import QUEUE_UNAVAILABLE
from fleet.ingest.reports import admitted_signer, charge, heartbeat_name, malformed
from fleet.models import Node, Transport
from gpulse.core import heartbeats
from gpulse.protocol.envelope import Envelope, Receipt, ReceiptRequest

MAX_RECEIPTS_PER_SECOND = 40  # for the whole fleet; each receipt tells its agent how often to ask
_COST_PER_REPORT = 0.2  # for each report asked about, against a rate limit in which storing a report costs 1
_FLEET_SIZE_CACHE_SECONDS = 300


def receipt_for(envelope: Envelope, now: datetime) -> Receipt:
    """Return the receipt for a signed request. Raise ReportRefusal where ingest would refuse a report."""
    node = admitted_signer(envelope, now)
    try:
        reports = ReceiptRequest.model_validate_json(envelope.report).receipt_for
    except ValidationError as error:
        raise malformed(error) from None
    charge(node, len(reports) * _COST_PER_REPORT)
    # The lag is read first. Otherwise a report that is stored between the two reads would seem to be lost.
    lag_seconds = _queue_lag_seconds(now)
    return Receipt(
        stored=history.are_stored(node, reports),
        queue_lag_seconds=lag_seconds,
        min_interval_seconds=_fleet_size(now.timestamp() // _FLEET_SIZE_CACHE_SECONDS) / MAX_RECEIPTS_PER_SECOND,
    )


def _queue_lag_seconds(now: datetime) -> float | None:
    if not settings.REDIS_URL:  # no worker will ever read the agent's broker
        return 0
    # If the workers cannot reach Redis but the agent can, this makes the agent resend its reports by HTTP(S).
    beats = heartbeats.read_all()
    names = (heartbeat_name(Transport.CELERY), QUEUE_UNAVAILABLE)
    emptied_at = max((beats[name].at for name in names if name in beats), default=None)
    return max((now - emptied_at).total_seconds(), 0) if emptied_at else None


@lru_cache(maxsize=1)
def _fleet_size(period: float) -> int:
    """Count the nodes that report by Celery. `period` is the cache key, so they are counted once in each period."""
    return Node.objects.filter(transport=Transport.CELERY).count()
