"""Notes that gpulse itself is loading an endpoint, so that the rules about load do not blame its users."""

from collections.abc import Mapping
from datetime import datetime

from endpoints.observations.traffic_buckets import WINDOW
from endpoints.snapshot import EndpointView
from gpulse.core import heartbeats as vitals
from gpulse.core.models import Heartbeat

_PROBES_JUDGED = 5


def record_load_test(endpoint_id: int, now: datetime) -> None:
    """To be called for as long as the load lasts. A process that dies thus mutes nothing for good."""
    vitals.beat(_heartbeat_name(endpoint_id), now)


def is_load_tested(endpoint: EndpointView, heartbeats: Mapping[str, Heartbeat], now: datetime) -> bool:
    """Until the load has left the tallies and the probes that rules look back on."""
    last = heartbeats.get(_heartbeat_name(endpoint.row.pk))
    timing = endpoint.timing
    return last is not None and now - last.at <= max(WINDOW + timing.interval, _PROBES_JUDGED * timing.probe_interval)


def _heartbeat_name(endpoint_id: int) -> str:
    return f"load-test:{endpoint_id}"
