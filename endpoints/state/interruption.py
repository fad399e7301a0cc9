"""Tracks since when an endpoint that was serving has had no ready replica, whether or not the restart was planned."""

from collections.abc import Collection
from datetime import datetime, timedelta

from pydantic import BaseModel

from endpoints.models import State
from endpoints.state.endpoint import EndpointStatuses
from endpoints.state.stall import find_stall
from endpoints.state.status import AVAILABLE_STATES

_AWAKE = (State.SERVING, State.SATURATED, State.DEGRADED)
_READY = (*_AWAKE, State.SLEEPING)
# Service may have ended this long before a health check or a poll of the platform shows it, at the default interval.
_DETECTION_LAG = timedelta(seconds=10)


class Interruption(BaseModel):
    """The parts of an endpoint that are expected to serve, and since when one of them has had no ready replica.

    Parts are tracked separately, because a ready router serves nothing without its engine, and one model may be scaled
    to zero while another serves. `since` is None in a first start or a cold start, and while any replica of each part
    is ready, even if that is fewer than `min_ready`.
    """

    serving_parts: list[str] = []
    since: datetime | None = None

    def update(self, statuses: EndpointStatuses, now: datetime) -> None:
        state, expected = statuses.endpoint.state, set(self.serving_parts)
        ready, awake = _parts_in(statuses, _READY), _parts_in(statuses, _AWAKE)
        if state in (State.SLEEPING, State.SCALED_TO_ZERO):
            expected = set()
        elif state in AVAILABLE_STATES and ready:  # an endpoint is also `degraded` while its last replicas drain
            expected = awake
        self.serving_parts = sorted(expected | awake)
        if expected <= ready:
            self.since = None
        elif self.since is None:
            self.since = _service_ended_at(statuses, now)


def _parts_in(statuses: EndpointStatuses, states: Collection[State]) -> set[str]:
    """Return the names of the parts that have a replica in one of these states. A sole part's name is empty."""
    instances = (replica.instance for replica, status in statuses.replicas if status.state in states)
    return {(instance and instance.part) or "" for instance in instances}


def _service_ended_at(statuses: EndpointStatuses, now: datetime) -> datetime:
    """Return when the last replica stopped serving. Call it in the first pass that finds none ready."""
    failed_at = max(
        status.since if status.is_outage and status.since else now
        for status in (statuses.endpoint, *(status for _, status in statuses.replicas))
    )
    # An engine that hung may have been restarted before it counted as stuck.
    stalls = (find_stall(replica.observation, timedelta(0)) for replica, _ in statuses.replicas)
    stalled_for = min((stall.length if stall else timedelta(0) for stall in stalls), default=timedelta(0))
    return min(failed_at, now - _DETECTION_LAG - stalled_for)
