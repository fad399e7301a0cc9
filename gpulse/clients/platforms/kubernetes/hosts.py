"""Finds which of the nodes that hosted an endpoint's pods have been deleted. A NotReady node does not count."""

from datetime import datetime, timedelta

from gpulse.clients.platforms.base import InstanceMember, InstancePhase, PlatformSnapshot
from gpulse.clients.platforms.kubernetes.api import KubernetesApi
from gpulse.clients.platforms.kubernetes.state import KnownHost, KubernetesState

_HOST_RETENTION = timedelta(hours=6)  # long, because an autoscaler removes a node well after its last pod ends
_CHECK_INTERVAL = timedelta(seconds=15)
_MAX_CHECKS_PER_POLL = 20
_MAX_HOSTS = 1000


async def add_deleted_nodes(
    snapshot: PlatformSnapshot, api: KubernetesApi, state: KubernetesState, now: datetime
) -> None:
    """List the deleted nodes in the snapshot, and mark the instances on them as draining."""
    for member in (member for instance in snapshot.instances for member in instance.members):
        if member.node:
            host = state.hosts.setdefault(member.node, KnownHost(used_at=now, asked_at=now))
            host.used_at, host.address = now, member.node_address or host.address
    recent = sorted(state.hosts.items(), key=lambda pair: pair[1].used_at)[-_MAX_HOSTS:]
    state.hosts = {name: host for name, host in recent if now - host.used_at < _HOST_RETENTION}

    due = [pair for pair in state.hosts.items() if _is_due(pair[1], now)]
    for name, host in sorted(due, key=lambda pair: pair[1].asked_at)[:_MAX_CHECKS_PER_POLL]:
        if (is_deleted := await api.is_node_deleted(name)) is not None:
            host.asked_at, host.is_deleted = now, is_deleted

    deleted = {name: host for name, host in state.hosts.items() if host.is_deleted}
    snapshot.deleted_nodes = [
        InstanceMember(name=name, node=name, node_address=host.address) for name, host in deleted.items()
    ]
    for instance in snapshot.instances:
        # A deleted node's pod stays listed for about a minute, until the control plane garbage-collects it.
        if instance.members and all(member.node in deleted for member in instance.members):
            instance.phase, instance.reason = InstancePhase.DRAINING, "its node was deleted"
            instance.since, instance.trouble = None, None


def _is_due(host: KnownHost, now: datetime) -> bool:
    """Return whether to ask the API now if the node still exists.

    A deleted node is checked again only while a pod refers to it, because a new node may have taken its name.
    """
    return now - host.asked_at >= _CHECK_INTERVAL and (not host.is_deleted or host.used_at == now)
