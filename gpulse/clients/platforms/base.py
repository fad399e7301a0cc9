"""The interface of a platform adapter, and the platform-independent snapshot of an endpoint that it returns.

Snapshots are stored, so they hold only allow-listed fields with secrets masked, and new fields must be optional.
"""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from functools import lru_cache
from typing import Annotated, Any, Generic, Protocol, TypeVar

from pydantic import BaseModel, BeforeValidator

from gpulse.clients.platforms.settings import PlatformSettings
from gpulse.clients.serving_roles import ServingRole
from gpulse.common.redaction import mask_text
from gpulse.diagnosis.changes import ConfigFormat

MAX_INSTANCES = 500
MAX_LOG_LINES = 200
_MAX_LINE_LENGTH = 1000
Settings = TypeVar("Settings", bound=PlatformSettings)


def _safe(value: Any) -> Any:
    return _masked(value[: 10 * _MAX_LINE_LENGTH]) if isinstance(value, str) else value


# Cached, because every rule evaluation validates the stored snapshot again, including its log lines.
@lru_cache(maxsize=16_384)
def _masked(text: str) -> str:
    return mask_text(text)[:_MAX_LINE_LENGTH].replace("\0", "").encode(errors="replace").decode()


Text = Annotated[str, BeforeValidator(_safe)]  # text from the platform, masked and truncated


