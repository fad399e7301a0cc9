"""`saturation`: requests have been queueing for a long time, although tokens flow. A short burst is normal."""

from datetime import timedelta

from endpoints.models import State
from endpoints.snapshot import EndpointView, ReplicaView
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext, RuleVerdict
from gpulse.alerts.rules.lost_replicas import endpoint_subject
from gpulse.alerts.rules.service_level import is_idle_on_purpose, serving_replicas

_MAX_NAMED = 10
_FULL_KV = 0.9


class Saturation:
    name = "saturation"
    waits_for_pending = True
    pending = timedelta(minutes=10)
    thresholds = {
        "waiting": Threshold(1, "How many requests must wait at a replica"),
        "replicas_percent": Threshold(50, "The share of ready replicas that must be saturated", most=100),
    }

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        return {endpoint_subject(endpoint): self._verdict(endpoint, context) for endpoint in context.snapshot.endpoints}

    def _verdict(self, endpoint: EndpointView, context: RuleContext) -> RuleVerdict:
        if context.is_load_tested(endpoint):
            return NoFinding.CANNOT_TELL
        name, replicas = endpoint.row.name, serving_replicas(endpoint)
        least = context.limit(self, "waiting", endpoint=name) or 0
        share = (context.limit(self, "replicas_percent", endpoint=name) or 0) / 100
        # Count at least one waiting request, since the only one may have been mistaken for gpulse's probe and
        # subtracted.
        queued = [
            replica
            for replica in replicas
            if replica.row.state == State.SATURATED and max(_waiting(replica) or 0, 1) >= least
        ]
        if not queued or len(queued) < share * len(replicas):
            is_known = bool(replicas) and not any(_is_undecided(replica) for replica in replicas)
            return NoFinding.CLEAR if is_known or is_idle_on_purpose(endpoint) else NoFinding.CANNOT_TELL
        readings = [metrics for replica in queued if (metrics := replica.observation.current_metrics)]
        has_room = bool(readings) and all(
            metrics.kv_usage is not None and metrics.kv_usage < _FULL_KV for metrics in readings
        )
        return AlertFinding(
            cause="over-capacity",
            severity=Severity.WARNING,
            summary=f"{name} gets more requests than it can serve",
            evidence=[f"{len(queued)} of {len(replicas)} ready replicas have a queue that does not empty."]
            + [
                f"{replica.name} has {count:.0f} waiting."
                for replica in queued[:_MAX_NAMED]
                if (count := _waiting(replica))
            ],
            fix="Add replicas, or limit what its clients send."
            + " Its KV cache has room, so a higher --max-num-seqs may do." * has_room,
            figures={"waiting": endpoint.total("waiting")},
            endpoint=name,
        )


def _waiting(replica: ReplicaView) -> float | None:
    metrics = replica.observation.current_metrics
    return metrics.total("waiting") if metrics else None


def _is_undecided(replica: ReplicaView) -> bool:
    return replica.observation.metrics is not None and replica.observation.current_metrics is None
