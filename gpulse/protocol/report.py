"""The report that an agent sends. This is a released format: add optional fields, never rename or remove one.

A reading that the node cannot give is None, never 0. Times are Unix seconds on the node's clock.

The server holds every node's newest report in memory. So a record that a report has many of is a slotted dataclass,
which takes a third of a pydantic model's memory and is faster to read. It is validated just as a model is.
"""

import dataclasses
import re
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    ValidatorFunctionWrapHandler,
    WrapSerializer,
    WrapValidator,
)
from pydantic.dataclasses import dataclass
from pydantic_core import core_schema

from gpulse.diagnosis import xids

REPORT_VERSION = 1
NODE_NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
MAX_LOG_LINES = 200
MAX_STARTUP_LINES = 120
MAX_CONFIG_CHARACTERS = 16_384
MAX_JOURNAL_UNITS = 32
MAX_PROBED_SERVERS = 64
MAX_LABELS = 50
MAX_INFINIBAND_PORTS = 64
MAX_LOADS = 64
MAX_ALLOCATIONS = 16
MAX_RELAYED_GENERATIONS = 3


def _storable(limit: int) -> GetPydanticSchema:
    """Return a schema that truncates text and removes characters that a database rejects.

    This stops one odd process name from invalidating a whole report.
    """

    def clean(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return value[:limit].replace("\0", "").encode(errors="replace").decode()

    # Text that is already clean skips the Python validator. A report has about a hundred strings, and calling Python
    # for each would add a fifth to its parsing time.
    text = core_schema.str_schema()
    already_clean = core_schema.str_schema(max_length=limit, pattern=r"^[^\x00]*$", strict=True)
    cleaned = core_schema.no_info_before_validator_function(clean, text)
    either = core_schema.union_schema(
        [already_clean, cleaned], mode="left_to_right", custom_error_type="string_type", serialization=text
    )
    return GetPydanticSchema(lambda *_: either, lambda *_: {"type": "string"})


Name = Annotated[str, _storable(200)]
Text = Annotated[str, _storable(1000)]
Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._:/-]{0,127}$")]
Count = Annotated[int, Field(ge=0, lt=2**62)]
RunId = Annotated[str, Field(pattern=r"^[A-Za-z0-9-]{1,40}$")]
Measurement = Annotated[float, Field(ge=-1e6, le=1e9)]
Timestamp = Annotated[float, Field(ge=0, le=2**33)]
Metric = Annotated[float, Field(gt=-(2**62), lt=2**62)]
Port = Annotated[int, Field(ge=0, le=65535)]


# Unknown fields are ignored so that a newer agent can report to an older server.
RECORD_CONFIG = ConfigDict(extra="ignore", allow_inf_nan=False)


class Record(BaseModel):
    model_config = ConfigDict(**RECORD_CONFIG, frozen=True)


@dataclass(frozen=True, slots=True, kw_only=True, config=RECORD_CONFIG)
class GpuProcess:
    pid: Count
    name: Name | None = None  # the program and its script or module; never its arguments
    user: Name | None = None
    container_id: Name | None = None
    memory_used_bytes: Count | None = None
    engine_id: Id | None = None  # the engine whose process tree this belongs to
    mig_uuid: Id | None = None
    orphaned: bool | None = None  # an engine's worker that has outlived its server
    slurm_job: Name | None = None


class ProcessOwner(Record):
    """The process that an event names, with what the agent knew about it before it exited."""

    pid: Count
    name: Name | None = None
    user: Name | None = None
    container_id: Name | None = None
    slurm_job: Name | None = None
    engine_id: Id | None = None

    @property
    def description(self) -> str:
        container = (self.container_id or "")[:12]
        parts = {"pid": self.pid, "user": self.user, "Slurm job": self.slurm_job, "container": container}
        return (
            f"{self.name or 'a process'} ({', '.join(f'{label} {value}' for label, value in parts.items() if value)})"
        )


