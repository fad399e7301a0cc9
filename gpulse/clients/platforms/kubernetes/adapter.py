"""One reading of an endpoint on Kubernetes."""

import asyncio
from datetime import timedelta
from pathlib import Path

from gpulse.clients.access import Access
from gpulse.clients.addresses import host_and_port, is_loopback
from gpulse.clients.http import Client
from gpulse.clients.platforms.base import MAX_INSTANCES, InstancePhase, PlatformSnapshot, PollContext
from gpulse.clients.platforms.kubernetes.access import ClusterAccess, in_cluster
from gpulse.clients.platforms.kubernetes.api import TITLE, KubernetesApi
from gpulse.clients.platforms.kubernetes.engines import engine_pods, is_model_endpoint
from gpulse.clients.platforms.kubernetes.exits import last_exits
from gpulse.clients.platforms.kubernetes.groups import PodGroup, groups_of, missing_rank_selectors, with_missing_ranks
from gpulse.clients.platforms.kubernetes.hosts import add_deleted_nodes
from gpulse.clients.platforms.kubernetes.instances import add_startup_log, instance_of, needs_startup_log
from gpulse.clients.platforms.kubernetes.kubeconfig import from_kubeconfig
from gpulse.clients.platforms.kubernetes.owners import find_owners, replica_failure_notes
from gpulse.clients.platforms.kubernetes.state import KubernetesState, ReplicaHistory
from gpulse.clients.platforms.kubernetes.terminations import new_termination
from gpulse.clients.platforms.kubernetes.tracking import count_failures, update_history
from gpulse.clients.platforms.settings import KubernetesSettings
from gpulse.diagnosis.changes import ConfigFormat

_MAX_STARTUP_LOGS = 10  # in one reading
# A LeaderWorkerSet deletes a failed group and makes it again, so its loop outlives its pods.
_HISTORY_RETENTION = timedelta(minutes=10)
KubernetesPoll = PollContext[KubernetesSettings]


class Kubernetes:
    name = "kubernetes"
    title = TITLE
    holds_requests = False

    async def read(self, reading: KubernetesPoll) -> PlatformSnapshot:
        cluster = await asyncio.to_thread(_cluster, reading)
        memo = KubernetesState.model_validate(reading.earlier.memo if reading.earlier else {})
        async with Client(cluster.access) as client:
            api = KubernetesApi(client, cluster, reading.settings.namespace, memo.pauses, reading.now)
            groups = await _groups(api, reading.settings)
            snapshot = PlatformSnapshot(form=_config_format(groups, reading.earlier))
            await _add_replicas(snapshot, api, groups, memo, reading)
            await add_deleted_nodes(snapshot, api, memo, reading.now)
            if all(one.phase is InstancePhase.DRAINING for one in snapshot.instances):
                await _add_desired(snapshot, api, groups, reading)
        memo.pauses = api.pauses
        memo.tracks = {
            key: track for key, track in memo.tracks.items() if reading.now - track.seen_at < _HISTORY_RETENTION
        }
        notes = [
            *snapshot.notes,
            *(pause.note for pause in api.pauses.values() if pause.note),
            *_setup_notes(cluster, groups),
        ]
        return PlatformSnapshot(
            **dict(snapshot) | {"notes": notes, "memo": memo.model_dump(mode="json", exclude_defaults=True)}
        )


def _cluster(reading: KubernetesPoll) -> ClusterAccess:
    settings = reading.settings
    if settings.kubeconfig:
        return from_kubeconfig(Path(settings.kubeconfig), settings.context, reading.now)
    if settings.api_url:
        return ClusterAccess(settings.api_url, Access(reading.secret, ca=settings.ca or ""), "token")
    return in_cluster(settings.ca)


async def _groups(api: KubernetesApi, settings: KubernetesSettings) -> list[PodGroup]:
    pods = await asyncio.to_thread(engine_pods, await api.pods(settings.selector), settings)
    for selector in missing_rank_selectors(groups_of(pods)):
        pods = with_missing_ranks(pods, engine_pods(await api.pods(selector), settings, are_selected=False))
    # Evicted pods pile up in their thousands.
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
    memo: KubernetesState,
    reading: KubernetesPoll,
) -> None:
    now, earlier = reading.now, {one.key: one for one in reading.earlier.instances} if reading.earlier else {}
    started = []
    for group in groups:
        track = memo.tracks.setdefault(group.key, ReplicaHistory(seen_at=now))
        track.seen_at = now
        ends = [end for one in group.pods for end in last_exits(one, now)]
        count_failures(track, group, ends)
        standing = update_history(track, group, now) if group.live else None
        if termination := await new_termination(api, track, group, ends, now):
            snapshot.terminations.append(termination)
        if standing:
            snapshot.instances.append(instance := instance_of(group, standing, track, earlier.get(group.key)))
            started += [(instance, group, track)] if needs_startup_log(instance, track, now) else []
    for instance, group, track in started[:_MAX_STARTUP_LOGS]:
        if api.may_ask("pods/log"):
            await add_startup_log(api, instance, group, track, now)


async def _add_desired(
    snapshot: PlatformSnapshot, api: KubernetesApi, groups: list[PodGroup], reading: KubernetesPoll
) -> None:
    """Only an endpoint with no replica left needs it."""
    owners = await find_owners(api, reading.settings.selector)
    if owners:
        snapshot.desired = sum(owner.spec.replicas for owner in owners)
        snapshot.notes += replica_failure_notes(owners)
    elif any(not group.live and group.leader.pod.status.phase == "Failed" for group in groups):
        snapshot.desired = 1
        snapshot.notes.append("Only failed pods are left, and none has taken their place.")
    elif owners is None and reading.earlier and not ((pause := api.pauses.get("deployments")) and pause.is_refusal):
        snapshot.desired = reading.earlier.desired


def _setup_notes(cluster: ClusterAccess, groups: list[PodGroup]) -> list[str]:
    leaders = [group.leader for group in groups if group.has_leader and group.leader.pod.status.pod_ip]
    remarks = []
    if cluster.access.api_key and cluster.url.startswith("http:") and not is_loopback(host_and_port(cluster.url)[0]):
        remarks.append("The API's address is plain http, so the token travels in clear.")
    if any(one.url is None for one in leaders):
        remarks.append("The engine's port is not in its pod's spec, so it is not probed: set `port`.")
    if any(not one.has_readiness_check for one in leaders):
        remarks.append("Its container has no readiness probe, so Kubernetes calls it ready while it still loads.")
    return remarks
