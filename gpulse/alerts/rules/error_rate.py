"""`error-rate`: more of an endpoint's requests fail than its SLO allows."""

from dataclasses import dataclass
from datetime import timedelta

from endpoints.observations.traffic_buckets import TrafficBucket
from endpoints.snapshot import EndpointView, ReplicaView
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext, RuleVerdict
from gpulse.alerts.rules.lost_replicas import endpoint_subject
from gpulse.alerts.rules.service_level import (
    buckets_of,
    by_minute,
    goes_on,
    is_idle_on_purpose,
    is_lasting,
    serving_replicas,
    total,
)
from gpulse.clients.generation_probe import ProbeOutcome

_MIN_FAILURES = 3
_PROBES = 20  # how many of each replica's latest probes are counted


@dataclass(frozen=True)
class _ErrorCount:
    failed: float
    requests: float
    what: str
    is_lasting: bool
    last_error: str = ""


class ErrorRate:
    name = "error-rate"
    waits_for_pending = True
    pending = timedelta(minutes=3)
    thresholds = {
        "error_percent": Threshold(10, "The share that may fail, where an endpoint has no SLO", most=100),
        "least_requests": Threshold(20, "The fewest requests to compute a rate from", least=1),
    }

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        return {endpoint_subject(endpoint): self._verdict(endpoint, context) for endpoint in context.snapshot.endpoints}

    def _verdict(self, endpoint: EndpointView, context: RuleContext) -> RuleVerdict:
        name, objectives, replicas = endpoint.row.name, endpoint.row.spec.objectives, serving_replicas(endpoint)
        allowed = objectives.error_percent if objectives else None
        if allowed is None:
            allowed = context.limit(self, "error_percent", endpoint=name) or 0
        least = context.limit(self, "least_requests", endpoint=name) or 1
        buckets = [bucket for bucket in buckets_of(replicas) if "failed" in bucket.sums]
        count = _of_users(buckets) if buckets else _of_probes(replicas)
        if count.requests < least:
            # With too few requests from users, only generation probes can show that the endpoint works again.
            probes = _of_probes(replicas)
            is_quiet = is_lasting([bucket] for bucket in buckets) and not count.failed
            works = is_quiet and probes.requests > 0 and not probes.failed
            return NoFinding.CLEAR if works or is_idle_on_purpose(endpoint) else NoFinding.CANNOT_TELL
        percent = 100 * count.failed / count.requests
        if percent <= allowed:
            return NoFinding.CLEAR
        if count.failed < _MIN_FAILURES or not count.is_lasting:
            return NoFinding.CANNOT_TELL
        return AlertFinding(
            cause="requests-fail",
            severity=Severity.WARNING,
            summary=f"{name} fails more than {allowed:g}% of its requests",
            evidence=[f"{count.failed:.0f} of the last {count.requests:.0f} {count.what} failed ({percent:.1f}%)."]
            + [f"The last said: {count.last_error}"] * bool(count.last_error),
            fix="Read its log for the first error. If it began with a change, roll that back; if one replica has all"
            " the errors, restart it.",
            figures={"error_percent": round(percent, 1), "objective_percent": allowed},
            endpoint=name,
        )


def _of_users(buckets: list[TrafficBucket]) -> _ErrorCount:
    failed = total(buckets, "failed")
    lasts = is_lasting(by_minute(buckets, "failed")) and goes_on(
        (bucket for bucket in buckets if bucket.sums["failed"]), buckets
    )
    return _ErrorCount(failed, failed + total(buckets, "completed"), "requests", lasts)


def _of_probes(replicas: list[ReplicaView]) -> _ErrorCount:
    """Count failed generation probes, except refused and hung ones.

    A refusal means a mistake in the endpoint's settings in gpulse, and a hang is reported by `stuck-queue`.
    """
    probes = [probe for replica in replicas for probe in replica.observation.probes[-_PROBES:]]
    counted = [probe for probe in probes if probe.result.outcome in (ProbeOutcome.ANSWERED, ProbeOutcome.FAILED)]
    failed = sorted(
        (probe for probe in counted if probe.result.outcome == ProbeOutcome.FAILED), key=lambda probe: probe.at
    )
    is_spread = bool(failed) and failed[-1].at - failed[0].at >= timedelta(minutes=2)
    return _ErrorCount(len(failed), len(counted), "probes", is_spread, failed[-1].result.detail if failed else "")
