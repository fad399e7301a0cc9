"""Combines the evidence about one launch into its settings, its ranks, and each rank's GPU and logged figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from gpulse.common.sizes import GIB
from gpulse.diagnosis.accounting import parse_version
from gpulse.diagnosis.budget import MemoryHolder
from gpulse.diagnosis.engine_flags import canonical_flag, engine_flag_name
from gpulse.diagnosis.launch import Launch
from gpulse.diagnosis.memory.estimate import FigureBasis
from gpulse.diagnosis.memory.gpus import MAX_DEVICES, GpuDevice, sized_device
from gpulse.diagnosis.memory.overheads import cuda_context
from gpulse.diagnosis.memory.parallelism import Parallelism, RankPosition
from gpulse.diagnosis.memory.settings import NEWEST_VLLM
from gpulse.diagnosis.memory.shape import ModelShape
from gpulse.diagnosis.memory.startup_log import Figures, ParsedStartupLog

LOG_ROUNDING_BYTES = 0.006 * GIB
_SAME_GPU_TOLERANCE = 0.03
# The most that a CUDA context can take, keyed by whether NCCL's buffers are included.
_MAX_CONTEXT_BYTES = {False: 0.75 * GIB, True: 2.2 * GIB}
# Figures that only some vLLM releases log, each with a release that logs it, newest first.
_VERSION_BY_FIGURE = {"transient": "0.34.0", "consumed": "0.32.0", "graph_estimate": "0.23.0", "non_torch": "0.11.0"}


@dataclass(frozen=True)
class AssignedGpu:
    """A GPU that a launch uses, as the user named it or as NVML measured it."""

    device: GpuDevice
    held_bytes: int | None = None
    is_attributed: bool = True  # if False, `held_bytes` is all the used memory, which may include other processes'
    position: RankPosition | None = None


@dataclass(frozen=True)
class LaunchEvidence:
    """What is known about a launch from its settings, config, log, GPUs and metrics. Any part may be missing."""

    launch: Launch = field(default_factory=Launch)
    version: str | None = None
    shape: ModelShape | None = None
    log: ParsedStartupLog = field(default_factory=ParsedStartupLog)
    gpus: Sequence[AssignedGpu] = ()
    kv_tokens: int | None = None  # this and `kv_blocks` come from the engine's metrics
    kv_blocks: int | None = None  # the sum over data-parallel engines
    is_settled: bool = True  # the engine has started and is awake, so it holds all the memory that it allocates

    @property
    def stated_version(self) -> str | None:
        """Return the vLLM version in the log, or else the one given. None if neither can be parsed."""
        return next(filter(parse_version, (self.log.version, self.version)), None)


@dataclass(frozen=True)
class ObservedRank:
    """One rank of an observed launch: its position, its GPU if known, and the figures that it logged."""

    position: RankPosition
    gpu: AssignedGpu | None
    logged: Figures  # in bytes

    def has_smaller_gpu(self, than: "ObservedRank") -> bool:
        return bool(self.gpu and than.gpu and self.gpu.device.usable_bytes < 0.97 * than.gpu.device.usable_bytes)


@dataclass(frozen=True)
class ObservedLaunch:
    """A launch whose evidence has been reconciled and assigned to ranks."""

    evidence: LaunchEvidence
    launch: Launch
    version: str | None
    ranks: Sequence[ObservedRank]
    notes: Sequence[str]

    @property
    def tokens(self) -> int | None:
        figures = self.evidence.log.figures
        return round(figures.get("tokens") or figures.get("too_few_tokens", 0)) or self.evidence.kv_tokens

    @property
    def blocks(self) -> int | None:
        """Return the number of blocks in one data-parallel engine's pool."""
        reported = (self.evidence.kv_blocks or 0) // Parallelism.of(self.launch).data
        return round(self.evidence.log.figures.get("blocks", 0)) or reported or None

    @property
    def served_context(self) -> int | None:
        return round(self.evidence.log.figures.get("served_context", 0)) or self.launch.count("max-model-len")

    @cached_property
    def logged_limiting_rank(self) -> ObservedRank | None:
        """Return the rank that limits the KV cache according to the log, or None if the log does not show it.

        With one pipeline stage, ranks on equal GPUs are assumed to have equal room.
        """
        logged_limit = self.evidence.log.figures.get("tightest")
        ranks = [rank for rank in self.ranks if "available" in rank.logged]
        if logged_limit is not None and len(self.ranks) > 1:
            limit, tolerance = logged_limit * GIB, 2 * LOG_ROUNDING_BYTES
            return next((rank for rank in ranks if abs(rank.logged["available"] - limit) < tolerance), None)
        smallest = min(ranks, key=lambda rank: rank.logged["available"], default=None)
        if smallest is None or any(rank.position.pipeline for rank in self.ranks):
            return None
        pool = smallest.position.data
        unlogged = [rank for rank in self.ranks if "available" not in rank.logged and rank.position.data == pool]
        return None if any(rank.has_smaller_gpu(smallest) for rank in unlogged) else smallest