@dataclass(frozen=True, slots=True, kw_only=True, config=RECORD_CONFIG)
class MigDevice:
    uuid: Id
    name: Name | None = None
    gpu_instance_id: Count | None = None  # devices with one instance id share one pool of memory
    compute_instance_id: Count | None = None
    memory_total_bytes: Count | None = None
    memory_reserved_bytes: Count | None = None
    memory_used_bytes: Count | None = None
    memory_free_bytes: Count | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class NvLink:
    index: Count
    active: bool
    errors: Count | None = None


# A node has up to 144 links, and parsing them as objects would be two thirds of the cost of parsing its report. So the
# agent sends each GPU's links as one string, "0:up:0,1:down" (index, state, error count). A list is accepted too.
COMPACT_NVLINKS = {"links": "in short"}  # the serialization context that selects the string form
_LINK = r"[0-9]{1,18}:(up|down)(:[0-9]{1,18})?"
_COMPACT_LINKS = re.compile(rf"{_LINK}(,{_LINK}){{0,63}}")


@lru_cache(maxsize=1024)
def _parse_links(text: str) -> list[NvLink]:
    if not _COMPACT_LINKS.fullmatch(text):
        raise ValueError('must be a list, or up to 64 links written as "0:up:0,1:down"')
    links = (link.split(":") for link in text.split(","))
    return [NvLink(int(index), state == "up", int(errors[0]) if errors else None) for index, state, *errors in links]


def _read_links(value: Any, as_list: ValidatorFunctionWrapHandler) -> Any:
    """Validate a GPU's links. GPUs whose links have the same text share one list."""
    return _parse_links(value) if isinstance(value, str) else as_list(value)


