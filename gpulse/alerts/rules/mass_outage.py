"""`mass-outage`: many incidents open together, and one page says what they have in common."""

from collections import Counter
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from endpoints.snapshot import EndpointView
from endpoints.state.status import AVAILABLE_STATES
from gpulse.alerts.models import Incident, Severity
from gpulse.alerts.name_lists import join_names
from gpulse.alerts.rule_kinds import ENDPOINT_DOWN, ENDPOINT_UNKNOWN, MASS_OUTAGE, NODE_SILENT
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules.base import AlertFinding, RuleContext, RuleVerdict
from gpulse.alerts.wording import cause_in_sentence
from gpulse.clients.health_check import Health
from gpulse.clients.http import Fault

_MAX_QUOTED = 10
_NEARLY_ALL = 0.9
_STATES = {
    NODE_SILENT: "node{s} {are} not reporting",
    ENDPOINT_DOWN: "endpoint{s} {are} down",
    ENDPOINT_UNKNOWN: "endpoint{s} {are} in an unknown state",
}
# What the members of a group have suffered. Any other rule goes by its name.
_EVENTS = {
    "crash-loop": "engine{s} {are} in a crash loop",
    "engine-restart": "engine{s} exited",
    "gpu-lost": "GPU{s} {are} lost",
    "gpu-throttled": "node{s} {are} throttled",
    "oom-restart": "engine{s} ran out of memory",
    "saturation": "endpoint{s} {are} saturated",
    "stuck-queue": "engine{s} {are} stuck",
}
# The rules that a network failure can fire in any mix, so their incidents are grouped together.
UNREACHABLE = tuple(_STATES)
_OWN_NETWORK = (
    "Suspect gpulse's own network first. On the machine that runs it, check the link, DNS, firewall and proxy, and run"
    " `gpulse doctor`. Try one endpoint from another machine. If that fails too, look for what they all depend on."
)
_SHARED = "Look first at what they share: power, network, storage or a change to them all."


class MassOutage:
    """A rule whose subjects are groups of incidents, so `notifications.grouping` evaluates it after the others."""

    name = MASS_OUTAGE
    waits_for_pending = False
    thresholds = {"incidents": Threshold(5, "How many incidents of one kind must open together", least=2)}

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        return {}


def finding_for(members: Sequence[Incident], context: RuleContext) -> AlertFinding:
    shared = dict(set.intersection(*(set(member.labels.items()) for member in members)))
    took_down = {name for member in members for name in member.took_down}
    took_down |= {member.endpoint for member in members if member.rule == ENDPOINT_DOWN and member.endpoint}
    causes = Counter(member.cause for member in members)
    typical = next(member for member in members if member.cause == causes.most_common(1)[0][0])
    common, everything = list(_in_common(members, shared, context)), _everything(members, context)
    if everything:
        summary = f"{_counted(members)}. That is {everything}, so suspect gpulse's own network"
        fix = f"{_OWN_NETWORK} The fix for one of them: {typical.fix}"
    else:
        summary = _counted(members) + (f". They share {', '.join(common[:3])}" if common else "")
        fix = f"{_SHARED} The fix for one of them: {typical.fix}"
    evidence = [
        f"They have in common: {', '.join(common)}." if common else "They share no label, host or platform.",
        f"Causes: {'; '.join(f'{cause_in_sentence(cause)} ({count})' for cause, count in causes.most_common())}.",
        *_still_well(members, context),
        *(member.summary for member in members[:_MAX_QUOTED]),
    ]
    return AlertFinding(
        cause="gpulse-network" if everything else "common-cause",
        severity=max((Severity(member.severity) for member in members), key=lambda severity: severity.rank),
        summary=summary,
        evidence=evidence,
        fix=fix,
        figures={"incidents": len(members)},
        endpoint=shared.get("endpoint"),
        node=shared.get("node"),
        since=min(member.onset for member in members),
        labels=shared,
        took_down=sorted(took_down),
        must_resend=True,
    )


def summary_of_rest(ongoing: Sequence[Incident], total: int) -> str:
    return f"{_counted(ongoing)}. That is what remains of a mass outage of {total} incidents"


