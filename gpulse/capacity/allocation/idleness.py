"""Decides whether a GPU's holder is active or idle: an engine by its tokens, any other process by GPU utilization."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from functools import lru_cache

from endpoints.models import State
from endpoints.snapshot import ReplicaView
from endpoints.state.status import OUTAGE_STATES
from fleet.models import Node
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
    replicas: Iterable[ReplicaView], gpus: Iterable[tuple[Node, schema.Gpu]], now: datetime, idle_after: timedelta
) -> ActivityHistory:
    """Return the activity history of the replicas and GPUs whose latest reading shows no work.

    The others need no history, so little is read in a busy fleet.
    """
    columns: dict[str, set[str]] = defaultdict(set)
    for replica in replicas:
        if not _just_served(replica, now, idle_after):
            columns[replica.row.check_series].update(_TRAFFIC)
    for node, reading in gpus:
        if not _if_active(reading.utilization_percent, node.last_seen, now, idle_after):
            columns[node.series].add(_utilization_of(reading.uuid))
    return ActivityHistory(columns, now, idle_after)


def _utilization_of(uuid: str) -> str:
    return f"{uuid} utilization_percent"


def _just_served(replica: ReplicaView, now: datetime, idle_after: timedelta) -> datetime | None:
    observation = replica.observation
    return _if_active(
        observation.tokens_per_second if observation.current_metrics else None, observation.checked_at, now, idle_after
    )


def _if_active(newest: float | None, at: datetime | None, now: datetime, idle_after: timedelta) -> datetime | None:
    """Return the time of the latest reading if it is recent and shows work, so that history need not be read."""
    return at if newest is not None and newest >= 1 and at and at <= now and now - at < idle_after else None


def classify_replica(replica: ReplicaView | None, activity: ActivityHistory) -> UseAndReason:
    """Return the GpuUse of an engine that holds a GPU, such as serving or idle, and the reason.

    `replica` is None if the engine belongs to no endpoint.
    """
    if replica is None:
        return GpuUse.UNKNOWN, "is not a monitored endpoint, so its tokens are not seen; add it as one"
    state = replica.row.state
    if state in OUTAGE_STATES or state == State.SLEEPING:
        return GpuUse.IDLE, f"is {state}, and serves nothing"
    if state == State.STARTING:
        return GpuUse.OTHER_WORK, "is starting"
    if served_at := _just_served(replica, activity.now, activity.idle_after):
        return _serving(activity.now - served_at)
    recent = activity.recent(replica.row.check_series, _TRAFFIC, replica.endpoint.timing.interval)
    if recent.active_at:
        return _serving(activity.now - recent.active_at)
    # Some engines count a request's tokens only when the request ends.
    if recent.observed and (metrics := replica.observation.current_metrics) and metrics.total("running"):
        return GpuUse.SERVING, "is running a request"
    if not recent.observed:
        return GpuUse.UNKNOWN, "shows no token counts, so whether it is serving is unknown"
    return _idle_or_unknown(recent, "served no tokens", activity.idle_after)


def _serving(since_tokens: timedelta) -> UseAndReason:
    return GpuUse.SERVING, f"served tokens {describe_duration(since_tokens)} ago"


def classify_process(
    process: GpuProcess, node: Node, reading: schema.Gpu, activity: ActivityHistory, *, is_beside_engine: bool
) -> UseAndReason:
    """Return the GpuUse of a process that is not a known engine, such as other work or idle, and the reason."""
    if process.orphaned:
        return GpuUse.IDLE, "is a worker that outlived its engine"
    if _is_model_server(process.name or ""):
        return GpuUse.UNKNOWN, "looks like a model server, but is not linked to any endpoint"
    if not (active_at := _if_active(reading.utilization_percent, node.last_seen, activity.now, activity.idle_after)):
        recent = activity.recent(node.series, (_utilization_of(reading.uuid),), node.interval)
        if not recent.observed:
            return GpuUse.UNKNOWN, "is on a GPU that reports no utilization"
        if not (active_at := recent.active_at):
            return _idle_or_unknown(recent, "shown no GPU utilization", activity.idle_after)
    if is_beside_engine:
        return GpuUse.UNKNOWN, "shares the GPU with an engine, so its own utilization is unknown"
    return _other_work(activity.now - active_at)


@lru_cache(maxsize=1)  # a node's GPUs are classified in turn, and were read at the same time
def _other_work(since_active: timedelta) -> UseAndReason:
    return GpuUse.OTHER_WORK, f"is not an engine, and the GPU was active {describe_duration(since_active)} ago"


def _idle_or_unknown(recent: RecentActivity, what: str, idle_after: timedelta) -> UseAndReason:
    if recent.is_quiet:
        return GpuUse.IDLE, f"has {what} for {describe_duration(idle_after)}"
    observed = f"{describe_duration(recent.observed)} of the last {describe_duration(idle_after)}"
    return GpuUse.UNKNOWN, f"has {what}, but was monitored for only {observed}"


@lru_cache(maxsize=1024)  # the search is slow, and a fleet's processes have few names
def _is_model_server(process_name: str) -> bool:
    return bool(_MODEL_SERVER.search(process_name))


def is_background(process: GpuProcess, processes: Sequence[GpuProcess]) -> bool:
    """Return whether the process is too minor to count as a holder: a desktop, its small apps or an NVIDIA service."""
    name = process.name or ""
    if process.engine_id or process.orphaned or process.slurm_job:
        return False
    if _DISPLAY.match(name) or _SERVICE.search(name):
        return True
    if process.memory_used_bytes is None or process.memory_used_bytes >= _MAX_DESKTOP_APP_BYTES:
        return False
    is_work = "python" in name or _is_model_server(name)
    return not is_work and any(_DISPLAY.match(other.name or "") for other in processes)
