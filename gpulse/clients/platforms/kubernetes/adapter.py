"""One reading of an endpoint on Kubernetes."""

import asyncio
from datetime import timedelta
from pathlib import Path

from gpulse.clients.access import Access
from gpulse.clients.addresses import host_and_port, is_loopback
from gpulse.clients.http import Client
from gpulse.clients.platforms.base import MOST_INSTANCES, Phase, Reading, Snapshot
from gpulse.clients.platforms.kubernetes.access import Cluster, in_cluster
from gpulse.clients.platforms.kubernetes.api import TITLE, Api
from gpulse.clients.platforms.kubernetes.ends import last_ends
from gpulse.clients.platforms.kubernetes.engines import engine_pods, is_model_endpoint
from gpulse.clients.platforms.kubernetes.groups import Group, groups_of, selectors_of_the_rest, with_the_rest
from gpulse.clients.platforms.kubernetes.hosts import add_deleted_nodes
from gpulse.clients.platforms.kubernetes.instances import add_startup, instance_of, lacks_startup
from gpulse.clients.platforms.kubernetes.kubeconfig import from_kubeconfig
from gpulse.clients.platforms.kubernetes.memo import Memo, Track
from gpulse.clients.platforms.kubernetes.owners import complaints, find_owners
from gpulse.clients.platforms.kubernetes.terminations import new_termination
from gpulse.clients.platforms.kubernetes.tracking import count_failures, follow
from gpulse.clients.platforms.settings import KubernetesSettings
from gpulse.diagnosis.changes import Form

_MOST_STARTUP_LOGS = 10  # in one reading
# A LeaderWorkerSet deletes a failed group and makes it again, so its loop outlives its pods.
_REMEMBERED = timedelta(minutes=10)
KubernetesReading = Reading[KubernetesSettings]


class Kubernetes:
    name = "kubernetes"
    title = TITLE
    holds_requests = False

    async def read(self, reading: KubernetesReading) -> Snapshot:
        cluster = await asyncio.to_thread(_cluster, reading)
        memo = Memo.model_validate(reading.earlier.memo if reading.earlier else {})
        async with Client(cluster.access) as client:
            api = Api(client, cluster, reading.settings.namespace, memo.pauses, reading.now)
            groups = await _groups(api, reading.settings)
            snapshot = Snapshot(form=_form(groups, reading.earlier))
            await _add_replicas(snapshot, api, groups, memo, reading)
            await add_deleted_nodes(snapshot, api, memo, reading.now)
            if all(one.phase is Phase.DRAINING for one in snapshot.instances):
                await _add_desired(snapshot, api, groups, reading)
        memo.pauses = api.pauses
        memo.tracks = {key: track for key, track in memo.tracks.items() if reading.now - track.seen_at < _REMEMBERED}
        notes = [
            *snapshot.notes,
            *(pause.note for pause in api.pauses.values() if pause.note),
            *_remarks(cluster, groups),
        ]
        return Snapshot(
            **dict(snapshot) | {"notes": notes, "memo": memo.model_dump(mode="json", exclude_defaults=True)}
        )


def _cluster(reading: KubernetesReading) -> Cluster:
    settings = reading.settings
    if settings.kubeconfig:
        return from_kubeconfig(Path(settings.kubeconfig), settings.context, reading.now)
    if settings.api_url:
        return Cluster(settings.api_url, Access(reading.secret, ca=settings.ca or ""), "token")
    return in_cluster(settings.ca)


async def _groups(api: Api, settings: KubernetesSettings) -> list[Group]:
    pods = await asyncio.to_thread(engine_pods, await api.pods(settings.selector), settings)
    for selector in selectors_of_the_rest(groups_of(pods)):
        pods = with_the_rest(pods, engine_pods(await api.pods(selector), settings, are_selected=False))
    # Evicted pods pile up in their thousands.
    return sorted(groups_of(pods), key=_precedence)[:MOST_INSTANCES]


def _precedence(group: Group) -> tuple[bool, float]:
    created = group.leader.pod.metadata.creation_timestamp
    return (False, 0) if group.live else (True, -created.timestamp() if created else 0)


def _form(groups: list[Group], earlier: Snapshot | None) -> Form:
    if earlier and not groups:
        return earlier.form
    return Form.MODEL_ENDPOINT if any(is_model_endpoint(group.leader.pod) for group in groups) else Form.KUBERNETES


async def _add_replicas(
    snapshot: Snapshot, api: Api, groups: list[Group], memo: Memo, reading: KubernetesReading
) -> None:
    now, earlier = reading.now, {one.key: one for one in reading.earlier.instances} if reading.earlier else {}
    started = []
    for group in groups:
        track = memo.tracks.setdefault(group.key, Track(seen_at=now))
        track.seen_at = now
        ends = [end for one in group.pods for end in last_ends(one, now)]
        count_failures(track, group, ends)
        standing = follow(track, group, now) if group.live else None
        if termination := await new_termination(api, track, group, ends, now):
            snapshot.terminations.append(termination)
        if standing:
            snapshot.instances.append(instance := instance_of(group, standing, track, earlier.get(group.key)))
            started += [(instance, group, track)] if lacks_startup(instance, track, now) else []
    for instance, group, track in started[:_MOST_STARTUP_LOGS]:
        if api.may_ask("pods/log"):
            await add_startup(api, instance, group, track, now)


async def _add_desired(snapshot: Snapshot, api: Api, groups: list[Group], reading: KubernetesReading) -> None:
    """Only an endpoint with no replica left needs it."""
    owners = await find_owners(api, reading.settings.selector)
    if owners:
        snapshot.desired = sum(owner.spec.replicas for owner in owners)
        snapshot.notes += complaints(owners)
    elif any(not group.live and group.leader.pod.status.phase == "Failed" for group in groups):
        snapshot.desired = 1
        snapshot.notes.append("Only failed pods are left, and none has taken their place.")
    elif owners is None and reading.earlier and not ((pause := api.pauses.get("deployments")) and pause.is_refusal):
        snapshot.desired = reading.earlier.desired


def _remarks(cluster: Cluster, groups: list[Group]) -> list[str]:
    leaders = [group.leader for group in groups if group.has_leader and group.leader.pod.status.pod_ip]
    remarks = []
    if cluster.access.api_key and cluster.url.startswith("http:") and not is_loopback(host_and_port(cluster.url)[0]):
        remarks.append("The API's address is plain http, so the token travels in clear.")
    if any(one.url is None for one in leaders):
        remarks.append("The engine's port is not in its pod's spec, so it is not probed: set `port`.")
    if any(not one.tells_readiness for one in leaders):
        remarks.append("Its container has no readiness probe, so Kubernetes calls it ready while it still loads.")
    return remarks
