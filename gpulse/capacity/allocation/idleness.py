"""Whether one holder is at work: an engine by its tokens, and any other program by its card's utilization."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from endpoints.models import State
from endpoints.snapshot import ReplicaView
from endpoints.state.status import OUTAGE_STATES
from fleet.models import Gpu, Node
from gpulse.capacity.allocation.activity import ActivityHistory, RecentActivity
from gpulse.capacity.allocation.types import GpuUse
from gpulse.common.durations import describe_duration
from gpulse.common.sizes import GIB
from gpulse.protocol import report as schema
from gpulse.protocol.report import GpuProcess

UseAndReason = tuple[GpuUse, str]

_TRAFFIC = ("tokens_per_second", "prompt_tokens_per_second", "requests_per_second")
_DISPLAY = re.compile(r"(?:\S*/)?(Xorg|X|Xwayland|gnome-shell|kwin\w*|plasmashell|mutter|sway|Hyprland|cinnamon)( |$)")
_SERVICE = re.compile(r"nvidia-cuda-mps|nv-hostengine|dcgm-exporter|nvidia-persistenced")
_MODEL_SERVER = re.compile(r"(?i)ollama|llama[-_]|tritonserver|vllm|sglang|text-(generation|embeddings)|ServeReplica")
_MAX_DESKTOP_APP_BYTES = GIB // 2


def activity_of(
    replicas: Iterable[ReplicaView], cards: Iterable[tuple[Node, schema.Gpu]], now: datetime, idle_after: timedelta
) -> ActivityHistory:
    """History is read only for those whose newest reading shows no work, which in a busy fleet are few."""
    columns: dict[str, set[str]] = defaultdict(set)
    for replica in replicas:
        if not _just_served(replica, now, idle_after):
            columns[replica.row.check_series].update(_TRAFFIC)
    for node, reading in cards:
        if not _just_computed(node, reading, now, idle_after):
            columns[node.series].add(_utilization_of(reading.uuid))
    return ActivityHistory(columns, now, idle_after)


def _utilization_of(uuid: str) -> str:
    return f"{uuid} utilization_percent"


def _just_served(replica: ReplicaView, now: datetime, idle_after: timedelta) -> RecentActivity | None:
    seen = replica.observation
    return _if_active(seen.tokens_per_second if seen.current_metrics else None, seen.checked_at, now, idle_after)


def _just_computed(
    node: Node, reading: schema.Gpu | None, now: datetime, idle_after: timedelta
) -> RecentActivity | None:
    return _if_active(reading.utilization_percent if reading else None, node.last_seen, now, idle_after)


def _if_active(
    newest: float | None, at: datetime | None, now: datetime, idle_after: timedelta
) -> RecentActivity | None:
    if newest is None or newest < 1 or at is None or not now - idle_after < at <= now:
        return None
    return RecentActivity(at, watched=idle_after, is_quiet=False)


def classify_replica(replica: ReplicaView | None, activity: ActivityHistory) -> UseAndReason:
    if replica is None:
        return GpuUse.UNKNOWN, "is no endpoint, so its tokens are not seen; add it as one"
    state = replica.row.state
    if state in OUTAGE_STATES or state == State.SLEEPING:
        return GpuUse.IDLE, f"is {state}, and serves nothing"
    if state == State.STARTING:
        return GpuUse.OTHER_WORK, "is starting"
    spell = _just_served(replica, activity.now, activity.idle_after) or activity.spell(
        replica.row.check_series, _TRAFFIC, replica.endpoint.timing.interval
    )
    if spell.active_at:
        return GpuUse.SERVING, f"served tokens {describe_duration(activity.now - spell.active_at)} ago"
    # Some engines count a request's tokens only as it ends.
    if spell.watched and (metrics := replica.observation.current_metrics) and metrics.total("running"):
        return GpuUse.SERVING, "is running a request"
    if not spell.watched:
        return GpuUse.UNKNOWN, "shows no token counts, so whether it serves cannot be told"
    return _idle_or_unknown(spell, "served no tokens", activity.idle_after)


def classify_process(
    process: GpuProcess, gpu: Gpu, activity: ActivityHistory, *, is_beside_engine: bool
) -> UseAndReason:
    if process.orphaned:
        return GpuUse.IDLE, "is a worker that outlived its engine"
    if _MODEL_SERVER.search(process.name or ""):
        return GpuUse.UNKNOWN, "looks like a model server, and no endpoint's tokens are tied to it"
    spell = _just_computed(gpu.node, gpu.reading, activity.now, activity.idle_after) or activity.spell(
        gpu.node.series, (_utilization_of(gpu.uuid),), gpu.node.interval
    )
    if not spell.watched:
        return GpuUse.UNKNOWN, "is on a card that reports no utilization"
    if spell.active_at and is_beside_engine:
        return GpuUse.UNKNOWN, "shares the card with an engine, whose work cannot be told from its own"
    if spell.active_at:
        return (
            GpuUse.OTHER_WORK,
            f"is no engine, and the card computed {describe_duration(activity.now - spell.active_at)} ago",
        )
    return _idle_or_unknown(spell, "computed nothing", activity.idle_after)


def _idle_or_unknown(spell: RecentActivity, what: str, idle_after: timedelta) -> UseAndReason:
    if spell.is_quiet:
        return GpuUse.IDLE, f"has {what} for {describe_duration(idle_after)}"
    watched = f"{describe_duration(spell.watched)} of the last {describe_duration(idle_after)}"
    return GpuUse.UNKNOWN, f"has {what}, but was watched for only {watched}"


def is_background(process: GpuProcess, everyone: Sequence[GpuProcess]) -> bool:
    """A display server and the windows beside it, or NVIDIA's own services. They keep nobody from the card."""
    name = process.name or ""
    if process.engine_id or process.orphaned or process.slurm_job:
        return False
    if _DISPLAY.match(name) or _SERVICE.search(name):
        return True
    is_small = process.memory_used_bytes is not None and process.memory_used_bytes < _MAX_DESKTOP_APP_BYTES
    is_work = "python" in name or _MODEL_SERVER.search(name)
    return is_small and not is_work and any(_DISPLAY.match(other.name or "") for other in everyone)
