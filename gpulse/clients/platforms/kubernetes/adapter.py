"""Polls Kubernetes for one endpoint, and builds its snapshot."""

import asyncio
from datetime import timedelta

from gpulse.clients.addresses import host_and_port, is_loopback
from gpulse.clients.platforms.base import MAX_INSTANCES, InstancePhase, PlatformSnapshot, PollContext
from gpulse.clients.platforms.kubernetes.access import ClusterAccess
from gpulse.clients.platforms.kubernetes.api import TITLE, KubernetesApi
from gpulse.clients.platforms.kubernetes.cluster import cluster_of
from gpulse.clients.platforms.kubernetes.connections import shared_client
from gpulse.clients.platforms.kubernetes.discovery.deletion import (
    disappearance_of,
    is_deleted,
    is_deletion_in_doubt,
    remember_pods,
)
from gpulse.clients.platforms.kubernetes.discovery.membership import has_pod
from gpulse.clients.platforms.kubernetes.engines import engine_pods, is_model_endpoint
from gpulse.clients.platforms.kubernetes.exits import last_exits
from gpulse.clients.platforms.kubernetes.groups import PodGroup, groups_of, missing_rank_selectors, with_missing_ranks
from gpulse.clients.platforms.kubernetes.hosts import add_deleted_nodes
from gpulse.clients.platforms.kubernetes.instances import add_startup_log, instance_of, needs_startup_log
from gpulse.clients.platforms.kubernetes.objects import KubernetesWorkload
from gpulse.clients.platforms.kubernetes.owners import are_owners_refused, find_owners, replica_failure_notes
from gpulse.clients.platforms.kubernetes.roles import add_roles
from gpulse.clients.platforms.kubernetes.state import KubernetesState, ReplicaHistory
from gpulse.clients.platforms.kubernetes.terminations import new_termination
from gpulse.clients.platforms.kubernetes.tracking import count_failures, update_history
from gpulse.clients.platforms.kubernetes.workloads import add_workloads
from gpulse.clients.platforms.settings import KubernetesSettings
from gpulse.diagnosis.changes import ConfigFormat

_MAX_STARTUP_LOGS = 10  # per poll
# How long a replica's history is kept after its pods are gone. A LeaderWorkerSet deletes and recreates a failed group,
# so a crash loop can be seen only if the history outlives the pods.
_HISTORY_RETENTION = timedelta(minutes=10)
KubernetesPoll = PollContext[KubernetesSettings]


class Kubernetes:
    name = "kubernetes"
    title = TITLE
    holds_requests = False

    async def read(self, poll: KubernetesPoll) -> PlatformSnapshot:
        cluster = await asyncio.to_thread(cluster_of, poll.settings, poll.secret, poll.now)
        state = KubernetesState.model_validate(poll.earlier.memo if poll.earlier else {})
        api = KubernetesApi(shared_client(cluster), cluster, poll.settings.namespace, state.pauses, poll.now)
        groups = await _groups(api, poll.settings)
        snapshot = PlatformSnapshot(form=_config_format(groups, poll.earlier))
        await _add_replicas(snapshot, api, groups, state, poll)
        await add_deleted_nodes(snapshot, api, state, poll.now)
        await add_roles(snapshot, api, groups, state, poll)
        add_workloads(snapshot, groups, poll.earlier, poll.now)
        remember_pods(state, pods := [member.pod for group in groups for member in group.pods])
        if all(instance.phase is InstancePhase.DRAINING for instance in snapshot.instances):
            owners = await find_owners(api, poll.settings)
            _add_desired(snapshot, api, groups, owners, poll)
            snapshot.is_deleted = is_deleted(state, pods, owners, are_owners_refused(api), poll.now)
            if snapshot.is_deleted and is_deletion_in_doubt(state, pods, owners):
                earlier = poll.earlier.disappearance if poll.earlier else None
                snapshot.disappearance = disappearance_of(state.last_pods, earlier, poll.now)
        elif _may_lack_replicas(snapshot, state, poll):
            snapshot.desired = await _desired_beside(api, groups, poll)
        state.pauses = api.pauses
        state.tracks = {
            key: history for key, history in state.tracks.items() if poll.now - history.seen_at < _HISTORY_RETENTION
        }
        notes = [
            *snapshot.notes,
            *(pause.note for pause in api.pauses.values() if pause.note),
            *_setup_notes(cluster, groups),
        ]
        return PlatformSnapshot(
            **dict(snapshot) | {"notes": notes, "memo": state.model_dump(mode="json", exclude_defaults=True)}
        )