def _dump_links(links: list[NvLink], as_list: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
    if not links or info.context != COMPACT_NVLINKS:
        return as_list(links)
    parts = ((link.index, "up" if link.active else "down", link.errors) for link in links)
    return ",".join(":".join(str(part) for part in link if part is not None) for link in parts)


NvLinks = Annotated[
    list[NvLink],
    Field(max_length=64),
    WrapValidator(_read_links),
    WrapSerializer(_dump_links),
    GetPydanticSchema(get_pydantic_json_schema=lambda schema, describe: describe(schema["schema"])),
]


@dataclass(frozen=True, slots=True, kw_only=True, config=RECORD_CONFIG)
class Allocation:
    """A scheduler's allocation of a GPU, or of one MIG device, to a pod or a job."""

    scheduler: Name  # kubernetes or slurm
    holder: Name | None = None  # a pod's namespace/name or UID, or a job's number
    user: Name | None = None
    mig_uuid: Id | None = None


class Scheduler(Record):
    """A scheduler that allocates this node's GPUs."""

    name: Name
    doubt: Text | None = None  # why a GPU with no allocation may still be unavailable


@dataclass(frozen=True, slots=True, kw_only=True, config=RECORD_CONFIG)
class Gpu:
    uuid: Id
    index: Annotated[int, Field(ge=0, le=4096)] | None = None
    name: Name | None = None
    pci_bus_id: Name | None = None
    # lost: the driver reports the GPU as lost. hung: a call on this GPU did not return. unreadable: any other failure
    # to open the GPU. missing: the agent remembers the GPU, but the driver no longer lists it. paused: the agent is
    # paused, and is not reading the GPU.
    status: Literal["ok", "lost", "hung", "unreadable", "missing", "paused"] = "ok"
    status_detail: Text | None = None
    nvml_error: Count | None = None  # the NVML error code behind the status
    compute_capability: Name | None = None  # "9.0"
    memory_total_bytes: Count | None = None
    memory_reserved_bytes: Count | None = None
    memory_used_bytes: Count | None = None  # excludes the driver's reserve, if the driver reports that separately
    memory_free_bytes: Count | None = None
    utilization_percent: Measurement | None = None
    memory_bus_percent: Measurement | None = None
    temperature_celsius: Measurement | None = None
    power_watts: Measurement | None = None
    power_limit_watts: Measurement | None = None
    sm_clock_mhz: Count | None = None
    sm_clock_max_mhz: Count | None = None
    memory_clock_mhz: Count | None = None
    throttle_reasons: Annotated[list[Name], Field(max_length=64)] | None = None
    ecc_enabled: bool | None = None
    ecc_corrected_volatile: Count | None = None
    ecc_uncorrected_volatile: Count | None = None
    ecc_corrected_lifetime: Count | None = None
    ecc_uncorrected_lifetime: Count | None = None
    remapped_rows_correctable: Count | None = None
    remapped_rows_uncorrectable: Count | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    pcie_generation: Count | None = None
    pcie_generation_max: Count | None = None
    pcie_width: Count | None = None
    pcie_width_max: Count | None = None
    pcie_replays: Count | None = None
    nvlinks: NvLinks | None = None
    fabric_state: Name | None = None  # not-started, in-progress, failed or ready. None also where there is no fabric
    vgpu_licensed: bool | None = None  # only in a vGPU guest
    mig_enabled: bool | None = None
    mig_devices: Annotated[list[MigDevice], Field(max_length=64)] = dataclasses.field(default_factory=list)
    processes: Annotated[list[GpuProcess], Field(max_length=256)] | None = None  # None: the list cannot be read
    allocations: Annotated[list[Allocation], Field(max_length=MAX_ALLOCATIONS)] | None = None


class Driver(Record):
    # absent: no NVML library. not-loaded: no kernel module. mismatch: library and module differ in version.
    status: Literal["ok", "absent", "not-loaded", "mismatch", "hung", "error", "paused"] = "ok"
    status_detail: Text | None = None
    nvml_error: Count | None = None
    version: Name | None = None
    cuda_version: Name | None = None  # the highest that the driver supports, "12.8"


@dataclass(frozen=True, slots=True, kw_only=True, config=RECORD_CONFIG)
class Disk:
    path: Name
    total_bytes: Count
    free_bytes: Count
    read_only: bool | None = None  # true if the file system itself is read-only, not just the agent's mount of it


@dataclass(frozen=True, slots=True, kw_only=True, config=RECORD_CONFIG)
class InfinibandPort:
    name: Name  # "mlx5_0/1"
    state: Name | None = None  # as the kernel spells it: ACTIVE, INIT, DOWN
    physical_state: Name | None = None  # LinkUp, Polling, Disabled


class Host(Record):
    hostname: Name | None = None
    boot_id: Name | None = None
    addresses: Annotated[list[Name], Field(max_length=64)] = []  # without loopback
    memory_total_bytes: Count | None = None
    memory_available_bytes: Count | None = None
    disks: Annotated[list[Disk], Field(max_length=32)] = []
    oom_kills: Count | None = None  # since boot
    uptime_seconds: Count | None = None
    in_container: bool | None = None  # whether the agent runs in a container
    infiniband: Annotated[list[InfinibandPort], Field(max_length=MAX_INFINIBAND_PORTS)] | None = None


class Route(Record):
    """A host and port at which an engine can be reached.

    No host means every address of the node, including loopback.
    """

    host: Name | None = None
    port: Port


class Engine(Record):
    """One launch of an inference engine: a tree of processes."""

    id: Id  # differs between launches, and stays the same across restarts of the agent
    kind: Name = "vllm"  # vllm, sglang or tgi
    pid: Count  # 0 if only Docker or systemd knew of the launch, and no longer had its pid
    started_at: Timestamp
    user: Name | None = None
    container_id: Name | None = None
    image: Name | None = None
    version: Name | None = None
    torch_version: Name | None = None
    cuda_version: Name | None = None  # the version that its PyTorch was built with
    model: Name | None = None
    # From the model's config.json, if that file is already on the node.
    architecture: Name | None = None
    quantization: Name | None = None
    # Named as in gpulse.diagnosis.launch, with secrets redacted.
    flags: Annotated[dict[Name, Text], Field(max_length=200)] = {}
    flags_complete: bool = True  # False if some flags could not be read, so a missing flag does not imply its default
    environment: Annotated[dict[Name, Text], Field(max_length=50)] = {}  # only variables on an allow-list
    port: Port | None = None  # inside its own network namespace
    listening: bool | None = None
    own_network: bool = False  # in another network namespace than the node's, as a container usually is
    # Ports published on the node come first, then a container's own addresses.
    routes: Annotated[list[Route], Field(max_length=32)] = []


class LaunchFacts(Record):
    """The data that explains a launch's memory use. It is large and rarely changes, so most reports leave it out."""

    engine_id: Id
    # The model's config.json, trimmed to what describes its architecture.
    config_json: Annotated[str, _storable(MAX_CONFIG_CHARACTERS)] | None = None
    weight_bytes: Count | None = None  # one copy of its weight files, on disk
    # The lines of this launch that give memory figures or settings, oldest first, with their process prefixes.
    startup_lines: Annotated[list[Text], Field(max_length=MAX_STARTUP_LINES)] = []


class XidEvent(Record):
    kind: Literal["xid"] = "xid"
    id: Id
    at: Timestamp
    xid: Count
    gpu_uuid: Id | None = None
    # The remaining fields are known only from the kernel log.
    # True for an SXid (an NVSwitch error). SXids share the `kind` of Xids, because an older server would reject a
    # report with a new kind.
    nvswitch: bool | None = None
    pci_address: Name | None = None
    fatal: bool | None = None
    owner: ProcessOwner | None = None
    line: Text | None = None

    @property
    def title(self) -> str:
        return f"{'SXid' if self.nvswitch else 'Xid'} {self.xid}"

    @property
    def explanation(self) -> xids.XidInfo:
        return xids.explain_sxid(self.fatal) if self.nvswitch else xids.explain(self.xid, self.fatal)


class OomKillEvent(Record):
    """The kernel killed a process, whether or not it was an engine's."""

    kind: Literal["oom-kill"] = "oom-kill"
    id: Id
    at: Timestamp
    pid: Count | None = None
    name: Name | None = None
    line: Text | None = None  # from the kernel log, where that is readable
    owner: ProcessOwner | None = None


class GpuBeforeExit(Record):
    """One of an engine's GPUs, as last read while the engine was still using it."""

    uuid: Id
    memory_total_bytes: Count | None = None
    memory_used_bytes: Count | None = None
    processes: Annotated[list[GpuProcess], Field(max_length=256)] = []


class EngineExitEvent(Record):
    """An engine exited. The agent gathers the evidence, and the server diagnoses the cause."""

    kind: Literal["engine-exit"] = "engine-exit"
    id: Id
    at: Timestamp
    engine: Engine
    was_ready: bool | None = None  # whether its port was ever seen open
    log_path: Text | None = None
    log_lines: Annotated[list[Text], Field(max_length=MAX_LOG_LINES)] = []  # of this launch only, oldest first
    kernel_lines: Annotated[list[Text], Field(max_length=20)] = []  # OOM kills of this engine's own processes
    cgroup_oom_kills: Count | None = None  # the increase in its cgroup's OOM kill count around the exit
    cgroup_memory_limit_bytes: Count | None = None
    cards: Annotated[list[GpuBeforeExit], Field(max_length=64)] = []
    # From Docker or systemd. The last two fields are unknown if the container or unit outlived the engine.
    supervisor: Name | None = None  # docker or systemd
    supervised_as: Name | None = None  # the container's or the unit's name
    oom_killed: bool | None = None  # also counted in `cgroup_oom_kills`; exit code 137 alone does not set it
    exit_code: Annotated[int, Field(ge=-(2**31), lt=2**32)] | None = None  # 128 + N for signal N
    stopped_on_purpose: bool | None = None


Event = Annotated[XidEvent | OomKillEvent | EngineExitEvent, Field(discriminator="kind")]


class SupervisorStatus(Record):
    """Whether the agent can read Docker, or one unit's journal."""

    supervisor: Name
    name: Name
    readable: bool | None = None  # None until the first response or failure
    detail: Text | None = None


class RelayedLoad(Record):
    """An engine's load metrics, as scraped by the agent.

    The `Relayed*` records mirror the field names of the results in `gpulse.clients`, which are not imported here
    because that package needs httpx.
    """

    waiting: Metric | None = None
    running: Metric | None = None
    kv_usage: Metric | None = None
    asleep: bool = False
    activity: Metric | None = None
    prompt_tokens: Metric | None = None
    generation_tokens: Metric | None = None
    completed: Metric | None = None
    failed: Metric | None = None
    server_errors: Metric | None = None
    preemptions: Metric | None = None
    ttft_seconds_sum: Metric | None = None
    ttft_count: Metric | None = None
    itl_seconds_sum: Metric | None = None
    itl_count: Metric | None = None
    request_seconds_sum: Metric | None = None
    request_count: Metric | None = None


class RelayedMetrics(Record):
    loads: Annotated[dict[Name, RelayedLoad], Field(max_length=MAX_LOADS)]
    itl_counts_requests: bool = False
    process_started_at: Metric | None = None
    memory_utilization: Metric | None = None
    kv_size_is_explicit: bool = False
    kv_tokens: Count | None = None
    kv_tokens_are_stated: bool = False
    kv_blocks: Count | None = None
    cache_settings: Annotated[dict[Name, Name], Field(max_length=32)] = {}


class RelayedIdentity(Record):
    engine: Name
    version: Name | None = None
    models: Annotated[list[Name], Field(max_length=32)] = []
    loads_on_demand: bool = False


class RelayedCheck(Record):
    at: Timestamp
    health: Name
    detail: Text = ""
    fault: Name | None = None
    identity: RelayedIdentity | None = None
    metrics: RelayedMetrics | None = None
    is_silent: bool = False
    response_ms: Measurement | None = None


class RelayedGeneration(Record):
    sent_at: Timestamp
    at: Timestamp
    outcome: Name
    detail: Text = ""
    path: Annotated[str, Field(pattern=r"^/[A-Za-z0-9/_-]{1,60}$")]
    status: Annotated[int, Field(ge=0, le=999)] | None = None
    ttft_ms: Measurement | None = None
    itl_ms: Measurement | None = None
    total_ms: Measurement | None = None
    fault: Name | None = None
    prompt_tokens: Count | None = None
    tokens: Count | None = None
    flaw: Name | None = None
    excerpt: Name = ""
    is_cut_short: bool = False


class PendingGeneration(Record):
    """A generation probe that has no response yet."""

    sent_at: Timestamp
    as_of: Timestamp


class ProbedServer(Record):
    """The latest results of the agent's probes of one URL.

    Results repeat across reports; timestamps tell them apart.
    """

    url: Text  # as the node reaches it
    engine_id: Id | None = None
    generates: bool = True
    check: RelayedCheck | None = None
    generations: Annotated[list[RelayedGeneration], Field(max_length=MAX_RELAYED_GENERATIONS)] = []  # oldest first
    waiting: PendingGeneration | None = None


class Report(Record):
    """One report from a node, identified by (node, run_id, sequence).

    Events repeat in several reports, and are deduplicated by id.
    """

    version: Literal[1] = 1
    node: Annotated[str, Field(pattern=NODE_NAME_PATTERN)]
    run_id: RunId
    sequence: Count
    taken_at: Timestamp
    interval_seconds: Annotated[float, Field(gt=0, le=3600)]
    agent_version: Name | None = None
    simulated: bool = False
    labels: Annotated[dict[Name, Name], Field(max_length=MAX_LABELS)] = {}
    ephemeral: bool = False  # the node may disappear without notice, as a spot instance does
    # Set while the agent is paused: the latest time at which it reads the driver again.
    paused_until: Timestamp | None = None
    driver: Driver
    host: Host = Host()
    gpus: Annotated[list[Gpu], Field(max_length=64)] = []
    engines: Annotated[list[Engine], Field(max_length=128)] = []
    launch_facts: Annotated[list[LaunchFacts], Field(max_length=128)] = []
    events: Annotated[list[Event], Field(max_length=200)] = []
    supervisors: Annotated[list[SupervisorStatus], Field(max_length=MAX_JOURNAL_UNITS + 1)] = []
    probed: Annotated[list[ProbedServer], Field(max_length=MAX_PROBED_SERVERS)] = []
    schedulers: Annotated[list[Scheduler], Field(max_length=4)] | None = None
