"""A group of pods as the server stores it. Nothing of a pod's spec gets here unmasked."""

from datetime import datetime, timedelta

from gpulse.clients.platforms.base import Instance, InstancePhase
from gpulse.clients.platforms.kubernetes.api import KubernetesApi
from gpulse.clients.platforms.kubernetes.groups import PodGroup
from gpulse.clients.platforms.kubernetes.logs import read_startup_log
from gpulse.clients.platforms.kubernetes.phases import PhaseAssessment, essential_containers
from gpulse.clients.platforms.kubernetes.state import ReplicaHistory
from gpulse.diagnosis.launch import format_command
from gpulse.diagnosis.launch_files.parsed_launch import version_of_image
from gpulse.diagnosis.launch_redaction import safe_launch

_RETRY_INTERVAL, _MAX_STARTUP_WAIT = timedelta(minutes=1), timedelta(minutes=30)


def instance_of(
    group: PodGroup, standing: PhaseAssessment, track: ReplicaHistory, earlier: Instance | None
) -> Instance:
    leader = group.leader
    has_lines = track.has_startup or track.startup_due_at
    return Instance(
        key=group.key,
        phase=standing.phase,
        since=standing.since,
        reason=standing.reason,
        trouble=standing.trouble,
        url=leader.url if group.has_leader else None,
        members=[one.member for one in group.live],
        revision=group.revision,
        created_at=leader.pod.metadata.creation_timestamp,
        restarts=max(sum(one.pod.status_of(c).restart_count for c in essential_containers(one)) for one in group.live),
        launch=format_command(safe_launch(leader.launch)) if leader.launch else None,
        image=leader.container.image or None,
        version=version_of_image(leader.container.image) or track.version,
        startup_lines=earlier.startup_lines if earlier and has_lines else [],
    )


def needs_startup_log(instance: Instance, track: ReplicaHistory, now: datetime) -> bool:
    return instance.phase is InstancePhase.READY and not track.has_startup and now >= (track.startup_due_at or now)


async def add_startup_log(
    api: KubernetesApi, instance: Instance, group: PodGroup, track: ReplicaHistory, now: datetime
) -> None:
    excerpt = await read_startup_log(api, group.leader)
    is_late = now - (track.ready_since or now) > _MAX_STARTUP_WAIT
    track.startup_due_at = now + _RETRY_INTERVAL
    track.has_startup = is_late or bool(excerpt and (excerpt.got_ready or group.leader.has_readiness_check))
    if excerpt:
        track.version = excerpt.version or track.version
        instance.version = version_of_image(group.leader.container.image) or track.version
        instance.startup_lines = excerpt.lines