def combine_evidence(evidence: LaunchEvidence, assumed_version: str | None = None) -> ObservedLaunch:
    log, notes = evidence.log, list[str]()
    if evidence.launch.has_unknown_arguments:
        notes.append("Some arguments come from an undefined variable, so a setting shown as a default may not be one.")
    launch = _with_parallel_sizes(_with_logged_settings(evidence, notes), evidence)
    stated = evidence.stated_version
    version = stated or evidence.version
    if launch.engine == "vllm" and not stated:
        version = assumed_version or _version_by_wording(log)
        if log.has_figures:
            notes.append(f"The engine's version is not known, so vLLM {version}'s accounting was assumed.")
    if log.is_v0:
        launch = launch.changed({}, {"VLLM_USE_V1": "0"})
    parallel = Parallelism.of(launch)
    positions = parallel.positions
    logged, gpus = _figures_by_position(log, positions), _gpus_by_position(evidence.gpus, positions)
    # An excerpt may hold only the error message, which also gives the memory available for the KV cache.
    if len(positions) == 1 and "tightest" in log.figures:
        logged[positions[0]] = {"available": log.figures["tightest"], **logged.get(positions[0], {})}
    if len(evidence.gpus) > len(positions):
        notes.append(f"The launch has {len(positions)} of the {len(evidence.gpus)} GPUs given.")
    ranks = []
    for position in positions:
        figures = _in_bytes(logged[position]) if position in logged else {}
        gpu = _gpu_from_log(gpus.get(position), figures, parallel, notes)
        ranks.append(ObservedRank(position, gpu, figures and _split_sums(figures, gpu)))
    # Assume that the ranks of one pipeline stage have identical GPUs, since a larger one would be wasted.
    gpu_by_stage = {
        rank.position.pipeline: rank.gpu for rank in reversed(ranks) if rank.gpu and rank.gpu.held_bytes is None
    }
    for index, rank in enumerate(ranks):
        if rank.gpu is None and (peer := gpu_by_stage.get(rank.position.pipeline)):
            ranks[index] = replace(rank, gpu=AssignedGpu(replace(peer.device, others=(), basis=FigureBasis.ESTIMATED)))
    return ObservedLaunch(evidence, launch, version, ranks, list(dict.fromkeys(notes)))


def _version_by_wording(log: ParsedStartupLog) -> str:
    """Guess the vLLM version from which figures its log contains."""
    printed = {name for figures in log.ranks.values() for name in figures}
    if log.is_v0:
        return "0.6.4" if "torch_peak" in printed else "0.7.3"
    if "non_torch" in printed and log.figures.get("wanted_context", 0) > log.figures.get("served_context", 0) > 0:
        # The engine auto-fitted its context, so it is newer than the release listed for "non_torch".
        printed.add("graph_estimate")
    before_elastic = "0.32.0" if log.has_figures else NEWEST_VLLM
    return next((version for name, version in _VERSION_BY_FIGURE.items() if name in printed), before_elastic)


