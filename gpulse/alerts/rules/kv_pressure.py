"""A KV cache stays so full that running requests are thrown out and computed again. A full cache alone is normal."""

from datetime import timedelta

from endpoints.snapshot import EndpointView
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules.base import Facts, Finding, NoFinding, Verdict
from gpulse.alerts.rules.lost_replicas import endpoint_subject
from gpulse.alerts.rules.service_level import at_work, goes_on, is_lasting, is_resting, tallies_of, total

_MOST_NAMED = 10
_FIX = (
    "Add replicas, or admit fewer requests at once with a lower --max-num-seqs. For a larger cache, use"
    " --kv-cache-dtype fp8 or more GPUs a replica; its memory ledger shows whether the card has room to spare."
)


class KvPressure:
    name = "kv-pressure"
    waits_for_pending = True
    pending = timedelta(minutes=5)
    thresholds = {
        "kv_percent": Threshold(90, "How full the KV cache must get", most=100),
        "preemptions_per_minute": Threshold(1, "How often a replica must preempt a request meanwhile"),
    }

    def evaluate(self, facts: Facts) -> dict[str, Verdict]:
        return {endpoint_subject(one): self._verdict(one, facts) for one in facts.picture.endpoints}

    def _verdict(self, endpoint: EndpointView, facts: Facts) -> Verdict:
        if facts.is_load_tested(endpoint):
            return NoFinding.CANNOT_TELL
        name = endpoint.row.name
        full = (facts.limit(self, "kv_percent", endpoint=name) or 0) / 100
        least_rate = facts.limit(self, "preemptions_per_minute", endpoint=name) or 0
        evidence, rates, is_known = [], [], False
        for replica in at_work(endpoint):
            tallies = [one for one in tallies_of([replica]) if "preemptions" in one.sums]
            is_known = is_known or is_lasting([one] for one in tallies)
            pressed = [one for one in tallies if one.sums["preemptions"] and (one.peak_kv_usage or 0) >= full]
            if not is_lasting([one] for one in pressed) or not goes_on(pressed, tallies):
                continue
            rate = 60 * total(tallies, "preemptions") / sum(one.seconds for one in tallies)
            if rate >= least_rate:
                peak = max(one.peak_kv_usage or 0 for one in pressed)
                rates.append(rate)
                evidence.append(f"{replica.name} preempts {rate:.0f} requests a minute, its cache {peak:.0%} full.")
        if not rates:
            return NoFinding.CLEAR if is_known or is_resting(endpoint) else NoFinding.CANNOT_TELL
        return Finding(
            cause="preemptions",
            severity=Severity.WARNING,
            summary=f"{name} is short of KV cache, and keeps preempting requests",
            evidence=evidence[:_MOST_NAMED],
            fix=_FIX,
            figures={"preemptions_per_minute": round(sum(rates))},
            endpoint=name,
        )
