"""Requests have had to wait for a long time, although tokens flow. A burst is normal."""

from datetime import timedelta

from endpoints.models import State
from endpoints.snapshot import EndpointView, ReplicaView
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules.base import Facts, Finding, NoFinding, Verdict
from gpulse.alerts.rules.lost_replicas import endpoint_subject
from gpulse.alerts.rules.service_level import at_work, is_resting

_MOST_NAMED = 10
_FULL_KV = 0.9


class Saturation:
    name = "saturation"
    waits_for_pending = True
    pending = timedelta(minutes=10)
    thresholds = {
        "waiting": Threshold(1, "How many requests must wait at a replica"),
        "replicas_percent": Threshold(50, "The share of ready replicas that must be saturated", most=100),
    }

    def evaluate(self, facts: Facts) -> dict[str, Verdict]:
        return {endpoint_subject(one): self._verdict(one, facts) for one in facts.picture.endpoints}

    def _verdict(self, endpoint: EndpointView, facts: Facts) -> Verdict:
        if facts.is_load_tested(endpoint):
            return NoFinding.CANNOT_TELL
        name, replicas = endpoint.row.name, at_work(endpoint)
        least = facts.limit(self, "waiting", endpoint=name) or 0
        share = (facts.limit(self, "replicas_percent", endpoint=name) or 0) / 100
        # Our own probe may have been taken for the one request that waits.
        queued = [one for one in replicas if one.row.state == State.SATURATED and max(_waiting(one) or 0, 1) >= least]
        if not queued or len(queued) < share * len(replicas):
            is_known = bool(replicas) and not any(_is_undecided(one) for one in replicas)
            return NoFinding.CLEAR if is_known or is_resting(endpoint) else NoFinding.CANNOT_TELL
        readings = [metrics for one in queued if (metrics := one.observation.current_metrics)]
        has_room = bool(readings) and all(one.kv_usage is not None and one.kv_usage < _FULL_KV for one in readings)
        return Finding(
            cause="over-capacity",
            severity=Severity.WARNING,
            summary=f"{name} gets more requests than it can serve",
            evidence=[f"{len(queued)} of {len(replicas)} ready replicas have a queue that does not empty."]
            + [f"{one.name} has {count:.0f} waiting." for one in queued[:_MOST_NAMED] if (count := _waiting(one))],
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
