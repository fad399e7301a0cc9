"""Works out one state and one reason for an endpoint, from its replicas, its platform and its gateway."""

from collections import Counter
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from endpoints.discovery.departure import why_departed
from endpoints.models import State
from endpoints.served_models import model_groups
from endpoints.serverless.state import queue_status
from endpoints.snapshot import EndpointView, ReplicaView
from endpoints.state.disappearance import (
    ACCEPT_HINT,
    doubtful_disappearance,
    how_to_settle,
    vanished_status,
    without_prefill_status,
)
from endpoints.state.impact import with_impact_start
from endpoints.state.platform_replica import instance_status, last_known_status
from endpoints.state.replica import UNVERIFIED, has_been_healthy, is_verified, replica_status
from endpoints.state.status import AVAILABLE_STATES, OUTAGE_STATES, READY_STATES, Status, UnknownCause, earliest_since
from gpulse.clients.platforms.base import EndpointPart, InstancePhase, PlatformProblem
from gpulse.clients.serving_roles import ServingRole

GATEWAY_DOWN = "gateway-down"
_UNIMPAIRED = (*READY_STATES, State.SCALED_TO_ZERO)
_WORST_FIRST = (
    State.CRASH_LOOPING,
    State.DOWN,
    State.STUCK,
    State.UNKNOWN,
    State.STARTING,
    State.DEGRADED,
    State.SATURATED,
    State.SCALED_TO_ZERO,
)


ReplicaStatuses = list[tuple[ReplicaView, Status]]


class EndpointStatuses(NamedTuple):
    endpoint: Status
    replicas: ReplicaStatuses
    gateway: Status | None
    platform: Status | None = None  # `unknown`, with the reason, while there is no current reading of its platform
    is_unchanged: bool = False  # nothing was impaired when these were worked out, and no row has changed since

    @property
    def is_impaired(self) -> bool:
        """Return whether any part of the endpoint is neither ready nor scaled to zero, or its platform is unread."""
        statuses = (self.endpoint, self.gateway, self.platform, *[status for _, status in self.replicas])
        return any(status and status.state not in _UNIMPAIRED for status in statuses)


def statuses_of(endpoint: EndpointView, now: datetime) -> EndpointStatuses:
    """Return the status of the endpoint and of each of its replicas. Nothing is stored."""
    platform, on_platform = _unread_platform(endpoint, now), endpoint.row.spec.platform is not None
    if not platform and (gone := doubtful_disappearance(endpoint.row, now)):
        return EndpointStatuses(vanished_status(gone), [], None)
    if reason := why_departed(endpoint):
        leaving = Status(State.UNKNOWN, f"{reason}, so it will retire unless it comes back")
        return EndpointStatuses(leaving, [(replica, leaving) for replica in endpoint.replicas], None)
    gateway = _gateway_status(endpoint, now)
    replicas = [
        (replica, with_impact_start(_replica_status(replica, platform, now), replica.row, now, on_platform=on_platform))
        for replica in endpoint.replicas
    ]
    if platform:
        status = _without_platform(endpoint, replicas, gateway, platform)
    elif endpoint.serverless:
        status = queue_status(endpoint.serverless)
    else:
        status = _of_parts(endpoint, replicas) if replicas else _without_replicas(endpoint)
        status = _with_each_model(endpoint, replicas, status, now)
        status = _behind_gateway(endpoint, _after_last_removal(status, endpoint), gateway)
    return EndpointStatuses(
        with_impact_start(status, endpoint.row, now, on_platform=on_platform), replicas, gateway, platform
    )


def _unread_platform(endpoint: EndpointView, now: datetime) -> Status | None:
    """Return an `unknown` status if the endpoint's platform has no current reading, or else None."""
    record = endpoint.row.platform
    if not (endpoint.row.spec.platform and (reason := record.why_unknown(now, endpoint.timing.interval))):
        return None
    cause = UnknownCause.PLATFORM_UNREADABLE if record.error else UnknownCause.NOT_CHECKED if record.read_at else ""
    return Status(State.UNKNOWN, reason, cause, since=record.read_at)


def _replica_status(replica: ReplicaView, platform: Status | None, now: datetime) -> Status:
    if platform:
        return last_known_status(replica, platform, now)
    return instance_status(replica, now) if replica.instance else replica_status(replica, now)


def _without_platform(
    endpoint: EndpointView, replicas: ReplicaStatuses, gateway: Status | None, platform: Status
) -> Status:
    """Return the endpoint's status while its platform cannot be read, from the last known replicas and the gateway.

    The platform may have replaced those replicas since it was last read.
    """
    status = _of_parts(endpoint, replicas) if replicas else platform
    if status.trouble or status.state == State.SCALED_TO_ZERO:  # these come from the outdated platform reading
        status = platform
    if status.state in AVAILABLE_STATES:
        status = _behind_gateway(endpoint, status, gateway)
    elif gateway and endpoint.gateway:
        is_proven = gateway.state in AVAILABLE_STATES and is_verified(endpoint.gateway.observation)
        if (is_proven and status.state != State.STUCK) or (
            gateway.state in OUTAGE_STATES and status.state not in OUTAGE_STATES
        ):
            status = gateway
    if status.state == State.UNKNOWN:
        return platform
    return replace(status, reason="; ".join(filter(None, [status.reason, platform.reason])))


