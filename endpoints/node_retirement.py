"""Retires nodes that stopped reporting because they were removed on purpose: ephemeral, or deleted in Kubernetes.

A retired node keeps its row and its key, so its next report brings it back.
"""

from datetime import datetime, timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from endpoints.linking.node_names import NodesByName
from endpoints.models import Endpoint
from fleet.cached_rows import NODES
from fleet.ingest.availability import ingest_heartbeat_for
from fleet.models import Node
from gpulse.core.clock_steps import retention_now
from gpulse.core.heartbeats import read_all

# A machine that is shut down stops its engines first, so exits this close to its last report were planned.
_SHUTDOWN = timedelta(minutes=2)


def retire_nodes() -> None:
    retire_departed_nodes(timezone.now())


def retire_departed_nodes(now: datetime) -> None:
    # Read the heartbeats before the nodes. A later heartbeat could vouch for reports that the nodes do not show yet.
    heartbeats = read_all()
    nodes = NODES.read().values()
    for node in nodes:
        if node.retired_at and node.last_seen and node.retired_at < node.last_seen:
            _unretire(node)
    overdue = [
        node for node in nodes if not node.retired_at and node.last_seen and now - node.last_seen > node.interval
    ]
    not_reporting = [node for node in overdue if node.missed_its_reports(ingest_heartbeat_for(node, heartbeats))]
    deleted = _deleted_in_kubernetes() if not_reporting else set()
    for node in not_reporting:
        if node.pk in deleted or (node.report and node.report.ephemeral):
            _retire(node, now)


def expire_retired_nodes() -> None:
    """Delete retired nodes whose history has expired. A dcgm-exporter node was added by hand, and is left alone."""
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
