"""`endpoint-down`: too few replicas are ready, and the rest are not starting, stuck or in a crash loop."""

from dataclasses import replace

from endpoints.models import State
from endpoints.probe_policy import why_not_checked
from endpoints.snapshot import EndpointView
from endpoints.state.endpoint import GATEWAY_DOWN
from endpoints.state.recovery import endpoint_serving_since
from endpoints.state.status import READY_STATES, Status
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding, RuleContext, RuleVerdict, recovered, utc_text
from gpulse.alerts.rules.lost_replicas import endpoint_subject, finding_of, fix_for

_MAX_REPLICAS_NAMED = 10


class EndpointDown:
    name = "endpoint-down"
    waits_for_pending = True

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        return {
            endpoint_subject(endpoint): _verdict(endpoint, context)
            for endpoint in context.snapshot.endpoints
            if endpoint.row.spec.platform or not all(why_not_checked(replica.row) for replica in endpoint.replicas)
        }


def _verdict(endpoint: EndpointView, context: RuleContext) -> RuleVerdict:
    statuses = context.statuses_of(endpoint)
    status = statuses.endpoint
    if status.state != State.DOWN:
        return recovered(endpoint_serving_since(endpoint, context.now))
    lost = [(replica, own) for replica, own in statuses.replicas if own.state == State.DOWN]
    if status.trouble:
        return replace(finding_of(endpoint, status.trouble, "is down", Severity.CRITICAL, lost), since=status.since)
    gateway = statuses.gateway
    if endpoint.gateway and gateway and gateway.state == State.DOWN and (status.cause == GATEWAY_DOWN or not lost):
        lost = [(endpoint.gateway, gateway)]

    evidence = []
    for replica, own in lost[:_MAX_REPLICAS_NAMED]:
        healthy_at = replica.observation.healthy_at
        evidence.append(f"{replica.row.url or replica.row.key}: {own.reason}.")
        if replica.row.url and not replica.observation.is_answering:
            evidence.append(
                f"It last responded at {utc_text(healthy_at)}." if healthy_at else "It has never responded."
            )
        if replica.node and not replica.node.is_live(context.now):
            evidence.append(f"Its node, {replica.node.name}, is not reporting either.")
    if statuses.platform:
        evidence.append(f"{endpoint.platform_title} cannot be read, so its replicas may have changed.")
    nodes = {replica.node.name if replica.node else None for replica, _ in lost}
    return AlertFinding(
        cause=status.cause,
        severity=Severity.CRITICAL,
        summary=f"{endpoint.row.name} is {status.state}: {status.reason}",
        evidence=evidence,
        fix=_fix(status, lost[0][1] if lost else None),
        figures={
            "ready": sum(own.state in READY_STATES for _, own in statuses.replicas),
            "min_ready": endpoint.row.spec.min_ready,
        },
        endpoint=endpoint.row.name,
        node=nodes.pop() if len(nodes) == 1 else None,
        since=status.since,
    )


def _fix(status: Status, first: Status | None) -> str:
    if first is None:
        return "Add replicas, or lower min_ready."
    if status.cause == GATEWAY_DOWN:
        return "Mend or restart the gateway, and check its routes to the replicas. Leave the replicas alone."
    return fix_for(first)
