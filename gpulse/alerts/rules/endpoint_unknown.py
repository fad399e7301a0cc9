"""`endpoint-unknown`: gpulse can no longer tell an endpoint's state, or part of it, so an outage would go unseen."""

from dataclasses import replace
from datetime import datetime, timedelta

from endpoints.models import State
from endpoints.probe_policy import why_not_checked
from endpoints.snapshot import EndpointView
from endpoints.state.disappearance import is_urgent
from endpoints.state.endpoint import EndpointStatuses
from endpoints.state.recovery import endpoint_serving_since
from endpoints.state.replica import has_been_healthy
from endpoints.state.status import AVAILABLE_STATES, OUTAGE_STATES, Status, UnknownCause, earliest_since
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext, RuleVerdict, utc_text
from gpulse.alerts.rules.lost_replicas import LostReplicas, endpoint_subject, finding_of
from gpulse.clients.platforms.base import PlatformProblem

_MAX_NAMED = 10
_FIXES: dict[str, str] = {
    UnknownCause.PLATFORM_UNREADABLE: "Check that its platform's API is up, and renew the token if it is refused.",
    UnknownCause.NOT_CHECKED: "gpulse's probes have stopped. Run `gpulse doctor`, and read the log of its worker, or of"
    " the agent that probes this endpoint.",
    UnknownCause.NO_ROUTE: "Check that its host name still exists (a stopped container's does not), then the name"
    " server and the network of the machine that gpulse runs on.",
    UnknownCause.HEALTH_UNCLEAR: "Check what responds at its URL now: a route may have been removed, or its api_key"
    " changed.",
    UnknownCause.METRICS_UNREADABLE: "It was stuck when its metrics were last read. Read its log, and restart it.",
}


class EndpointUnknown:
    name = "endpoint-unknown"
    waits_for_pending = True
    is_urgent = True
    # Longer than gpulse takes to check everything after its own restart, and than a platform's usual pause after a 429.
    pending = timedelta(seconds=45)

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        return {
            endpoint_subject(endpoint): _verdict(endpoint, context.statuses_of(endpoint), context.now)
            for endpoint in context.endpoints_to_check(self, context.is_impaired)
            if endpoint.row.spec.platform or not all(why_not_checked(server.row) for server in endpoint.servers)
        }


def _verdict(endpoint: EndpointView, statuses: EndpointStatuses, now: datetime) -> RuleVerdict:
    state, trouble = statuses.endpoint.state, statuses.endpoint.trouble
    if trouble and trouble.cause == UnknownCause.PODS_VANISHED:
        return replace(_vanished(endpoint, trouble), since=statuses.endpoint.since)
    gateway = [(endpoint.gateway, statuses.gateway)] if endpoint.gateway and statuses.gateway else []
    judged = [(server, own) for server, own in (*gateway, *statuses.replicas) if has_been_healthy(server.observation)]
    unknown = [(server, own) for server, own in judged if own.state == State.UNKNOWN and own.cause]
    was_watched = bool(endpoint.row.platform.read_at or judged)
    platform = statuses.platform if statuses.platform and statuses.platform.cause and was_watched else None
    if not (unknown or platform):
        return NoFinding.CLEAR if endpoint_serving_since(endpoint, now) else NoFinding.CANNOT_TELL
    # A known outage has its own incident.
    return NoFinding.CANNOT_TELL if state in OUTAGE_STATES else _finding(endpoint, statuses.endpoint, platform, unknown)


def _vanished(endpoint: EndpointView, trouble: PlatformProblem) -> AlertFinding:
    snapshot = endpoint.row.platform.snapshot
    if gone := snapshot and snapshot.disappearance:
        return finding_of(endpoint, trouble, "may be down", Severity.CRITICAL if is_urgent(gone) else Severity.WARNING)
    return finding_of(endpoint, trouble, "may be impaired", Severity.WARNING)


def _finding(endpoint: EndpointView, status: Status, platform: Status | None, unknown: LostReplicas) -> AlertFinding:
    name, first, is_serving = endpoint.row.name, platform or unknown[0][1], status.state in AVAILABLE_STATES
    if not is_serving:
        summary = f"{name}'s state is unknown, and it may be down: {first.reason}"
    elif platform:
        summary = f"{name} still serves, but its replicas can no longer be listed: {first.reason}"
    else:
        summary = f"{name} still serves, but the state of {unknown[0][0].row.key} is unknown: {first.reason}"
    evidence = []
    if platform and (read_at := endpoint.row.platform.read_at):
        evidence.append(f"{endpoint.platform_title} was last read at {utc_text(read_at)}.")
    for server, own in unknown[:_MAX_NAMED]:
        evidence.append(f"{server.row.url or server.row.key}: {own.reason}.")
        if healthy_at := server.observation.healthy_at:
            evidence.append(f"It last passed a health check at {utc_text(healthy_at)}.")
    nodes = {server.node.name if server.node else None for server, _ in unknown}
    return AlertFinding(
        cause=str(first.cause),
        severity=Severity.WARNING if is_serving else Severity.CRITICAL,
        summary=summary,
        evidence=evidence,
        fix=_FIXES[first.cause] + ("" if is_serving else " Meanwhile send it a request yourself, to see if it serves."),
        endpoint=name,
        node=nodes.pop() if len(nodes) == 1 and not platform else None,
        since=earliest_since([first, *(own for _, own in unknown)]),
    )
