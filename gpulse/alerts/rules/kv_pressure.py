"""`kv-pressure`: a KV cache stays so full that running requests are preempted. A full cache alone is normal."""

from datetime import timedelta

from endpoints.latency.explain.advice import common_version, spell
from endpoints.latency.explain.inputs import Comparison
from endpoints.latency.recent import recent_minutes
from endpoints.snapshot import EndpointView
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext, RuleVerdict, Slowdown
from gpulse.alerts.rules.lost_replicas import endpoint_subject
from gpulse.alerts.rules.service_level import (
    goes_on,
    is_idle_on_purpose,
    is_lasting,
    serving_prefill_replicas,
    serving_replicas,
)
from gpulse.diagnosis.changes import Advice, ConfigFormat

_MAX_NAMED = 10
_ADVICE = Advice(
    "Add replicas, admit fewer requests at once, or enlarge the KV cache with an fp8 type or more GPUs a replica. Its"
    " memory breakdown shows whether the GPU has room to spare.",
    other_settings=("max-num-seqs", "kv-cache-dtype"),
)


class KvPressure:
    name = "kv-pressure"
    waits_for_pending = True
    pending = timedelta(minutes=5)
    thresholds = {
        "kv_percent": Threshold(90, "How full the KV cache must get", most=100),
        "preemptions_per_minute": Threshold(1, "How often a replica must preempt a request meanwhile"),
    }

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        return {endpoint_subject(endpoint): self._verdict(endpoint, context) for endpoint in context.snapshot.endpoints}

    def _verdict(self, endpoint: EndpointView, context: RuleContext) -> RuleVerdict:
        if context.is_load_tested(endpoint):
            return NoFinding.CANNOT_TELL
        name = endpoint.row.name
        full = (context.limit(self, "kv_percent", endpoint=name) or 0) / 100
        least_rate = context.limit(self, "preemptions_per_minute", endpoint=name) or 0
        evidence, rates, is_known = [], [], False
        for replica in (*serving_replicas(endpoint), *serving_prefill_replicas(endpoint)):
            recent = recent_minutes(replica.observation, context.now) if replica.observation.current_metrics else {}
            minutes = {minute: traffic for minute, traffic in recent.items() if "preemptions" in traffic.counters}
            is_known = is_known or is_lasting(minutes.values())
            pressed = {
                minute: traffic
                for minute, traffic in minutes.items()
                if traffic.counters["preemptions"] and traffic.peaks.get("kv_usage", 0) >= full
            }
            if not is_lasting(pressed.values()) or not goes_on(pressed, minutes):
                continue
            preemptions = sum(traffic.counters["preemptions"] for traffic in minutes.values())
            rate = 60 * preemptions / sum(traffic.seconds for traffic in minutes.values())
            if rate >= least_rate:
                peak = max(traffic.peaks.get("kv_usage", 0) for traffic in pressed.values())
                rates.append(rate)
                evidence.append(f"{replica.name} preempts {rate:.0f} requests a minute, its cache {peak:.0%} full.")
        if not rates:
            return NoFinding.CLEAR if is_known or is_idle_on_purpose(endpoint) else NoFinding.CANNOT_TELL
        return AlertFinding(
            cause="preemptions",
            severity=Severity.WARNING,
            summary=f"{name} is short of KV cache, and keeps preempting requests",
            evidence=evidence[:_MAX_NAMED],
            fix=_fix(endpoint),
            figures={"preemptions_per_minute": round(sum(rates))},
            endpoint=name,
            slowdown=Slowdown(),
        )


def _fix(endpoint: EndpointView) -> str:
    config_format, version = endpoint.config_format or ConfigFormat.FLAGS, common_version(endpoint.servers)
    return spell(_ADVICE, Comparison((), endpoint.engine, config_format=config_format, version=version))