def _after_last_removal(status: Status, endpoint: EndpointView) -> Status:
    """Date an outage no earlier than the removal of the last replica that still served.

    The remaining replicas may have failed long before that, without causing an outage.
    """
    if status.since is None or not status.is_outage:
        return status
    instances = [replica.instance for replica in endpoint.replicas if replica.instance]
    draining = [instance.since for instance in instances if instance.phase is InstancePhase.DRAINING]
    retired = [replica.row.retired_at for replica in endpoint.retired if replica.row.state in AVAILABLE_STATES]
    return replace(status, since=max(filter(None, [status.since, *draining, *retired])))


def _gateway_status(endpoint: EndpointView, now: datetime) -> Status | None:
    if endpoint.gateway is None:
        return None
    status = replica_status(endpoint.gateway, now)
    # A gateway's metrics come from a different replica each time, so only an unanswered probe shows a stall.
    is_misread = (
        status.stall and not status.stall.unanswered_for and any(replica.row.url for replica in endpoint.replicas)
    )
    return Status(State.SERVING) if is_misread else with_impact_start(status, endpoint.gateway.row, now)


def _behind_gateway(endpoint: EndpointView, status: Status, gateway: Status | None) -> Status:
    """Combine the replicas' status with the gateway's. Users cannot reach healthy replicas behind a failed gateway."""
    if gateway is None or endpoint.gateway is None:
        return status
    if status.state == State.UNKNOWN and gateway.state in OUTAGE_STATES:
        return gateway
    if status.state not in (State.SERVING, State.SATURATED, State.DEGRADED):
        return status
    if gateway.state == State.DOWN:
        reason = f"its replicas are ready, but the gateway is not: {gateway.reason}"
        # A gateway also fails while its replicas are loading, so that time does not count towards the gateway's outage.
        return Status(
            State.DOWN, reason, GATEWAY_DOWN, since=gateway.since if endpoint.row.state in AVAILABLE_STATES else None
        )
    if gateway.state == State.UNKNOWN and gateway.cause and has_been_healthy(endpoint.gateway.observation):
        return replace(gateway, reason=f"its replicas are ready, but the gateway's state is unknown: {gateway.reason}")
    if status.state == State.SERVING and gateway.state in (State.STUCK, State.DEGRADED):
        return replace(gateway, reason=f"its replicas are ready, but through the gateway it is {gateway.reason}")
    return status


def _without_replicas(endpoint: EndpointView) -> Status:
    record = endpoint.row.platform
    snapshot = record.snapshot
    if snapshot and snapshot.desired == 0:
        return Status(State.SCALED_TO_ZERO, "it is meant to have no replica now")
    if snapshot is None or not (snapshot.desired or record.has_had_instances):
        return Status(State.UNKNOWN, f"{endpoint.platform_title} lists no replica of it: check its settings")
    problem = PlatformProblem(
        cause="no-replicas",
        summary=f"{endpoint.platform_title} lists no replica of it",
        fix="See why none is made: a quota, a removed deployment, or changed labels. If it is retired, remove it here.",
        evidence=snapshot.notes,
    )
    return Status(State.DOWN, problem.summary, problem.cause, trouble=problem)


def _of_parts(endpoint: EndpointView, replicas: ReplicaStatuses) -> Status:
    """Return the status of the deployment's worst part, such as its router or its engines.

    Parts are assessed separately, so that a healthy router does not hide a dead engine.
    """
    snapshot, needed = endpoint.row.platform.snapshot, endpoint.row.spec.min_ready
    parts = snapshot.parts if snapshot else _listed_roles(endpoint)
    if len(parts) < 2:
        return _of_replicas(endpoint, [status for _, status in replicas], needed)
    has_engines = any(part.runs_engine for part in parts)
    part_statuses = [_without_replicas(endpoint)] if snapshot and snapshot.desired == 0 else []
    for part in sorted((part for part in parts if part.desired), key=lambda part: not part.runs_engine):
        own = [status for replica, status in replicas if replica.part == part.name]
        is_counted = part.runs_engine or (not has_engines and part.desired >= needed)
        if own:
            status = _of_replicas(endpoint, own, needed if is_counted and part.name != ServingRole.PREFILL else 1)
        else:
            status = _without_replicas(endpoint) if endpoint.row.spec.ray_serve else _without_role(endpoint, part.name)
        part_statuses.append(_named(part.name, status, in_summary=bool(own) and not endpoint.row.spec.ray_serve))
    worst = min(part_statuses, key=lambda status: (*_WORST_FIRST, status.state).index(status.state))
    if worst.state == State.SERVING and not endpoint.row.spec.ray_serve:
        return replace(worst, reason="; ".join(status.reason for status in part_statuses))
    return worst


