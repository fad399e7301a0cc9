"""Puts what is known of one launch in order: its settings, its ranks, and each rank's card and logged figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpulse.common.sizes import GIB
from gpulse.diagnosis.accounting import parse_version
from gpulse.diagnosis.budget import MemoryHolder
from gpulse.diagnosis.engine_flags import canonical_flag, engine_flag_name
from gpulse.diagnosis.launch import Launch
from gpulse.diagnosis.memory.estimate import FigureBasis
from gpulse.diagnosis.memory.gpus import MAX_DEVICES, GpuDevice, sized_device
from gpulse.diagnosis.memory.overheads import cuda_context
from gpulse.diagnosis.memory.settings import NEWEST_VLLM, Parallelism, RankPosition
from gpulse.diagnosis.memory.shape import ModelShape
from gpulse.diagnosis.memory.startup_log import Figures, ParsedStartupLog

_SAME_GPU_TOLERANCE = 0.03
_MAX_CONTEXT_BYTES = {False: 0.75 * GIB, True: 2.2 * GIB}  # by whether NCCL has set up beside it
# A figure that only some releases print, and one such release. The newest first.
_VERSION_BY_FIGURE = {"transient": "0.34.0", "consumed": "0.32.0", "graph_estimate": "0.23.0", "non_torch": "0.11.0"}


@dataclass(frozen=True)
class AssignedGpu:
    """A card that the launch has, as it is named or as NVML reads it."""

    device: GpuDevice
    held_bytes: int | None = None
    is_attributed: bool = True  # else `held_bytes` is all that is in use there, and not all of it need be ours
    place: RankPosition | None = None


@dataclass(frozen=True)
class LaunchEvidence:
    """Any part may be missing."""

    launch: Launch = field(default_factory=Launch)
    version: str | None = None
    shape: ModelShape | None = None
    log: ParsedStartupLog = field(default_factory=ParsedStartupLog)
    seats: Sequence[AssignedGpu] = ()
    kv_tokens: int | None = None  # these two from its metrics
    kv_blocks: int | None = None
    is_settled: bool = True  # it has finished starting and is awake, so what it holds is what it allocated


@dataclass(frozen=True)
class ObservedRank:
    place: RankPosition
    seat: AssignedGpu | None
    logged: Figures  # in bytes


@dataclass(frozen=True)
class ObservedLaunch:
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
        return round(self.evidence.log.figures.get("blocks", 0)) or self.evidence.kv_blocks

    @property
    def served_context(self) -> int | None:
        return round(self.evidence.log.figures.get("served_context", 0)) or self.launch.count("max-model-len")


def combine_evidence(evidence: LaunchEvidence, assumed_version: str | None = None) -> ObservedLaunch:
    log, notes = evidence.log, list[str]()
    launch = _with_parallel_sizes(_with_logged_settings(evidence, notes), evidence)
    version = log.version if parse_version(log.version) else evidence.version
    if launch.engine == "vllm" and not parse_version(version):
        version = assumed_version or _version_by_wording(log)
        if log.has_figures:
            notes.append(f"The engine's version is not known, so vLLM {version}'s accounting was assumed.")
    if log.is_v0:
        launch = launch.changed({}, {"VLLM_USE_V1": "0"})
    parallel = Parallelism.of(launch)
    places = parallel.places
    logged, seats = _figures_by_position(log, places), _gpus_by_position(evidence.seats, places)
    if len(places) == 1 and "tightest" in log.figures:  # an excerpt may hold only the error
        logged[places[0]] = {"available": log.figures["tightest"], **logged.get(places[0], {})}
    if len(evidence.seats) > len(places):
        notes.append(f"The launch has {len(places)} of the {len(evidence.seats)} GPUs given.")
    ranks = []
    for place in places:
        figures = _in_bytes(logged.get(place, {}))
        seat = _gpu_from_log(seats.get(place), figures, parallel, notes)
        ranks.append(ObservedRank(place, seat, _split_sums(figures, seat)))
    # The ranks of one stage run on like cards, or the larger is wasted.
    like = {rank.place.pipeline: rank.seat for rank in reversed(ranks) if rank.seat and rank.seat.held_bytes is None}
    for index, rank in enumerate(ranks):
        if rank.seat is None and (peer := like.get(rank.place.pipeline)):
            ranks[index] = replace(rank, seat=AssignedGpu(replace(peer.device, others=(), basis=FigureBasis.ESTIMATED)))
    return ObservedLaunch(evidence, launch, version, ranks, list(dict.fromkeys(notes)))


def _version_by_wording(log: ParsedStartupLog) -> str:
    printed = {name for figures in log.ranks.values() for name in figures}
    if log.is_v0:
        return "0.6.4" if "torch_peak" in printed else "0.7.3"
    if "non_torch" in printed and log.figures.get("wanted_context", 0) > log.figures.get("served_context", 0) > 0:
        printed.add("graph_estimate")  # it fitted its context, which the release for "non_torch" could not
    before_elastic = "0.32.0" if log.has_figures else NEWEST_VLLM
    return next((version for name, version in _VERSION_BY_FIGURE.items() if name in printed), before_elastic)


def _with_logged_settings(evidence: LaunchEvidence, notes: list[str]) -> Launch:
    """The log says what happened, so it is believed before the settings."""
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
    said = Launch(None, flags, {}, given.engine)
    for name in flags:
        ours, its = (launch.count(name) or launch.number(name) for launch in (given, said))
        if ours and its and ours != its and min(ours, its) > 0:
            notes.append(f"The log has --{name} {flags[name]}, not {given.flags[name]}, and was believed.")
    return replace(given, flags={**given.flags, **flags})


def _with_parallel_sizes(launch: Launch, evidence: LaunchEvidence) -> Launch:
    """Where no setting gives them, the ranks' names and the number of cards do."""
    writers = list(evidence.log.ranks)
    places = [writer.place for writer in writers] + [seat.place for seat in evidence.seats if seat.place]
    named = {axis for writer in writers for axis, _ in writer.axes} if launch.engine == "vllm" else set()
    sizes = {}
    for kind, axis in (("pipeline", "PP"), ("tensor", "TP"), ("data", "")):
        seen = max((getattr(place, kind) + 1 for place in places), default=1)
        if launch.engine == "sglang" and kind == "data":
            seen = 1  # with data-parallel attention, its DP ranks are its TP ranks
        sizes[kind] = max(launch.count(f"{kind}-parallel-size") or 1, seen, 1 + (axis in named))
    workers = len({writer.worker_pid for writer in writers} - {None})
    ranks = max([len(evidence.seats), workers + evidence.log.is_v0, *((w.rank or 0) + 1 for w in writers)])
    grows = "pipeline" if "PP" in named and "TP" not in named else "tensor"
    if ranks > Parallelism(**sizes).size and launch.value(f"{grows}-parallel-size") is None:
        sizes[grows] *= ranks // Parallelism(**sizes).size
    if Parallelism(**sizes).size > MAX_DEVICES:
        sizes = dict.fromkeys(sizes, 1)
    changed = {f"{kind}-parallel-size": size for kind, size in sizes.items()}
    return launch.changed({flag: size for flag, size in changed.items() if size != (launch.count(flag) or 1)})