def _with_logged_settings(evidence: LaunchEvidence, notes: list[str]) -> Launch:
    """Return the launch with the settings in its log applied. The log wins, because it shows what happened."""
    log, given = evidence.log, evidence.launch
    if log.engine != "vllm":
        given = replace(given, engine=log.engine)
    flags = {canonical_flag(name, given.engine): value for name, value in log.flags.items()}
    if flags.get("kv-cache-dtype") == "auto" and given.value("kv-cache-dtype"):
        del flags["kv-cache-dtype"]
    wanted, served = (round(log.figures.get(name, 0)) for name in ("wanted_context", "served_context"))
    length = engine_flag_name("max-model-len", given.engine) or ""
    if wanted > served > 0:
        flags[length] = "auto"
    elif (served or wanted) and given.value("max-model-len") not in ("auto", "-1"):
        flags.setdefault(length, str(served or wanted))
    logged_launch = Launch(None, flags, {}, given.engine)
    for name in [name for name, value in flags.items() if given.value(name) not in (None, value)]:
        given_value, logged_value = (launch.count(name) or launch.number(name) for launch in (given, logged_launch))
        if given_value and logged_value and given_value != logged_value and min(given_value, logged_value) > 0:
            notes.append(f"The log has --{name} {flags[name]}, not {given.flags[name]}, so the log's value was used.")
    return Launch(given.model, {**given.flags, **flags}, given.environment, given.engine)


def _with_parallel_sizes(launch: Launch, evidence: LaunchEvidence) -> Launch:
    """Fill in missing parallel sizes from the ranks' names and the number of GPUs."""
    writers = list(evidence.log.ranks)
    positions = [writer.position for writer in writers] + [gpu.position for gpu in evidence.gpus if gpu.position]
    named = {axis for writer in writers for axis, _ in writer.axes} if launch.engine == "vllm" else set()
    sizes = {}
    for kind, axis in (("pipeline", "PP"), ("tensor", "TP"), ("data", "")):
        observed = max((getattr(position, kind) + 1 for position in positions), default=1)
        if launch.engine == "sglang" and kind == "data":
            observed = 1  # with data-parallel attention, SGLang's DP ranks are the same as its TP ranks
        sizes[kind] = max(launch.count(f"{kind}-parallel-size") or 1, observed, 1 + (axis in named))
    workers = len({writer.worker_pid for writer in writers} - {None})
    ranks = max([len(evidence.gpus), workers + evidence.log.is_v0, *((w.rank or 0) + 1 for w in writers)])
    axis_to_grow = "pipeline" if "PP" in named and "TP" not in named else "tensor"
    if ranks > Parallelism(**sizes).size and launch.value(f"{axis_to_grow}-parallel-size") is None:
        sizes[axis_to_grow] *= ranks // Parallelism(**sizes).size
    if Parallelism(**sizes).size > MAX_DEVICES:
        sizes = dict.fromkeys(sizes, 1)
    changed = {f"{kind}-parallel-size": size for kind, size in sizes.items()}
    return launch.changed({flag: size for flag, size in changed.items() if size != (launch.count(flag) or 1)})


def _figures_by_position(log: ParsedStartupLog, positions: Sequence[RankPosition]) -> dict[RankPosition, Figures]:
    """Group the logged figures by rank. In V0, rank 0 is the engine's own process, and workers follow in pid order."""
    pids = sorted({writer.worker_pid for writer in log.ranks if writer.worker_pid is not None})
    found: dict[RankPosition, Figures] = {}
    for writer, figures in log.ranks.items():
        rank = writer.rank if writer.worker_pid is None else pids.index(writer.worker_pid) + log.is_v0
        position = writer.position if rank is None else positions[rank % len(positions)]
        found.setdefault(position if position in positions else position._replace(data=0), {}).update(figures)
    return found


