"""Works out when a failure's impact began. One outage may pass through several states: stuck, down, starting."""

from dataclasses import replace
from datetime import datetime, timedelta

from endpoints.models import State, StatefulModel
from endpoints.snapshot import ReplicaView
from endpoints.state.planned_restarts import crashes_among
from endpoints.state.status import Status
from fleet.models import Engine

# A planned restart may look like an outage for this long, between the port closing and the new process being reported.
_MAX_HANDOVER = timedelta(seconds=60)


def with_impact_start(status: Status, row: StatefulModel, now: datetime, *, on_platform: bool = False) -> Status:
    """Return a failing status with `since` set. If `row` is already in an outage, that outage's start is kept."""
    earlier = row.outage_since
    # On a platform, a starting replica is new and has no failure of its own, so use the row's outage to tell whether it
    # follows one.
    follows_outage = on_platform and earlier and (row.state == State.STARTING or now - earlier > _MAX_HANDOVER)
    if status.is_outage or (status.state == State.STARTING and follows_outage):
        return replace(status, since=min(earlier or status.since or now, now))
    if status.state in (State.DEGRADED, State.UNKNOWN):
        return replace(status, since=min(status.since or now, row.state_since if row.state == status.state else now))
    return status


def outage_start(status: Status, row: StatefulModel, now: datetime) -> datetime | None:
    """Return the value to store in `outage_since`. An `unknown` state does not end an outage."""
    if status.state == State.UNKNOWN:
        return row.outage_since and min(row.outage_since, now)
    return status.since if status.is_outage else None


def stopped_answering_at(replica: ReplicaView) -> datetime | None:
    """Return the earlier of the engine's exit and the first failed health check. None if it was never healthy."""
    observation = replica.observation
    if observation.healthy_at is None or observation.health_since is None:
        return None
    exits = [max(launch.ended_at, observation.healthy_at) for launch in ended_since_healthy(replica) if launch.ended_at]
    return min([observation.health_since, *exits])


def unplanned_restart_since(replica: ReplicaView) -> datetime | None:
    """Return when a loading server failed, or None if this is its first start or a planned restart."""
    ended, earlier = ended_since_healthy(replica), replica.row.outage_since
    if not ended or crashes_among([launch for launch in ended if not launch.was_stopped], replica.launches):
        return stopped_answering_at(replica)
    # The engine was stopped on purpose. The restart still counts as an outage if one was already under way.
    stopped_at = min(launch.ended_at for launch in ended if launch.ended_at)
    return earlier if earlier and stopped_at - earlier > _MAX_HANDOVER else None


def crashed_at(replica: ReplicaView, now: datetime) -> datetime | None:
    """Return when the replica that this starting one replaces on its platform crashed, or None if it did not crash."""
    snapshot, instance = replica.endpoint.row.platform.snapshot, replica.instance
    earliest = ((instance.since if instance else None) or now) - _MAX_HANDOVER
    terminations = snapshot.terminations if snapshot else []
    return max(
        (
            termination.at
            for termination in terminations
            if termination.at > earliest and termination.was_ready is not False
        ),
        default=None,
    )


def ended_since_healthy(replica: ReplicaView) -> list[Engine]:
    """Return the replica's launches that have exited since it last passed a health check."""
    if (healthy_at := replica.observation.healthy_at) is None:
        return []
    earliest = healthy_at - replica.endpoint.timing.interval  # an agent dates an exit only roughly
    return [launch for launch in replica.launches if launch.ended_at and launch.ended_at >= earliest]