def _listed_roles(endpoint: EndpointView) -> list[EndpointPart]:
    counts = Counter(replica.row.role for replica in endpoint.replicas if replica.row.role)
    return [EndpointPart(name=role, desired=count) for role, count in counts.items()]


def _named(name: str, status: Status, *, in_summary: bool) -> Status:
    """Return the status of a part or a model, with its name in the reason and, if asked, in the problem's summary."""
    trouble = status.trouble
    if trouble and in_summary:
        trouble = trouble.model_copy(update={"summary": f"{name}: {trouble.summary}"})
    return replace(status, reason=f"{name}: {status.reason or status.state}", trouble=trouble)


def _without_role(endpoint: EndpointView, role: str) -> Status:
    if (status := _without_replicas(endpoint)).state == State.SCALED_TO_ZERO:
        return status
    fix = f"See why no {role} pod is made: a quota, a workload that was removed or scaled to zero, or changed labels."
    snapshot, evidence = endpoint.row.platform.snapshot, []
    if role == ServingRole.PREFILL:
        fix += f" {ACCEPT_HINT}"
        if gone := snapshot and snapshot.prefill_disappearance:
            if gone.seems_harmless:
                return without_prefill_status(gone)
            evidence = [f"Their workload was deleted, or cannot replace them. {how_to_settle(gone)}"]
    problem = PlatformProblem(cause="role-lost", summary=f"it has no {role} pod left", fix=fix, evidence=evidence)
    return Status(State.DOWN, "no pod is left", problem.cause, trouble=problem)


def _with_each_model(endpoint: EndpointView, replicas: ReplicaStatuses, status: Status, now: datetime) -> Status:
    """Return the outage of any one model, if the replicas serve several. No model can take another's requests."""
    if status.state not in AVAILABLE_STATES or status.state == State.SCALED_TO_ZERO:
        return status
    for group in model_groups(endpoint, now):
        own = [status for replica, status in replicas if replica.row.pk in group.replica_ids]
        if not own:
            problem = PlatformProblem(
                cause="model-lost",
                summary=f"no pod serves {group.name} any more",
                fix=f"See why that model's pods are gone. {ACCEPT_HINT}",
            )
            return Status(State.DOWN, problem.summary, problem.cause, trouble=problem, since=group.gone_at)
        if (of_model := _of_replicas(endpoint, own, 1)).is_outage:
            return _named(group.name, of_model, in_summary=True)
    return status


def _of_replicas(endpoint: EndpointView, all_statuses: list[Status], needed: int) -> Status:
    """Combine the statuses of replicas, of which `needed` must be ready."""
    statuses = [status for status in all_statuses if status.state != State.DRAINING]
    snapshot = endpoint.row.platform.snapshot
    if not statuses:
        state = State.SCALED_TO_ZERO if snapshot and snapshot.desired == 0 else State.STARTING
        return Status(state, "its last replicas are draining")
    if len(statuses) == 1 == needed:
        return statuses[0]
    counts = Counter(status.state for status in all_statuses)
    ready = sum(counts[state] for state in READY_STATES)
    others = "".join(f", {count} {state}" for state, count in counts.items() if state != State.SERVING)
    reason = f"{ready} of {len(statuses)} replicas ready{others}"
    if ready + counts[State.DEGRADED] >= needed:
        if impaired := [status for status in statuses if status.state in (*OUTAGE_STATES, State.DEGRADED)]:
            return Status(State.DEGRADED, reason, since=earliest_since(impaired))
        if counts[State.SATURATED]:
            return Status(State.SATURATED, reason)
        if counts[State.SERVING] == sum(status.is_unverified for status in statuses) > 0:
            return Status(State.SERVING, f"{reason}; {UNVERIFIED}", is_unverified=True)
        return Status(State.SERVING if counts[State.SERVING] else State.SLEEPING, reason)
    # Too few replicas are ready. Add the unknown, starting and stuck ones, in that order, and report the state that
    # makes up the number needed.
    reason += f"; it needs {needed}"
    since = _shortfall_since(statuses, needed)
    for state in (State.UNKNOWN, State.STARTING, State.STUCK):
        ready += counts[state]
        if ready >= needed:
            return Status(state, reason, since=since)
    state = State.CRASH_LOOPING if counts[State.CRASH_LOOPING] else State.DOWN
    # If all the failed replicas have the same problem, it becomes the endpoint's problem.
    problems = [status.trouble for status in statuses if status.state == state]
    if problems and problems[0] and all(problem and problem.cause == problems[0].cause for problem in problems):
        return Status(state, f"{problems[0].summary} ({reason})", problems[0].cause, trouble=problems[0], since=since)
    return Status(state, reason, "too-few-replicas", since=since)


def _shortfall_since(statuses: list[Status], needed: int) -> datetime | None:
    """Return the start of the failure that left fewer than `needed` replicas, or None if failures alone do not."""
    failures = sorted(status.since for status in statuses if status.is_outage and status.since)
    spare = max(len(statuses) - needed, 0)
    return failures[spare] if len(failures) > spare else None
