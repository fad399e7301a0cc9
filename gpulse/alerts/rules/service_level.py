"""What the rules about load and latency share: which replicas they read, and when a problem has lasted."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime

from endpoints.latency.recent import WINDOW
from endpoints.latency.served import ServedTraffic
from endpoints.models import State
from endpoints.snapshot import EndpointView, ReplicaView
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleVerdict
from gpulse.clients.serving_roles import ServingRole

MIN_SECONDS = WINDOW.total_seconds() / 2
MIN_REQUESTS = 20
MIN_BAD_EVENTS = 3
MIN_PROBES = 5
LATENCY_NAMES = {"ttft": "time to first token (TTFT)", "itl": "inter-token latency (ITL)"}
# Stands in for the explanation of a slowdown, wherever there is none.
SLOWDOWN_FIX = (
    "If requests queue, add replicas. Otherwise look for longer prompts, a colder prefix cache or a slow GPU."
)
_SERVING_STATES = (State.SERVING, State.SATURATED, State.DEGRADED)


def serving_replicas(endpoint: EndpointView) -> list[ReplicaView]:
    return list(filter(_is_serving, endpoint.probed))


def serving_prefill_replicas(endpoint: EndpointView) -> list[ReplicaView]:
    """Return the replicas that `serving_replicas` leaves out. Their queues and failures are hidden from the others."""
    prefill = [replica for replica in endpoint.replicas if replica.row.role == ServingRole.PREFILL]
    return [] if endpoint.counted(prefill) else list(filter(_is_serving, prefill))


def with_prefill_fix(finding: AlertFinding) -> AlertFinding:
    """Give a slowdown the fix for slow prefill. It is not explained, since that would use decode's history."""
    fix = "Look for longer prompts or fewer prefix cache hits, or add prefill replicas."
    return replace(finding, fix=fix, slowdown=None) if finding.slowdown else finding


def on_prefill(finding: AlertFinding) -> AlertFinding:
    return with_prefill_fix(
        replace(finding, evidence=[*finding.evidence, "These figures are of its prefill replicas."])
    )


def worse_of(decode: RuleVerdict, prefill: RuleVerdict) -> RuleVerdict:
    """Return the endpoint's verdict, from those on its two roles."""
    if isinstance(prefill, AlertFinding):
        is_covered = isinstance(decode, AlertFinding) and decode.severity in (Severity.CRITICAL, prefill.severity)
        return decode if is_covered else on_prefill(prefill)
    return prefill if decode is NoFinding.CLEAR else decode


def _is_serving(replica: ReplicaView) -> bool:
    return replica.row.state in _SERVING_STATES and replica.observation.is_answering


def is_idle_on_purpose(endpoint: EndpointView) -> bool:
    """Return whether the endpoint is asleep or scaled to zero, which clears any alert about its load."""
    return endpoint.row.state in (State.SCALED_TO_ZERO, State.SLEEPING)


def is_lasting(minutes: Iterable[ServedTraffic]) -> bool:
    return sum(minute.seconds for minute in minutes) >= MIN_SECONDS


def goes_on(troubled: Iterable[datetime], minutes: Iterable[datetime]) -> bool:
    """Return whether any of the `troubled` minutes is among the two latest.

    This tells a current problem from a burst that has ended but is still in the rule's window.
    """
    return not set(sorted(minutes)[-2:]).isdisjoint(troubled)