async def _groups(api: KubernetesApi, settings: KubernetesSettings) -> list[PodGroup]:
    listed = [pod for pod in await api.pods(settings.selector or "") if has_pod(settings.workload, pod)]
    pods = await asyncio.to_thread(engine_pods, listed, settings)
    for selector in missing_rank_selectors(groups_of(pods)):
        pods = with_missing_ranks(pods, engine_pods(await api.pods(selector), settings, are_selected=False))
    # Evicted pods can accumulate in thousands, so cap the list: live groups first, then the newest of the others.
    return sorted(groups_of(pods), key=_precedence)[:MAX_INSTANCES]


def _precedence(group: PodGroup) -> tuple[bool, float]:
    created = group.leader.pod.metadata.creation_timestamp
    return (False, 0) if group.live else (True, -created.timestamp() if created else 0)


def _config_format(groups: list[PodGroup], earlier: PlatformSnapshot | None) -> ConfigFormat:
    if earlier and not groups:
        return earlier.form
    return (
        ConfigFormat.MODEL_ENDPOINT
        if any(is_model_endpoint(group.leader.pod) for group in groups)
        else ConfigFormat.KUBERNETES
    )


async def _add_replicas(
    snapshot: PlatformSnapshot,
    api: KubernetesApi,
    groups: list[PodGroup],
    state: KubernetesState,
    poll: KubernetesPoll,
) -> None:
    now, earlier = poll.now, {known.key: known for known in poll.earlier.instances} if poll.earlier else {}
    started = []
    for group in groups:
        history = state.tracks.setdefault(group.key, ReplicaHistory(seen_at=now))
        history.seen_at = now
        exits = [container_exit for member in group.pods for container_exit in last_exits(member, now)]
        count_failures(history, group, exits)
        assessment = update_history(history, group, now) if group.live else None
        if termination := await new_termination(api, history, group, exits, now):
            snapshot.terminations.append(termination)
        if assessment:
            snapshot.instances.append(instance := instance_of(group, assessment, history, earlier.get(group.key)))
            started += [(instance, group, history)] if needs_startup_log(instance, history, now) else []
    for instance, group, history in started[:_MAX_STARTUP_LOGS]:
        if api.may_request("pods/log"):
            await add_startup_log(api, instance, group, history, now)


def _add_desired(
    snapshot: PlatformSnapshot,
    api: KubernetesApi,
    groups: list[PodGroup],
    owners: list[KubernetesWorkload] | None,
    poll: KubernetesPoll,
) -> None:
    """Set the desired replica count of an endpoint that has no replica left."""
    if owners:
        snapshot.desired = sum(owner.spec.replicas for owner in owners)
        snapshot.notes += replica_failure_notes(owners)
    elif any(not group.live and group.leader.pod.status.phase == "Failed" for group in groups):
        snapshot.desired = 1
        snapshot.notes.append("Only failed pods are left, and none has taken their place.")
    elif owners is None and poll.earlier and not ((pause := api.pauses.get("deployments")) and pause.is_refusal):
        snapshot.desired = poll.earlier.desired


def _may_lack_replicas(snapshot: PlatformSnapshot, state: KubernetesState, poll: KubernetesPoll) -> bool:
    """Return whether a replica that had failed has just gone, or the last poll found fewer than were wanted."""
    if poll.earlier is None:
        return False
    before, now = _remaining(poll.earlier), _remaining(snapshot)
    has_failed = (key in state.tracks and state.tracks[key].failure for key in before - now)
    return any(has_failed) or (poll.earlier.desired or 0) > len(now)


def _remaining(snapshot: PlatformSnapshot) -> set[str]:
    return {instance.key for instance in snapshot.instances if instance.phase is not InstancePhase.DRAINING}


async def _desired_beside(api: KubernetesApi, groups: list[PodGroup], poll: KubernetesPoll) -> int | None:
    """Return how many replicas the workloads of these pods want. None for multi-node engines, whose pods are ranks."""
    if any(group.size > 1 or len(group.live) > 1 for group in groups):
        return None
    labels = [group.leader.pod.metadata.labels.items() for group in groups]
    counts = [
        owner.spec.replicas
        for owner in await find_owners(api, poll.settings) or []
        if any(owner.spec.template.metadata.labels.items() <= of_pod for of_pod in labels)
    ]
    return sum(counts) or None


def _setup_notes(cluster: ClusterAccess, groups: list[PodGroup]) -> list[str]:
    leaders = [group.leader for group in groups if group.has_leader and group.leader.pod.status.pod_ip]
    notes = []
    if cluster.access.api_key and cluster.url.startswith("http:") and not is_loopback(host_and_port(cluster.url)[0]):
        notes.append("The API's URL is plain http, so the token travels in clear text.")
    if any(leader.url is None for leader in leaders):
        notes.append("The engine's port is not in its pod's spec, so it is not probed: set `port`.")
    if any(not leader.has_readiness_check for leader in leaders):
        notes.append("Its container has no readiness probe, so Kubernetes calls it ready while it still loads.")
    return notes
