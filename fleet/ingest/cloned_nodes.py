"""Notices a second machine that signs with a node's key, as one started from a copy of its disk does."""

from collections.abc import Collection
from datetime import datetime, timedelta

from fleet.models import Node
from gpulse.protocol.report import Report

_SLACK = timedelta(seconds=5)
_WARN_FOR = timedelta(minutes=5)


def is_from_clone(node: Node, report: Report, now: datetime) -> bool:
    """Another machine, and one that was already up when the node last reported. So it is not the node, rebooted."""
    if report.run_id == node.run_id or not node.is_live(now) or node.report is None or node.last_seen is None:
        return False
    ours, theirs = node.report.host.boot_id, report.host.boot_id
    cards, other_cards = ({gpu.uuid for gpu in one.gpus if gpu.status == "ok"} for one in (node.report, report))
    # Machines that were resumed from one snapshot share a boot.
    is_another = bool(ours and theirs and ours != theirs) or bool(cards and other_cards and not cards & other_cards)
    return is_another and (report.host.uptime_seconds or 0) > (now - node.last_seen + _SLACK).total_seconds()


def describe(name: str) -> str:
    return (
        f"two machines report as {name}: on the one that has a copy of its key, stop the agent, delete its state"
        " folder, and start it with a token and a name of its own"
    )


def record_clones(node_ids: Collection[int], now: datetime) -> None:
    """Record that a clone of each of these nodes has just reported. The caller has locked their rows."""
    if node_ids:
        Node.objects.filter(pk__in=node_ids).update(clone_seen_at=now)


def cloned_node_names(now: datetime) -> list[str]:
    """Return the names of the nodes whose clone has reported in the last five minutes."""
    return list(Node.objects.filter(clone_seen_at__gt=now - _WARN_FOR).values_list("name", flat=True))
