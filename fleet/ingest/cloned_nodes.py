"""Detects a second machine that signs with a node's key, as happens when the node's disk is cloned."""

from collections.abc import Collection
from datetime import datetime, timedelta

from fleet.models import Node
from gpulse.protocol.report import Report

_SLACK = timedelta(seconds=5)
_WARN_FOR = timedelta(minutes=5)


def is_from_clone(node: Node, report: Report, now: datetime) -> bool:
    """Return whether the report is from a second machine that signs with this node's key.

    The sender must already have been up when the node last reported. Otherwise it may be the node itself, rebooted.
    """
    if report.run_id == node.run_id or not node.is_live(now) or node.report is None or node.last_seen is None:
        return False
    boot_id, other_boot_id = node.report.host.boot_id, report.host.boot_id
    gpus, other_gpus = ({gpu.uuid for gpu in source.gpus if gpu.status == "ok"} for source in (node.report, report))
    # Machines that were resumed from one VM snapshot share a boot id, so compare their GPUs too.
    is_another = bool(boot_id and other_boot_id and boot_id != other_boot_id) or bool(
        gpus and other_gpus and not gpus & other_gpus
    )
    return is_another and (report.host.uptime_seconds or 0) > (now - node.last_seen + _SLACK).total_seconds()


def describe(name: str) -> str:
    return (
        f"two machines report as {name}: on the one that has a copy of its key, stop the agent, delete its state"
        " directory, and start it with a token and a name of its own"
    )


def record_clones(node_ids: Collection[int], now: datetime) -> None:
    """Record that a clone of each of these nodes has just reported. The caller has locked their rows."""
    if node_ids:
        Node.objects.filter(pk__in=node_ids).update(clone_seen_at=now)


def cloned_node_names(now: datetime) -> list[str]:
    """Return the names of the nodes whose clone has reported in the last five minutes."""
    return list(Node.objects.filter(clone_seen_at__gt=now - _WARN_FOR).values_list("name", flat=True))