def _counted(members: Sequence[Incident]) -> str:
    if members[0].rule not in UNREACHABLE:
        places = sorted({member.endpoint or member.node or "" for member in members})
        return f"{_what_happened(members)}: {cause_in_sentence(members[0].cause)}, on {join_names(places)}"
    counts = Counter(member.rule for member in members)
    return " and ".join(
        f"{count} " + _STATES[rule].format(s="s" * (count > 1), are="are" if count > 1 else "is")
        for rule, count in counts.most_common()
    )


def _what_happened(members: Sequence[Incident]) -> str:
    count, first = len(members), members[0]
    is_driver = first.rule == "gpu-lost" and not first.gpu
    words = "node{s} lost {its} GPUs" if is_driver else _EVENTS.get(first.rule, first.rule + " incident{s}")
    is_plural = count > 1
    return f"{count} " + words.format(
        s="s" * is_plural, are="are" if is_plural else "is", its="their" if is_plural else "its"
    )


def _in_common(members: Sequence[Incident], labels: dict[str, str], context: RuleContext) -> Iterator[str]:
    yield from (f"{name}={value}" for name, value in sorted(labels.items()))
    traits = [_traits(member, context) for member in members]
    yield from sorted(set.intersection(*traits))


def _traits(member: Incident, context: RuleContext) -> set[str]:
    traits = set()
    if endpoint := context.endpoints.get(member.endpoint or ""):
        hosts = {urlsplit(server.row.url).hostname for server in endpoint.servers if server.row.url}
        traits |= {f"the host {host}" for host in hosts}
        traits |= {f"the platform {endpoint.platform_title}"} if endpoint.platform_title else set()
    if member.rule not in UNREACHABLE and (node := context.nodes.get(member.node or "")) and node.report:
        traits |= {f"the driver {node.report.driver.version}"} if node.report.driver.version else set()
    return traits


def _everything(members: Sequence[Incident], context: RuleContext) -> str | None:
    """Return a phrase such as "nearly every node that gpulse watches" if that much is unreachable, or else None."""
    if members[0].rule not in UNREACHABLE or _network_works(context):
        return None
    nodes = sum(member.rule == NODE_SILENT for member in members)
    endpoints = {name for member in members for name in (member.endpoint, *member.took_down) if name}
    lost = {"node": (nodes, len(context.nodes)), "endpoint": (len(endpoints), len(context.endpoints))}
    kinds = [kind for kind, (count, total) in lost.items() if count > 1 and count >= _NEARLY_ALL * total]
    if "node" not in kinds and nodes:  # other nodes still report, so the lost nodes explain the lost endpoints
        return None
    nearly = "nearly " * any(lost[kind][0] < lost[kind][1] for kind in kinds)
    return f"{nearly}every {' and '.join(kinds)} that gpulse watches" if kinds else None


def _network_works(context: RuleContext) -> bool:
    """Return whether too many nodes report, or too many endpoints respond, for gpulse to be cut off."""
    nodes = [node.is_live(context.now) for node in context.nodes.values()]
    endpoints = [_is_reachable(endpoint) for endpoint in context.endpoints.values()]
    return any(reached.count(False) < _NEARLY_ALL * len(reached) for reached in (nodes, endpoints))


def _is_reachable(endpoint: EndpointView) -> bool:
    """Return whether anything comes back from the endpoint. An error status or a refused connection counts."""
    return endpoint.row.state in AVAILABLE_STATES or any(
        seen.health not in (None, Health.UNREACHABLE, Health.OFFLINE) or seen.fault == Fault.REFUSED
        for seen in (server.observation for server in endpoint.servers)
    )


def _still_well(members: Sequence[Incident], context: RuleContext) -> list[str]:
    if members[0].rule not in UNREACHABLE:
        return []
    live = sum(node.is_live(context.now) for node in context.nodes.values())
    serving = sum(view.row.state in AVAILABLE_STATES for view in context.endpoints.values())
    counts = [(live, len(context.nodes), "nodes report"), (serving, len(context.endpoints), "endpoints serve")]
    return [f"Meanwhile {' and '.join(f'{count:,} of {total:,} {what}' for count, total, what in counts if total)}."]
