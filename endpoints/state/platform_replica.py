"""Works out the state of a platform's replica: from its phase on the platform and, once it is ready, from probes."""

from datetime import datetime

from endpoints.models import State
from endpoints.probe_policy import why_not_checked
from endpoints.snapshot import ReplicaView
from endpoints.state.impact import crashed_at
from endpoints.state.replica import has_been_healthy, replica_status
from endpoints.state.status import Status
from gpulse.clients.health_check import Health
from gpulse.clients.platforms import PLATFORMS
from gpulse.clients.platforms.base import Instance, InstancePhase, PlatformProblem
from gpulse.common.durations import describe_duration

_SLOW_START = "Read its log for a slow download or a hang. If it only needs longer, raise start_timeout."
_FAILED = "Read its log and its platform's events to see why."


def instance_status(replica: ReplicaView, now: datetime) -> Status:
    instance, endpoint = replica.instance, replica.endpoint
    assert instance and endpoint.row.spec.platform_name
    if instance.is_recovering and instance.is_ready_while_loading:
        observation = replica.observation
        if not (observation.is_answering and (observation.checked_at or now) >= (instance.since or now)):
            reason = "it keeps exiting, and its latest attempt has not passed a health check"
            return Status(State.CRASH_LOOPING, reason, "crash-looping", since=instance.since)
    if instance.phase is InstancePhase.READY:
        return _ready(replica, now)
    if instance.phase is InstancePhase.DRAINING:
        return Status(State.DRAINING, instance.reason or "it is shutting down, as it was told to")
    if instance.phase is InstancePhase.CRASH_LOOPING:
        reason = instance.reason or "it exits as often as it is started"
        return Status(State.CRASH_LOOPING, reason, "crash-looping", since=instance.since)
    if instance.phase is InstancePhase.FAILED:
        return _outage(
            State.DOWN, instance, PlatformProblem(cause="unhealthy", summary=instance.reason or "failed", fix=_FAILED)
        )
    allowed = endpoint.timing.start_timeout if instance.phase is InstancePhase.STARTING else endpoint.timing.stuck_after
    if now - (instance.since or now) < allowed:
        return Status(State.STARTING, instance.reason, since=crashed_at(replica, now))
    late = PlatformProblem(
        cause="slow-start", summary=f"it has not started within {describe_duration(allowed)}", fix=_SLOW_START
    )
    return _outage(
        State.STUCK if PLATFORMS[endpoint.row.spec.platform_name].holds_requests else State.DOWN, instance, late
    )


def last_known_status(replica: ReplicaView, otherwise: Status, now: datetime) -> Status:
    """Return a replica's status while its platform cannot be read.

    The status comes from probes if they have ever reached the replica. If they have not, `otherwise` is returned.
    """
    if why_not_checked(replica.row) or not has_been_healthy(replica.observation):
        return otherwise
    return replica_status(replica, now)


def _outage(state: State, instance: Instance, otherwise: PlatformProblem) -> Status:
    problem = instance.trouble or otherwise
    since = (
        None if instance.phase is InstancePhase.STARTING else instance.since
    )  # loading is not a failure until it takes too long
    return Status(state, problem.summary, problem.cause, trouble=problem, since=since)


def _ready(replica: ReplicaView, now: datetime) -> Status:
    observation, ready_reason = replica.observation, f"{replica.endpoint.platform_title} says that it is ready"
    if why_not_checked(replica.row):
        return Status(State.SERVING, ready_reason)
    status = replica_status(replica, now)
    # A pod's IP address is often unreachable from outside its cluster.
    if observation.healthy_at is None and observation.health == Health.UNREACHABLE:
        return Status(State.SERVING, f"{ready_reason}, but gpulse has never reached it, so a hang would not show")
    if status.state == State.UNKNOWN and not (status.cause and has_been_healthy(observation)):
        return Status(State.SERVING, f"{ready_reason}; {status.reason}")
    return status
