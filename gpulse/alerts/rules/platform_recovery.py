"""Works out when the replicas that exited on a platform were back: restarted, replaced or no longer wanted."""

from datetime import datetime, timedelta

from endpoints.models import State
from endpoints.probe_policy import why_not_checked
from endpoints.snapshot import EndpointView, ReplicaView
from endpoints.state.recovery import replica_serving_since
from gpulse.alerts.rules.base import RuleContext

# An exit is dated by its node's clock, so a health check from just before the exit may seem to come after it.
CLOCK_ERROR = timedelta(seconds=10)
# A replacement may be created while the replica that it replaces is still shutting down.
_MAX_OVERLAP = timedelta(minutes=1)


def back_after(exited_at: datetime, serving_since: datetime | None, seen_at: datetime | None) -> datetime | None:
    """Return when a server was back after an exit, given since when it has served and when it was last seen."""
    if serving_since is None or seen_at is None or seen_at < exited_at:
        return None
    if serving_since >= exited_at:
        return serving_since
    # The stored state never showed the outage, so the server was back before the next health check.
    return seen_at if seen_at >= exited_at + CLOCK_ERROR else None


def return_times(endpoint: EndpointView, context: RuleContext) -> list[datetime | None]:
    """Return when each replica that exited was back, with None for each that is still missing."""
    snapshot = endpoint.row.platform.snapshot
    last_exits = {ended.instance: ended.at for ended in snapshot.terminations} if snapshot else {}
    current = {replica.row.key: replica for replica in endpoint.replicas if replica.row.state != State.DRAINING}
    times = [replica_serving_since(replica, context.now) for replica in recovering_replicas(endpoint)]
    spare = list(current.values())  # each can replace one replica
    for key, exited_at in sorted(last_exits.items(), key=lambda pair: pair[1], reverse=True):
        if replica := current.get(key):
            back_at = _restarted_at(replica, exited_at, context.now)
            # If it came back long ago, whatever is wrong with it now is another incident.
            is_old = context.now - exited_at >= context.settings.stable_after
            if back_at or not (is_old and _was_healthy_after(replica, exited_at)):
                times.append(back_at)
            continue
        former = next((replica for replica in endpoint.servers if replica.row.key == key), None)
        successors = [replica for replica in spare if _may_replace(replica, exited_at)]
        served = [replica for replica in successors if _has_served(replica, exited_at, context)]
        if served:
            spare.remove(served[0])
            times += filter(None, [replica_serving_since(served[0], context.now)])
        elif successors or _lacks_replicas(endpoint, len(current)):
            times.append(None)
        elif former:  # its workload no longer wants it
            times.append(former.row.retired_at or former.row.state_since)
    return times


def recovering_replicas(endpoint: EndpointView) -> list[ReplicaView]:
    """Return the replicas that are ready after a crash loop, but have not yet stayed so for long."""
    return [replica for replica in endpoint.replicas if replica.instance and replica.instance.is_recovering]


def _restarted_at(replica: ReplicaView, exited_at: datetime, now: datetime) -> datetime | None:
    is_reached = replica.observation.healthy_at is not None and not why_not_checked(replica.row)
    seen_at = replica.observation.checked_at if is_reached else replica.endpoint.row.platform.read_at
    return back_after(exited_at, replica_serving_since(replica, now), seen_at)


def _was_healthy_after(replica: ReplicaView, exited_at: datetime) -> bool:
    healthy_at = replica.observation.healthy_at
    return healthy_at is not None and healthy_at > exited_at + CLOCK_ERROR


def _has_served(successor: ReplicaView, exited_at: datetime, context: RuleContext) -> bool:
    is_old = context.now - exited_at >= context.settings.stable_after
    return bool(replica_serving_since(successor, context.now)) or (is_old and _was_healthy_after(successor, exited_at))


def _may_replace(replica: ReplicaView, exited_at: datetime) -> bool:
    created_at = replica.instance.created_at if replica.instance else None
    return created_at is None or created_at >= exited_at - _MAX_OVERLAP


def _lacks_replicas(endpoint: EndpointView, count: int) -> bool:
    """Return whether the workload wants more replicas than exist, as when a quota keeps it from making one."""
    snapshot = endpoint.row.platform.snapshot
    return snapshot is not None and 0 < count < (snapshot.desired or 0)
