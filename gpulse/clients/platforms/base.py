"""What a platform adapter gives: one snapshot of an endpoint, in the same terms whoever launched it.

Snapshots are stored, so they hold only allow-listed fields, masked, and new fields must be optional.
"""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from functools import lru_cache
from typing import Annotated, Any, Generic, Protocol, TypeVar

from pydantic import BaseModel, BeforeValidator

from gpulse.clients.platforms.settings import PlatformSettings
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch_redaction import mask_text

MAX_INSTANCES = 500
MAX_LOG_LINES = 200
_MAX_LINE_LENGTH = 1000
Settings = TypeVar("Settings", bound=PlatformSettings)


def _safe(value: Any) -> Any:
    return _masked(value[: 10 * _MAX_LINE_LENGTH]) if isinstance(value, str) else value


# A stored snapshot is validated again at every evaluation, logs and all.
@lru_cache(maxsize=16_384)
def _masked(text: str) -> str:
    return mask_text(text)[:_MAX_LINE_LENGTH].replace("\0", "").encode(errors="replace").decode()


Text = Annotated[str, BeforeValidator(_safe)]  # anything that came from the platform


class PlatformError(Exception):
    """The platform could not be read. The reason completes "unknown: ...", and holds no secret."""

    def __init__(self, reason: str, retry_after_seconds: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after_seconds = retry_after_seconds


class InstancePhase(StrEnum):
    READY = "ready"
    STARTING = "starting"  # it is loading, and has `start_timeout` to finish
    BLOCKED = "blocked"  # it cannot even begin (no GPU, no image), and has `stuck_after` to get going
    CRASH_LOOPING = "crash-looping"
    FAILED = "failed"  # it ran, and is not ready now
    DRAINING = "draining"


class PlatformProblem(BaseModel):
    """What an incident should say."""

    cause: str
    summary: Text  # with no subject and no full stop: "no node has a free GPU"
    fix: str
    evidence: list[Text] = []
    snippet: str = ""
    figures: dict[str, float | str | None] = {}
    log_lines: list[Text] = []


class InstanceMember(BaseModel):
    """One process group of an instance, by which an agent's engine is recognised. The leader comes first."""

    name: Text
    node: Text | None = None
    node_address: Text | None = None
    container_id: Text | None = None  # without its runtime's prefix
    pid: int | None = None
    gpu_count: int | None = None  # whole cards that its platform has set aside for it


class Instance(BaseModel):
    """A replica: a pod, the pods of one multi-node engine, or a Ray Serve replica."""

    key: Text  # its name, which is the same in every snapshot
    part: Text | None = None  # where the endpoint has several
    phase: InstancePhase
    since: datetime | None = None  # in this phase. Left out, it is counted from when that was first seen
    reason: Text = ""
    trouble: PlatformProblem | None = None  # if it stays in this phase for too long
    url: str | None = None  # where it can be probed itself
    members: list[InstanceMember] = []
    revision: Text | None = None  # the same for all that were made from one template
    created_at: datetime | None = None
    restarts: int | None = None
    launch: str | None = None  # `format_command(safe_launch(...))`
    image: Text | None = None
    version: Text | None = None  # of the engine
    startup_lines: list[Text] = []  # for the ledger


class EndpointPart(BaseModel):
    """Instances of one kind, such as a router's or a model's. The endpoint serves only if each of its parts does."""

    name: Text
    desired: int
    runs_engine: bool = True


class Termination(BaseModel):
    """An end that nobody asked for."""

    id: Text  # the same in every snapshot, so that it is counted and its log fetched once
    instance: Text
    at: datetime
    how: Text  # completes "At 03:12 ...": "the container main of chat-0 exited with status 1"
    is_oom_kill: bool = False  # of host memory
    was_ready: bool | None = None
    log_lines: list[Text] = []  # these are diagnosed
    trouble: PlatformProblem | None = None  # a cause that the platform itself knows, which then outranks the log
    otherwise: PlatformProblem | None = None  # what to say if neither the log nor an agent shows a cause


class QueueCounts(BaseModel):
    """A serverless platform's own counts. `completed`, `failed` and `retried` only rise, until they are reset."""

    waiting: int
    running: int
    completed: int | None = None
    failed: int | None = None
    retried: int | None = None
    workers: dict[str, int] = {}  # by the platform's word for their state
    min_workers: int | None = None
    max_workers: int | None = None


class PlatformSnapshot(BaseModel):
    instances: list[Instance] = []
    desired: int | None = None  # how many it is meant to have. 0 is scaled to zero
    parts: list[EndpointPart] = []
    scales_to_zero: bool = False  # by itself when idle, which our probes would prevent
    terminations: list[Termination] = []  # the new ones are enough: the server keeps the last few
    deleted_nodes: list[InstanceMember] = []  # that have hosted it
    queue: QueueCounts | None = None
    form: ConfigFormat
    notes: list[Text] = []  # what could not be read, and what that costs
    memo: dict[str, Any] = {}  # the adapter's own, handed back to it at the next reading. No secrets


@dataclass(frozen=True)
class PollContext(Generic[Settings]):
    settings: Settings
    secret: str = field(repr=False)
    now: datetime
    earlier: PlatformSnapshot | None = None


class Platform(Protocol[Settings]):
    name: str  # its key in fleet.yaml
    title: str
    # Requests wait for a replica that cannot start, so that is a stuck queue and not an outage.
    holds_requests: bool

    async def read(self, reading: PollContext[Settings]) -> PlatformSnapshot:
        """Sends only GET requests. Raises PlatformError."""
        ...