class PlatformError(Exception):
    """The platform could not be read. The message is shown after "unknown: ", and contains no secret."""

    def __init__(self, reason: str, retry_after_seconds: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after_seconds = retry_after_seconds


class InstancePhase(StrEnum):
    READY = "ready"
    STARTING = "starting"  # loading; has `start_timeout` to become ready
    BLOCKED = "blocked"  # cannot begin loading (no GPU, no image); has `stuck_after` to begin
    CRASH_LOOPING = "crash-looping"
    FAILED = "failed"  # was running, but is not ready now
    DRAINING = "draining"


class PlatformProblem(BaseModel):
    """A problem that the platform shows, with the cause, evidence and fix for an incident."""

    cause: str
    summary: Text  # a clause with no full stop, such as "no node has a free GPU"
    fix: str
    evidence: list[Text] = []
    snippet: str = ""
    figures: dict[str, float | str | None] = {}
    log_lines: list[Text] = []


class InstanceMember(BaseModel):
    """One pod or actor of an instance, with the ids that link it to an engine that an agent reports."""

    name: Text
    node: Text | None = None
    node_address: Text | None = None
    container_id: Text | None = None  # without its runtime's prefix
    pid: int | None = None
    gpu_count: int | None = None  # whole GPUs that the platform has allocated to it


class Instance(BaseModel):
    """A replica: a pod, the pods of one multi-node engine, or a Ray Serve replica."""

    key: Text  # the instance's name, which is the same in every snapshot
    part: Text | None = None  # the name of its EndpointPart, if the endpoint has several
    role: ServingRole | None = None  # set only if prefill and decode run apart
    phase: InstancePhase
    since: datetime | None = None  # when it entered this phase; if None, counted from when gpulse first saw the phase
    reason: Text = ""
    trouble: PlatformProblem | None = None  # reported if the instance stays in this phase for too long
    is_recovering: bool = False  # ready after a crash loop, but not yet for long enough to call the loop over
    is_ready_while_loading: bool = False  # it has no readiness check, so `ready` says only that it runs
    url: str | None = None  # for probing this replica directly
    metrics_port: int | None = None  # if the metrics are not on the port of `url`
    has_openai_routes: bool = True  # False if `url` serves only health and metrics
    members: list[InstanceMember] = []  # the leader first
    revision: Text | None = None  # shared by the instances of one pod template or config
    created_at: datetime | None = None
    restarts: int | None = None
    launch: str | None = None  # the launch command without secrets, from `format_command(safe_launch(...))`
    image: Text | None = None
    version: Text | None = None  # of the engine
    startup_lines: list[Text] = []  # startup log lines, for the memory breakdown


class EndpointPart(BaseModel):
    """A set of instances of one kind, such as routers or model servers.

    The endpoint is serving only if every part is.
    """

    name: Text
    desired: int
    runs_engine: bool = True


class SelectedWorkload(BaseModel):
    """One of several Deployments, StatefulSets or the like whose pods one selector matches."""

    name: Text
    instances: list[Text]  # their keys, as last seen
    labels: dict[Text, Text] = {}  # those that tell its pods from the other workloads' pods
    model: Text | None = None  # as its launch settings name it
    created_at: datetime
    gone_at: datetime | None = None  # when it lost its last pod
    # The server sets these two once it is gone.
    served: list[Text] = []  # the base models that its engines last named
    is_lost: bool = False  # no other workload serves its model, or has replaced it


class Disappearance(BaseModel):
    """Pods that had served are gone, and the platform does not show whether they were deleted or lost."""

    at: datetime
    owner_kind: Text
    terminated_together: int = 0  # how many pods, if all the last ones were seen to be deleted at once
    # The server sets these, from users' traffic.
    was_in_use: bool | None = None
    was_used_that_day: bool = False
    has_served_since: bool = False

    @property
    def seems_harmless(self) -> bool:
        """Return whether these prefill pods were deleted, or the other pods have been seen to serve without them."""
        return self.terminated_together > 0 or self.has_served_since


class Termination(BaseModel):
    """An unplanned exit of an instance."""

    id: Text  # stable across snapshots, so that the exit is counted and its log fetched only once
    instance: Text
    at: datetime
    how: Text  # A clause that completes "At 03:12 ...", such as "the container main of chat-0 exited with status 1".
    is_oom_kill: bool = False  # killed for exceeding host memory
    was_ready: bool | None = None
    log_lines: list[Text] = []  # the log before the exit, which is searched for the cause
    trouble: PlatformProblem | None = None  # a cause that the platform reports, which takes precedence over the log
    otherwise: PlatformProblem | None = None  # the cause to report if neither the log nor an agent shows one


class QueueCounts(BaseModel):
    """A serverless platform's job and worker counts. `completed`, `failed` and `retried` are counters."""

    waiting: int
    running: int
    completed: int | None = None
    failed: int | None = None
    retried: int | None = None
    workers: dict[str, int] = {}  # by the platform's name for each state
    min_workers: int | None = None
    max_workers: int | None = None


class PlatformSnapshot(BaseModel):
    """The state of one endpoint on its platform, as of one poll."""

    instances: list[Instance] = []
    desired: int | None = None  # the desired number of replicas; 0 means scaled to zero
    is_deleted: bool = False  # its workload was removed on purpose, as far as the platform shows
    disappearance: Disappearance | None = None  # set with `is_deleted`, if that is only a guess
    prefill_disappearance: Disappearance | None = None  # only if the other pods could serve alone
    parts: list[EndpointPart] = []
    workloads: list[SelectedWorkload] = []  # only if the selector matches several
    scales_to_zero: bool = False  # the endpoint scales to zero when idle, which generation probes would prevent
    # An adapter need list only new terminations, because the gpulse server keeps the last few.
    terminations: list[Termination] = []
    deleted_nodes: list[InstanceMember] = []  # nodes that hosted the endpoint and were deleted
    queue: QueueCounts | None = None
    form: ConfigFormat
    notes: list[Text] = []  # messages on what could not be read, and what that means for monitoring
    memo: dict[str, Any] = {}  # the adapter's private state, passed back at the next poll; no secrets


@dataclass(frozen=True)
class PollContext(Generic[Settings]):
    """The input to one poll of a platform. `earlier` is the snapshot from the previous poll."""

    settings: Settings
    secret: str = field(repr=False)
    now: datetime
    earlier: PlatformSnapshot | None = None
    engine_secrets: list[str] = field(default_factory=list, repr=False)  # never sent, only removed from logs


class Platform(Protocol[Settings]):
    name: str  # its key in fleet.yaml
    title: str
    # Whether the platform queues requests while no replica can start. If it does, an endpoint in that state is reported
    # as a stuck queue rather than as an outage.
    holds_requests: bool

    async def read(self, poll: PollContext[Settings]) -> PlatformSnapshot:
        """Poll the platform, using only GET requests. Raises PlatformError."""
        ...
