"""`error-rate`: more of an endpoint's requests fail than its SLO allows."""

from dataclasses import dataclass
from datetime import timedelta

from endpoints.observations.traffic_buckets import Tally
from endpoints.snapshot import EndpointView, ReplicaView
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules.base import Facts, Finding, NoFinding, Verdict
from gpulse.alerts.rules.lost_replicas import endpoint_subject
from gpulse.alerts.rules.service_level import at_work, by_minute, goes_on, is_lasting, is_resting, tallies_of, total
from gpulse.clients.generation_probe import Outcome

_LEAST_FAILURES = 3
_PROBES = 20  # how many of each replica's latest probes are counted


@dataclass(frozen=True)
class _Count:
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
        "least_requests": Threshold(20, "How many requests it takes to judge", least=1),
    }

    def evaluate(self, context: Facts) -> dict[str, Verdict]:
        return {endpoint_subject(endpoint): self._verdict(endpoint, context) for endpoint in context.picture.endpoints}

    def _verdict(self, endpoint: EndpointView, context: Facts) -> Verdict:
        name, objectives, replicas = endpoint.row.name, endpoint.row.spec.objectives, at_work(endpoint)
        allowed = objectives.error_percent if objectives else None
        if allowed is None:
            allowed = context.limit(self, "error_percent", endpoint=name) or 0
        least = context.limit(self, "least_requests", endpoint=name) or 1
        buckets = [bucket for bucket in tallies_of(replicas) if "failed" in bucket.sums]
        count = _of_users(buckets) if buckets else _of_probes(replicas)
        if count.requests < least:
            # With too few requests from users, only generation probes can show that the endpoint works again.
            probes = _of_probes(replicas)
            is_quiet = is_lasting([bucket] for bucket in buckets) and not count.failed
            works = is_quiet and probes.requests > 0 and not probes.failed
            return NoFinding.CLEAR if works or is_resting(endpoint) else NoFinding.CANNOT_TELL
        percent = 100 * count.failed / count.requests
        if percent <= allowed:
            return NoFinding.CLEAR
        if count.failed < _LEAST_FAILURES or not count.is_lasting:
            return NoFinding.CANNOT_TELL
        return Finding(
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


def _of_users(buckets: list[Tally]) -> _Count:
    failed = total(buckets, "failed")
    lasts = is_lasting(by_minute(buckets, "failed")) and goes_on(
        (bucket for bucket in buckets if bucket.sums["failed"]), buckets
    )
    return _Count(failed, failed + total(buckets, "completed"), "requests", lasts)


def _of_probes(replicas: list[ReplicaView]) -> _Count:
    """Count failed generation probes. Refused probes are a mistake in our settings, and hung ones have another rule."""
    probes = [probe for replica in replicas for probe in replica.observation.probes[-_PROBES:]]
    counted = [probe for probe in probes if probe.result.outcome in (Outcome.ANSWERED, Outcome.FAILED)]
    failed = sorted((probe for probe in counted if probe.result.outcome == Outcome.FAILED), key=lambda probe: probe.at)
    is_spread = bool(failed) and failed[-1].at - failed[0].at >= timedelta(minutes=2)
    return _Count(len(failed), len(counted), "probes", is_spread, failed[-1].result.detail if failed else "")
