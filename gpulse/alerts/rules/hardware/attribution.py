"""Attributes events such as Xids and OOM kills to the job, container, engine or program that caused them."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from fleet.models import Event, Node
from gpulse.alerts.rules.base import AlertFinding, NoFinding, Rule, RuleContext, RuleVerdict
from gpulse.alerts.rules.hardware.readings import report_of
from gpulse.protocol.report import ProcessOwner

_MAX_OWNERS = 20
MAX_LISTED = 8


def events_by_node(context: RuleContext, kind: str) -> defaultdict[int, list[Event]]:
    found = defaultdict(list)
    for event in context.events:
        if event.kind == kind:
            found[event.node_id].append(event)
    return found


def owner_of(event: Event) -> ProcessOwner | None:
    return getattr(event.details, "owner", None)


def endpoint_of(owner: ProcessOwner | None, node: Node, context: RuleContext) -> str | None:
    """Return the name of the endpoint whose engine's process tree contained the process, or None."""
    if owner is None or owner.engine_id is None:
        return None
    for engine in context.snapshot.engines_on(node):
        if engine.launch_id == owner.engine_id:
            replica = context.snapshot.replicas_by_engine().get(engine.pk)
            return replica.endpoint.row.name if replica else None
    return None


def by_owner(
    rule: Rule,
    node: Node,
    events: Sequence[Event],
    context: RuleContext,
    describe: Callable[[list[Event]], AlertFinding],
) -> dict[str, RuleVerdict]:
    """Return a verdict for each job, container, engine or program that has caused events on the node.

    An owner's finding clears once the node is still reporting and has no more recent events from that owner.
    """
    groups, prefix = defaultdict(list), f"node:{node.pk}:"
    for event in events:
        groups[prefix + _identity(owner_of(event))[:150]].append(event)
    found = {subject: describe(group) for subject, group in list(groups.items())[:_MAX_OWNERS]}
    earlier = [incident.subject for incident in context.incidents_of(rule) if incident.subject.startswith(prefix)]
    return {**dict.fromkeys(earlier, NoFinding.CLEAR if report_of(node, context) else NoFinding.CANNOT_TELL), **found}


def _identity(owner: ProcessOwner | None) -> str:
    if owner is None:
        return "unknown"
    if owner.engine_id:
        return f"engine:{owner.engine_id}"
    if owner.slurm_job:
        return f"job:{owner.slurm_job}"
    return f"container:{owner.container_id}" if owner.container_id else f"program:{owner.user or ''}:{owner.name or ''}"
