"""`oom-kill`: the kernel killed a process for lack of RAM. If that ends an engine, `oom-restart` fires as well."""

from functools import partial
from typing import cast

from fleet.models import Event, Node
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding, RuleContext, RuleVerdict, utc_text
from gpulse.alerts.rules.hardware.attribution import MAX_LISTED, by_owner, endpoint_of, events_by_node, owner_of
from gpulse.protocol.report import OomKillEvent

_CAUSES = {
    "cgroup-limit": ("at its memory limit", "Raise the limit of its job, container or unit, or have it use less."),
    "host-out-of-memory": ("as the host ran out of RAM", "Find what holds the RAM, and give it a memory limit."),
    "unknown": ("for lack of RAM", "Read the kernel log. With CAP_SYSLOG the agent names the process itself."),
}


class OomKill:
    name = "oom-kill"
    waits_for_pending = False

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        verdicts: dict[str, RuleVerdict] = {}
        by_node = events_by_node(context, "oom-kill")
        for node in context.nodes_among(self, by_node):
            verdicts |= by_owner(self, node, by_node[node.pk], context, partial(_finding, node, context))
        return verdicts


def _finding(node: Node, context: RuleContext, events: list[Event]) -> AlertFinding:
    lines = [line for event in events if (line := cast(OomKillEvent, event.details).line)]
    cause = "unknown" if not lines else "cgroup-limit" if "Memory cgroup" in lines[-1] else "host-out-of-memory"
    why, fix = _CAUSES[cause]
    return AlertFinding(
        cause,
        Severity.INFO,
        f"The kernel on {node.name} killed {_victim(events[-1])} {why}",
        [f"At {utc_text(event.at)} it killed {_victim(event)}." for event in events[-MAX_LISTED:]],
        fix,
        "sudo dmesg -T | grep -i -E 'oom-kill|out of memory'",
        figures={"kills": len(events)},
        log_lines=lines[-MAX_LISTED:],
        endpoint=endpoint_of(owner_of(events[-1]), node, context),
        node=node.name,
        happened_at=events[-1].at,
    )


def _victim(event: Event) -> str:
    kill = cast(OomKillEvent, event.details)
    return kill.owner.description if kill.owner else kill.name or "a process"
