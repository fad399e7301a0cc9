"""`rollout-stalled`, and the findings and fixes for lost replicas that several rules share."""

from collections.abc import Sequence

from endpoints.models import State
from endpoints.snapshot import EndpointView, ReplicaView
from endpoints.state.endpoint import EndpointStatuses
from endpoints.state.status import AVAILABLE_STATES, OUTAGE_STATES, READY_STATES, Status, earliest_since
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext, RuleVerdict, utc_text
from gpulse.clients.http import Fault
from gpulse.clients.platforms.base import PlatformProblem
from gpulse.common.durations import describe_duration

_MAX_NAMED = 10
_FIXES = {
    Fault.REFUSED: "Nothing listens at that URL. Start the engine, or correct the endpoint's port.",
    Fault.TIMEOUT: "Check that the machine is up, that no firewall drops the port, and that the process is not frozen.",
    Fault.NO_SUCH_HOST: "Correct the host name, or the name service of the machine that gpulse runs on.",
    Fault.TLS: "Renew or correct its certificate. To trust a private CA, give the endpoint its ca_file.",
    Fault.BROKEN: "Check the network path to it, and that the engine behind any proxy or published port is running.",
    "unhealthy": "It reports itself unhealthy, as vLLM does once its engine has died. Read its log, and restart it.",
    "generation-fails": "Its web server is up but cannot generate. Read its log for the first error, and restart it.",
    "reloading": "Read its log for why it is loading again. If somebody restarted it, wait until it has loaded.",
    "slow-start": "Read its log for a slow download or a hang. If it only needs longer, raise start_timeout.",
}
LostReplicas = Sequence[tuple[ReplicaView, Status]]


def endpoint_subject(endpoint: EndpointView) -> str:
    """Return the subject for incidents about a whole endpoint.

    A platform's replicas also use this subject, since they are often replaced.
    """
    return f"endpoint:{endpoint.row.pk}"


def fix_for(status: Status) -> str:
    """Return the fix for a replica or a gateway that is down."""
    return status.trouble.fix if status.trouble else _FIXES.get(status.cause, "Read its log, and restart it.")


def finding_of(
    endpoint: EndpointView, trouble: PlatformProblem, what: str, severity: Severity, lost: LostReplicas = ()
) -> AlertFinding:
    """Turn a platform's diagnosis into a finding. `what` follows the endpoint's name, as in "is stuck"."""
    nodes = {replica.node.name if replica.node else None for replica, _ in lost}
    return AlertFinding(
        cause=trouble.cause,
        severity=severity,
        summary=f"{endpoint.row.name} {what}: {trouble.summary}",
        evidence=[*trouble.evidence, *(_describe(replica, status) for replica, status in lost[:_MAX_NAMED])],
        fix=trouble.fix,
        snippet=trouble.snippet,
        figures=trouble.figures,
        log_lines=trouble.log_lines,
        endpoint=endpoint.row.name,
        node=nodes.pop() if len(nodes) == 1 else None,
        since=endpoint.row.outage_since or earliest_since(status for _, status in lost),
    )


def _describe(replica: ReplicaView, status: Status) -> str:
    # If a health check found the failure, give its reason, since the platform's phase would mislead.
    if status.trouble is None and status.reason:
        return f"{replica.row.key} is {status.state}: {status.reason}."
    instance = replica.instance
    since = f", and has been {instance.phase} since {utc_text(instance.since)}" if instance and instance.since else ""
    return f"{replica.row.key} is {status.state}{since}."


def failing_rollout(statuses: EndpointStatuses) -> LostReplicas:
    parts: dict[str | None, list[tuple[ReplicaView, Status]]] = {}
    for replica, status in statuses.replicas:
        parts.setdefault(replica.instance.part if replica.instance else None, []).append((replica, status))
    return [lost for replicas in parts.values() for lost in _failing_template(replicas)]


def _failing_template(replicas: LostReplicas) -> LostReplicas:
    """Return the failed replicas of the newest template, if none of that template is ready and older ones serve."""
    dated = [
        (replica.instance.created_at, replica.instance.revision, replica, status)
        for replica, status in replicas
        if replica.instance and replica.instance.revision and replica.instance.created_at
    ]
    newest = max(dated, key=lambda item: item[0])[1] if dated else None
    new = [(replica, status) for _, revision, replica, status in dated if revision == newest]
    old_serves = any(revision != newest and status.state in READY_STATES for _, revision, _, status in dated)
    if not old_serves or any(status.state in READY_STATES for _, status in new):
        return []
    return [(replica, status) for replica, status in new if status.state in OUTAGE_STATES]


class RolloutStalled:
    name = "rollout-stalled"
    waits_for_pending = True
    is_urgent = True

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        return {
            endpoint_subject(endpoint): self._verdict(endpoint, context)
            for endpoint in context.endpoints_to_check(self, context.is_impaired)
            if endpoint.row.spec.platform
        }

    def _verdict(self, endpoint: EndpointView, context: RuleContext) -> RuleVerdict:
        statuses = context.statuses_of(endpoint)
        if not (lost := failing_rollout(statuses)):
            is_settled = not any(status.state in (State.STARTING, State.UNKNOWN) for _, status in statuses.replicas)
            return (
                NoFinding.CLEAR if is_settled and statuses.endpoint.state in AVAILABLE_STATES else NoFinding.CANNOT_TELL
            )
        replica, status = lost[0]
        assert replica.instance and replica.instance.created_at
        own = status.trouble or PlatformProblem(
            cause=status.cause or "unknown", summary=status.reason, fix="See its other incident."
        )
        age = describe_duration(context.now - replica.instance.created_at)
        trouble = own.model_copy(
            update={
                "evidence": [f"Its new replica is {age} old. The old ones still serve.", *own.evidence],
                "fix": f"{own.fix} Or roll it back. Do not remove the old replicas until a new one is ready.",
            }
        )
        return finding_of(endpoint, trouble, "has a stalled rollout", Severity.WARNING, lost)
