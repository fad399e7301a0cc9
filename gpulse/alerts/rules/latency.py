"""`latency`: a percentile of an endpoint's TTFT or ITL is above its SLO."""

import math
from datetime import timedelta

from endpoints.latency.served import ServedTraffic
from endpoints.latency.slo.objectives import BEYOND_CHANCE, LATENCIES, EventCount, LatencyName, Objective, Source
from endpoints.snapshot import EndpointView
from endpoints.spec import Objectives
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules.base import AlertFinding, NoFinding, PartlyClear, RuleContext, RuleVerdict, Slowdown
from gpulse.alerts.rules.lost_replicas import endpoint_subject
from gpulse.alerts.rules.objective_windows import CountHistory, RecentCounts, RecentTraffic
from gpulse.alerts.rules.service_level import LATENCY_NAMES, MIN_REQUESTS, SLOWDOWN_FIX, is_idle_on_purpose
from gpulse.common.durations import describe_ms

_DEFAULTS = Objectives()


class Latency:
    name = "latency"
    waits_for_pending = True
    pending = timedelta(minutes=2)
    thresholds = {
        "ttft_ms": Threshold(None, "The p95 time to first token, for an endpoint with no SLO of its own", least=1),
        "itl_ms": Threshold(None, "The p95 time between tokens, for an endpoint with no SLO of its own", least=1),
    }

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        return {endpoint_subject(endpoint): self._verdict(endpoint, context) for endpoint in context.snapshot.endpoints}

    def _objective(self, endpoint: EndpointView, latency: LatencyName, context: RuleContext) -> Objective | None:
        settings = endpoint.row.spec.objectives or _DEFAULTS
        if own := getattr(settings, latency):
            return Objective(latency, settings.percentile, own.total_seconds())
        ms = context.limit(self, f"{latency}_ms", endpoint=endpoint.row.name)
        return None if ms is None else Objective(latency, settings.percentile, ms / 1000)

    def _verdict(self, endpoint: EndpointView, context: RuleContext) -> RuleVerdict:
        objectives = [objective for name in LATENCIES if (objective := self._objective(endpoint, name, context))]
        if not objectives or is_idle_on_purpose(endpoint):
            return NoFinding.CLEAR
        if context.is_load_tested(endpoint):
            return NoFinding.CANNOT_TELL
        traffic, findings, unmet = RecentTraffic(endpoint, context.now), [], set()
        for objective in objectives:
            recent = traffic.counts(objective)
            if not traffic.shows_recovery(recent):
                unmet.add(objective.name)
            candidates = [recent]
            # A few requests say less than the probes do, unless they are slow themselves.
            if recent.source is Source.SERVED and not recent.has_enough(recent.count, MIN_REQUESTS):
                candidates.append(traffic.probed(objective))
            for candidate in candidates:
                if missed := self._missed(endpoint, candidate, context):
                    finding = _finding(endpoint.row.name, candidate, missed, traffic.total_with_prefill)
                    findings.append(traffic.attributed(finding, objective))
        if findings:
            return findings[0]
        met = [f"slow-{name}" for name in LATENCIES if name not in unmet]
        return PartlyClear(met, {}) if unmet else NoFinding.CLEAR

    def _missed(self, endpoint: EndpointView, recent: RecentCounts, context: RuleContext) -> EventCount | None:
        """Return the events since the objective was last met, if too many of them are slow for that to be chance.

        The counts are kept only while the window is over the budget, so a healthy endpoint has no state.
        """
        allowed = recent.objective.allowed_share
        if not recent.count.is_over(allowed):
            return None
        history = context.rule_state.recall(self.name, f"{endpoint_subject(endpoint)} {recent.key}", CountHistory)
        if history.is_due(context.now):
            history.record(recent.minutes, context.now)
        count = history.count(recent, context.now)
        is_proven = count.is_over(allowed) and recent.as_requests(count).surprise(allowed) >= BEYOND_CHANCE
        is_missed = is_proven and recent.has_enough(count, MIN_REQUESTS) and recent.is_lasting and recent.goes_on
        return count if is_missed else None


def _finding(name: str, recent: RecentCounts, count: EventCount, served: ServedTraffic) -> AlertFinding:
    objective = recent.objective
    latency, threshold_ms = objective.latency, 1000 * objective.threshold_seconds
    assert latency is not None
    percentile = f"p{objective.target_percent:g}"
    evidence = [f"{recent.describe(count)}. The SLO allows {100 * objective.allowed_share:g}%."]
    figures = {"slow_percent": round(100 * count.bad_share, 1), "objective_ms": threshold_ms}
    if recent.source is Source.PROBES:
        evidence.append("It is measured on generation probes, since the engine has timed too few requests.")
    elif estimate := served.distribution(latency).percentile(objective.target_percent):
        figures[f"{latency}_ms"] = round(1000 * estimate.value)
        about = "over" if math.isinf(estimate.high) else "about"
        evidence.append(f"The {percentile} of its users' requests is {about} {describe_ms(1000 * estimate.value)}.")
    return AlertFinding(
        cause=f"slow-{latency}",
        severity=Severity.WARNING,
        summary=f"{name}'s {percentile} {LATENCY_NAMES[latency]} is over its SLO of {describe_ms(threshold_ms)}",
        evidence=evidence,
        fix=SLOWDOWN_FIX,
        figures=figures,
        endpoint=name,
        slowdown=Slowdown(latency),
    )