def _gpus_by_position(
    gpus: Sequence[AssignedGpu], positions: Sequence[RankPosition]
) -> Mapping[RankPosition, AssignedGpu]:
    if len(gpus) == 1 and gpus[0].held_bytes is None and gpus[0].device.basis is not FigureBasis.MEASURED:
        return dict.fromkeys(positions, gpus[0])  # if the user named one GPU, every rank has such a GPU
    placed = {gpu.position: gpu for gpu in gpus if gpu.position in positions and gpu.position}
    rest = [gpu for gpu in gpus if gpu.position is None or placed.get(gpu.position) is not gpu]
    return placed | dict(zip((position for position in positions if position not in placed), rest, strict=False))


def _in_bytes(figures: Figures) -> Figures:
    return {name: size * GIB for name, size in figures.items() if size < 4096}


def _gpu_from_log(
    gpu: AssignedGpu | None, figures: Figures, parallel: Parallelism, notes: list[str]
) -> AssignedGpu | None:
    """Correct a GPU that the user named, using the total and free memory in the log.

    A GPU that NVML measured is left as it is.
    """
    if gpu and gpu.device.basis is FigureBasis.MEASURED:
        return gpu
    device, total = gpu.device if gpu else None, round(figures.get("total", 0))
    if total >= GIB and device and abs(device.usable_bytes / total - 1) < _SAME_GPU_TOLERANCE:
        whole = max(device.total_bytes, total)
        device = replace(device, total_bytes=whole, reserved_bytes=whole - total)
    elif total >= GIB:
        if device:
            notes.append(f"The log is from a GPU with {total / GIB:.2f} GiB, which {device.name} is not.")
        device = sized_device(total)
    if device is None:
        return None
    needed = figures.get("weights", 0) + max(0, figures.get("final", figures.get("available", 0)))
    if needed > device.usable_bytes and not total:
        notes.append(
            f"The log has {needed / GIB:.1f} GiB of weights and KV cache on a GPU, so it is not {device.name}."
        )
        return None
    if "free" in figures and (taken := device.usable_bytes - figures["free"]) > _MAX_CONTEXT_BYTES[parallel.size > 1]:
        others = MemoryHolder("other processes, at start-up", round(taken - cuda_context(device).expected))
        device = replace(device, others=[others])
    elif "free" in figures:
        device = replace(device, others=())
    return AssignedGpu(device)


def _split_sums(figures: Figures, gpu: AssignedGpu | None) -> Figures:
    """Derive the same set of figures for every vLLM release, since releases log them added up in different ways."""
    found = dict(figures)
    if "pools" in found:
        found.setdefault("final", found["pools"])
    if "torch_peak" in found and "weights" in found:
        found["activation"] = found["torch_peak"] - found["weights"]
    if "non_torch_and_context" in found:
        found |= {"context": found["non_torch_and_context"], "non_torch": 0}
    if "consumed" in found:
        if "weights" in found:
            found["non_torch"] = found["consumed"] - found["weights"]
        if "activation" in found:
            found["activation"] -= found.get("graph_estimate", min(found.get("graphs", 0), found["activation"]))
    if "transient" in found:
        found["activation"] = found["transient"]
    if "final" in found or "explicit" in found:
        found["available"] = found.get("final", found.get("explicit", 0))
    # If vLLM frees its cache while capturing CUDA graphs, as some releases do, it logs a negative size.
    if found.get("graphs", -1) < 0:
        found.pop("graphs", None)
    if gpu and "free" in found and "total" in found and not gpu.device.others:
        taken = found["total"] - found["free"]
        found |= {"context": taken} if 0 <= taken <= _MAX_CONTEXT_BYTES[True] else {}
    return found
