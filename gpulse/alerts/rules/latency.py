"""`latency`: an endpoint's TTFT or ITL is above its SLO."""

from datetime import timedelta

from endpoints.snapshot import EndpointView
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules.base import AlertFinding, NoFinding, PartlyClear, RuleContext, RuleVerdict
from gpulse.alerts.rules.lost_replicas import endpoint_subject
from gpulse.alerts.rules.service_level import (
    LATENCY_NAMES,
    describe_ms,
    is_idle_on_purpose,
    latency_fix,
    probed_timing,
    served_timing,
    serving_replicas,
)


class Latency:
    name = "latency"
    waits_for_pending = True
    pending = timedelta(minutes=5)
    thresholds = {
        "ttft_ms": Threshold(None, "The time to first token, for an endpoint with no SLO of its own", least=1),
        "itl_ms": Threshold(None, "The time between tokens, for an endpoint with no SLO of its own", least=1),
    }

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        return {endpoint_subject(endpoint): self._verdict(endpoint, context) for endpoint in context.snapshot.endpoints}

    def _objective_ms(self, endpoint: EndpointView, latency: str, context: RuleContext) -> float | None:
        own: timedelta | None = getattr(endpoint.row.spec.objectives, latency, None)
        return 1000 * own.total_seconds() if own else context.limit(self, f"{latency}_ms", endpoint=endpoint.row.name)

    def _verdict(self, endpoint: EndpointView, context: RuleContext) -> RuleVerdict:
        if context.is_load_tested(endpoint):
            return NoFinding.CANNOT_TELL
        replicas, met = serving_replicas(endpoint), []
        for latency, words in LATENCY_NAMES.items():
            if (objective := self._objective_ms(endpoint, latency, context)) is None:
                met.append(latency)
                continue
            timing = served_timing(replicas, latency) or probed_timing(replicas, latency)
            if timing and min(timing.ms, timing.latest_ms) > objective:
                return AlertFinding(
                    cause=f"slow-{latency}",
                    severity=Severity.WARNING,
                    summary=f"{endpoint.row.name}'s {words} is over its SLO of {describe_ms(objective)}",
                    evidence=[f"It is {describe_ms(timing.ms)}.", timing.basis],
                    fix=latency_fix(replicas, latency),
                    figures={f"{latency}_ms": round(timing.ms), "objective_ms": objective},
                    endpoint=endpoint.row.name,
                )
            met += [latency] if timing and timing.ms <= objective else []
        if len(met) == len(LATENCY_NAMES) or is_idle_on_purpose(endpoint):
            return NoFinding.CLEAR
        return PartlyClear([f"slow-{latency}" for latency in met], {})
