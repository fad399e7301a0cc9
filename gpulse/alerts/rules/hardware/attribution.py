"""Attributes events such as Xids and OOM kills to the job, container, engine or program that caused them."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from pydantic import BaseModel

from fleet.models import Event, Node
from gpulse.alerts.rules.base import Facts, Finding, NoFinding, Rule, Verdict
from gpulse.alerts.rules.hardware.readings import report_of
from gpulse.protocol.report import Owner

_MOST_OWNERS = 20
MOST_LISTED = 8


class _Blamed(BaseModel):
    subjects: list[str] = []


def events_by_node(context: Facts, kind: str) -> defaultdict[int, list[Event]]:
    found = defaultdict(list)
    for event in context.events:
        if event.kind == kind:
            found[event.node_id].append(event)
    return found


def owner_of(event: Event) -> Owner | None:
    return getattr(event.details, "owner", None)


def endpoint_of(owner: Owner | None, node: Node, context: Facts) -> str | None:
    """Return the name of the endpoint whose engine's process tree contained the process, or None."""
    if owner is None or owner.engine_id is None:
        return None
    for engine in context.picture.engines:
        if (engine.node_id, engine.launch_id) == (node.pk, owner.engine_id):
            replica = context.picture.replicas_by_engine().get(engine.pk)
            return replica.endpoint.row.name if replica else None
    return None


def by_owner(
    rule: Rule, node: Node, events: Sequence[Event], context: Facts, describe: Callable[[list[Event]], Finding]
) -> dict[str, Verdict]:
    """Return a finding for each owner of events.

    It clears once the node, still reporting, has no more from that owner.
    """
    groups = defaultdict(list)
    for event in events:
        groups[f"node:{node.pk}:{_identity(owner_of(event))[:150]}"].append(event)
    found = {subject: describe(group) for subject, group in list(groups.items())[:_MOST_OWNERS]}
    state, is_live = (
        context.rule_state.recall(rule.name, f"node:{node.pk}", _Blamed),
        report_of(node, context) is not None,
    )
    earlier = dict.fromkeys(state.subjects, NoFinding.CLEAR if is_live else NoFinding.CANNOT_TELL)
    state.subjects = sorted(found if is_live else {*found, *earlier})
    return {**earlier, **found}


def _identity(owner: Owner | None) -> str:
    if owner is None:
        return "unknown"
    if owner.engine_id:
        return f"engine:{owner.engine_id}"
    if owner.slurm_job:
        return f"job:{owner.slurm_job}"
    return f"container:{owner.container_id}" if owner.container_id else f"program:{owner.user or ''}:{owner.name or ''}"
