"""Notices a second machine that signs with a node's key, as one started from a copy of its disk does."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from fleet.models import Node
from gpulse.core import heartbeats
from gpulse.core.models import Heartbeat
from gpulse.protocol.report import Report

_PREFIX = "twin:"
_SLACK = timedelta(seconds=5)
_REMEMBERED = timedelta(minutes=5)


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


def note(node_ids: Iterable[int], now: datetime) -> None:
    for pk in node_ids:
        heartbeats.beat(f"{_PREFIX}{pk}", now)


def cloned_node_names(now: datetime) -> list[str]:
    beats = Heartbeat.objects.filter(name__startswith=_PREFIX, at__gt=now - _REMEMBERED)
    ids = [name.removeprefix(_PREFIX) for name in beats.values_list("name", flat=True)]
    return list(Node.objects.filter(pk__in=ids).values_list("name", flat=True))
