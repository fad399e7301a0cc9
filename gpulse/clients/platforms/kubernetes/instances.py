"""A group of pods as the server stores it. Nothing of a pod's spec gets here unmasked."""

from datetime import datetime, timedelta

from gpulse.clients.platforms.base import Instance, Phase
from gpulse.clients.platforms.kubernetes.api import Api
from gpulse.clients.platforms.kubernetes.groups import Group
from gpulse.clients.platforms.kubernetes.logs import read_startup
from gpulse.clients.platforms.kubernetes.memo import Track
from gpulse.clients.platforms.kubernetes.phases import Standing, vital_containers
from gpulse.diagnosis.launch import format_command
from gpulse.diagnosis.launch_files.written import version_of_image
from gpulse.diagnosis.redact import safe_launch

_ASK_AGAIN, _LONGEST_START = timedelta(minutes=1), timedelta(minutes=30)


def instance_of(group: Group, standing: Standing, track: Track, earlier: Instance | None) -> Instance:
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
        restarts=max(sum(one.pod.status_of(c).restart_count for c in vital_containers(one)) for one in group.live),
        launch=format_command(safe_launch(leader.launch)) if leader.launch else None,
        image=leader.container.image or None,
        version=version_of_image(leader.container.image) or track.version,
        startup_lines=earlier.startup_lines if earlier and has_lines else [],
    )


def lacks_startup(instance: Instance, track: Track, now: datetime) -> bool:
    return instance.phase is Phase.READY and not track.has_startup and now >= (track.startup_due_at or now)


async def add_startup(api: Api, instance: Instance, group: Group, track: Track, now: datetime) -> None:
    excerpt = await read_startup(api, group.leader)
    is_late = now - (track.ready_since or now) > _LONGEST_START
    track.startup_due_at = now + _ASK_AGAIN
    track.has_startup = is_late or bool(excerpt and (excerpt.got_ready or group.leader.tells_readiness))
    if excerpt:
        track.version = excerpt.version or track.version
        instance.version = version_of_image(group.leader.container.image) or track.version
        instance.startup_lines = excerpt.lines