def _figures_by_position(log: ParsedStartupLog, places: Sequence[RankPosition]) -> dict[RankPosition, Figures]:
    """V0's first rank is the engine's own process, and its workers follow in the order of their pids."""
    pids = sorted({writer.worker_pid for writer in log.ranks if writer.worker_pid is not None})
    found: dict[RankPosition, Figures] = {}
    for writer, figures in log.ranks.items():
        rank = writer.rank if writer.worker_pid is None else pids.index(writer.worker_pid) + log.is_v0
        place = writer.place if rank is None else places[rank % len(places)]
        found.setdefault(place if place in places else replace(place, data=0), {}).update(figures)
    return found


def _gpus_by_position(
    seats: Sequence[AssignedGpu], places: Sequence[RankPosition]
) -> Mapping[RankPosition, AssignedGpu]:
    if len(seats) == 1 and seats[0].held_bytes is None and seats[0].device.basis is not FigureBasis.MEASURED:
        return dict.fromkeys(places, seats[0])  # one name stands for them all
    placed = {seat.place: seat for seat in seats if seat.place in places and seat.place}
    rest = [seat for seat in seats if not any(seat is other for other in placed.values())]
    return placed | dict(zip((place for place in places if place not in placed), rest, strict=False))


def _in_bytes(figures: Figures) -> Figures:
    return {name: size * GIB for name, size in figures.items() if size < 4096}


def _gpu_from_log(
    seat: AssignedGpu | None, figures: Figures, parallel: Parallelism, notes: list[str]
) -> AssignedGpu | None:
    """A log knows its card's size and neighbours better than a name does."""
    if seat and seat.device.basis is FigureBasis.MEASURED:
        return seat
    device, total = seat.device if seat else None, round(figures.get("total", 0))
    if total >= GIB and device and abs(device.usable_bytes / total - 1) < _SAME_GPU_TOLERANCE:
        whole = max(device.total_bytes, total)
        device = replace(device, total_bytes=whole, reserved_bytes=whole - total)
    elif total >= GIB:
        if device:
            notes.append(f"The log is of a card with {total / GIB:.2f} GiB, which {device.name} is not.")
        device = sized_device(total)
    if device is None:
        return None
    needed = figures.get("weights", 0) + max(0, figures.get("final", figures.get("available", 0)))
    if needed > device.usable_bytes and not total:
        notes.append(
            f"The log has {needed / GIB:.1f} GiB of weights and KV cache on a card, so it is not {device.name}."
        )
        return None
    if "free" in figures and (taken := device.usable_bytes - figures["free"]) > _MAX_CONTEXT_BYTES[parallel.size > 1]:
        others = MemoryHolder("other processes, at start-up", round(taken - cuda_context(device).expected))
        device = replace(device, others=[others])
    elif "free" in figures:
        device = replace(device, others=())
    return AssignedGpu(device)


def _split_sums(figures: Figures, seat: AssignedGpu | None) -> Figures:
    """Each release prints the same few things in sums of its own."""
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
    if found.get("graphs", -1) < 0:  # a release that frees its cache while it captures prints less than nothing
        found.pop("graphs", None)
    if seat and "free" in found and "total" in found and not seat.device.others:
        taken = found["total"] - found["free"]
        found |= {"context": taken} if 0 <= taken <= _MAX_CONTEXT_BYTES[True] else {}
    return found
