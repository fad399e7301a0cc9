"""Retires the silent nodes that were meant to go. One keeps its row and key, so its next report brings it back."""

from datetime import datetime, timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from endpoints.linking.node_names import NodesByName
from endpoints.models import Endpoint
from fleet.cached_rows import NODES
from fleet.ingest.listening import ingest_heartbeat_for
from fleet.models import Node
from gpulse.core.clock_steps import retention_now
from gpulse.core.models import Heartbeat

# A machine that is taken away stops its engines first.
_SHUTDOWN = timedelta(minutes=2)


def retire_nodes() -> None:
    retire_departed_nodes(timezone.now())


def retire_departed_nodes(now: datetime) -> None:
    # Heartbeats first: one read after the nodes could vouch for reports that the nodes do not show yet.
    heartbeats = {heartbeat.name: heartbeat for heartbeat in Heartbeat.objects.all()}
    nodes = NODES.read().values()
    for node in nodes:
        if node.retired_at and node.last_seen and node.retired_at < node.last_seen:
            _unretire(node)
    overdue = [one for one in nodes if not one.retired_at and one.last_seen and now - one.last_seen > one.interval]
    silent = [node for node in overdue if node.missed_its_reports(ingest_heartbeat_for(node, heartbeats))]
    deleted = _deleted_in_kubernetes() if silent else set()
    for node in silent:
        if node.pk in deleted or (node.report and node.report.ephemeral):
            _retire(node, now)


def expire_retired_nodes() -> None:
    """Once the last of its history has gone. One that was declared by its exporter is its owner's to remove."""
    oldest = retention_now() - settings.ROLLUP_RETENTION
    Node.objects.filter(retired_at__lt=oldest, last_seen__lt=oldest, exporter_url="").delete()


def _deleted_in_kubernetes() -> set[int]:
    snapshots = (row.platform.snapshot for row in Endpoint.objects.filter(platform_json__contains='"deleted_nodes"'))
    deleted = [member for snapshot in snapshots if snapshot for member in snapshot.deleted_nodes]
    nodes = NodesByName.of(NODES.read().values() if deleted else ())
    return {node.pk for member in deleted if (node := nodes.of_member(member))}


@transaction.atomic
def _retire(node: Node, now: datetime) -> None:
    if node.last_seen and Node.objects.filter(pk=node.pk, last_seen=node.last_seen).update(retired_at=now):
        node.engines.filter(Q(ended_at=None) | Q(ended_at__gte=node.last_seen - _SHUTDOWN)).update(was_stopped=True)


@transaction.atomic
def _unretire(node: Node) -> None:
    Node.objects.filter(pk=node.pk, retired_at=node.retired_at).update(retired_at=None)
    node.engines.filter(ended_at=None).update(was_stopped=False)
