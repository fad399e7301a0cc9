"""Where each card's memory went in a launch that happened. A line is there only if the evidence supports it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpulse.common.sizes import GIB
from gpulse.diagnosis.memory.breakdown_items import BreakdownItem, fill_to_gpu_total, make_item, total_bytes_of, trim_to
from gpulse.diagnosis.memory.estimate import FigureBasis
from gpulse.diagnosis.memory.evidence import LaunchEvidence, ObservedRank
from gpulse.diagnosis.memory.gpus import GpuDevice
from gpulse.diagnosis.memory.reconstruction import Reconstruction, reconstruct
from gpulse.diagnosis.memory.settings import RankPosition
from gpulse.diagnosis.memory.sizing import RankPlan
from gpulse.diagnosis.memory.token_check import is_on_smaller_gpu, logged_limiting_rank

_TOLERANCE_BYTES = 0.012 * GIB  # two decimals of GiB, and a block
_PARTS = {"context": "cuda-context", "activation": "activation-peak", "non_torch": "non-torch", "graphs": "cuda-graphs"}


@dataclass(frozen=True)
class RankBreakdown:
    place: RankPosition
    label: str
    device: GpuDevice | None  # None where the card is not known; the lines are then only those that were logged
    lines: Sequence[BreakdownItem]

    def size_of(self, kind: str) -> int | None:
        return next((one.size_bytes for one in self.lines if one.kind == kind), None)


@dataclass(frozen=True)
class MemoryBreakdown:
    ranks: Sequence[RankBreakdown]
    limiting_rank: int | None
    notes: Sequence[str]
    reconstruction: Reconstruction


def build_breakdown(evidence: LaunchEvidence) -> MemoryBreakdown:
    past = reconstruct(evidence)
    ranks, parallel = past.record.ranks, past.scenario.settings.parallel
    limiting = _limiting_rank(past)
    drawn = [
        RankBreakdown(
            rank.place,
            parallel.label(rank.place),
            rank.seat.device if rank.seat else None,
            _rank_items(past, rank, may_strand=limiting is not None and index != limiting),
        )
        for index, rank in enumerate(ranks)
    ]
    return MemoryBreakdown(
        drawn, limiting, list(dict.fromkeys([*_breakdown_notes(past, drawn, limiting), *past.notes])), past
    )


def _limiting_rank(past: Reconstruction) -> int | None:
    ranks = list(past.record.ranks)
    if len(ranks) == 1:
        return 0
    tightest = logged_limiting_rank(past.record)
    if tightest and ("tightest" in past.record.evidence.log.figures or all("available" in r.logged for r in ranks)):
        return ranks.index(tightest)
    if not all(rank.seat for rank in ranks):
        return None
    if past.scenario.shape.is_placeholder:
        smallest = min(ranks, key=lambda rank: rank.seat.device.usable_bytes if rank.seat else 0)
        is_plain = past.scenario.settings.parallel.pipeline == 1 and any(is_on_smaller_gpu(smallest, r) for r in ranks)
        return ranks.index(smallest) if is_plain else None
    blocks = []
    for rank in ranks:
        plan = past.plan(rank)
        could_have = rank.logged.get("available", plan.available) / (plan.block_bytes or 1)
        # A rank that logged its room is known either to be the limit or not to be.
        if "available" in rank.logged and past.blocks:
            could_have = -1 if could_have < 1.005 * past.blocks else float("inf")
        blocks.append(could_have)
    return blocks.index(min(blocks))


def _peer_figure(past: Reconstruction, rank: ObservedRank, name: str) -> float | None:
    """The ranks of one stage hold equal shards. Another stage holds other layers, and says nothing of this one."""
    peers = (other for other in past.record.ranks if other.place.pipeline == rank.place.pipeline)
    return min((peer.logged[name] for peer in peers if name in peer.logged), default=None)


def _weights(past: Reconstruction, rank: ObservedRank, plan: RankPlan) -> BreakdownItem | None:
    if "weights" in rank.logged:
        return make_item("weights", rank.logged["weights"], FigureBasis.LOGGED)
    if "consumed" in rank.logged:
        return make_item("weights", rank.logged["consumed"] - plan.non_torch)
    size = _peer_figure(past, rank, "weights")
    if size is None and not past.scenario.shape.is_placeholder:
        size = plan.weights
    return None if size is None else make_item("weights", size)


def _kv_cache(past: Reconstruction, rank: ObservedRank, plan: RankPlan) -> BreakdownItem | None:
    settings, own = past.scenario.settings, rank.logged.get("available")
    is_final = (
        settings.engine != "vllm" or not settings.accounting.elastic or {"final", "explicit"} & rank.logged.keys()
    )
    size = _kv_of_pool(past, rank, plan)
    if size is None or own is None or own <= 0 or not is_final:
        return None if size is None else make_item("kv-cache", size)
    is_limit = len(past.record.ranks) == 1 or abs(own - size) < _TOLERANCE_BYTES + 0.002 * own
    is_certain = past.blocks is not None or settings.parallel.pipeline == 1 or logged_limiting_rank(past.record) is rank
    return (
        make_item("kv-cache", own, FigureBasis.LOGGED)
        if is_limit and is_certain
        else make_item("kv-cache", min(size, own))
    )


def _kv_of_pool(past: Reconstruction, rank: ObservedRank, plan: RankPlan) -> float | None:
    """Each data-parallel engine has a pool of its own, and the reported blocks are those of the smallest."""
    settings, tightest = past.scenario.settings, logged_limiting_rank(past.record)
    stage = [other for other in past.record.ranks if other.place.pipeline == rank.place.pipeline]
    pool = [other for other in stage if other.place.data == rank.place.data]
    spoke = [other for other in pool if "available" in other.logged]
    is_roomier_pool = spoke and tightest and tightest.place.data != rank.place.data
    if past.blocks is not None and not is_roomier_pool:
        return past.blocks * plan.block_bytes
    spoke = spoke or [other for other in stage if "available" in other.logged]
    if not spoke:
        return settings.explicit_kv_bytes if settings.parallel.pipeline == 1 else None
    least = min(spoke, key=lambda other: other.logged["available"])
    # A rank that said nothing, on a smaller card, had that much less of a budget.
    lacks = [
        settings.utilization * (least.seat.device.usable_bytes - other.seat.device.usable_bytes)
        for other in pool
        if least.seat and other.seat and "available" not in other.logged and is_on_smaller_gpu(other, least)
    ]
    return least.logged["available"] - max(lacks, default=0)


def _overhead(rank: ObservedRank, plan: RankPlan, part: str) -> BreakdownItem:
    size = rank.logged.get(part, rank.logged.get("graph_estimate") if part == "graphs" else None)
    if size is None:
        return make_item(_PARTS[part], getattr(plan, part))
    return make_item(
        _PARTS[part], size, FigureBasis.LOGGED if part in rank.logged and size >= 0 else FigureBasis.ESTIMATED
    )


def _rank_items(past: Reconstruction, rank: ObservedRank, may_strand: bool) -> list[BreakdownItem]:
    plan, seat = past.plan(rank), rank.seat
    weights, kv = _weights(past, rank, plan), _kv_cache(past, rank, plan)
    context, *working = (_overhead(rank, plan, part) for part in _PARTS)
    if seat is None:
        known = [context, weights, *working, kv]
        return [one for one in known if one and (one.basis is FigureBasis.LOGGED or one in (weights, kv))]
    stranded = 0.0
    if kv and may_strand and ("available" in rank.logged or not past.scenario.shape.is_placeholder):
        stranded = rank.logged.get("available", plan.available) - kv.size_bytes
        stranded = stranded if stranded > _TOLERANCE_BYTES + 0.002 * kv.size_bytes else 0
    if seat.held_bytes is not None:
        own = _split_held_memory(past, seat.held_bytes, seat.is_attributed, context, weights, working, kv)
        return fill_to_gpu_total(seat.device, own, stranded if len(own) > 1 else 0, is_held=True)
    if weights and kv:
        return fill_to_gpu_total(seat.device, [context, weights, *working, kv], stranded)
    logged = [
        one for one in (weights, *working, kv) if one and (one.basis is FigureBasis.LOGGED or one in (weights, kv))
    ]
    settings = past.scenario.settings
    has_budget = settings.engine == "vllm" and not (settings.explicit_kv_bytes or settings.explicit_blocks)
    if has_budget and (kv or past.record.tokens or past.record.blocks) and not settings.accounting.elastic:
        rest = settings.utilization * seat.device.usable_bytes - total_bytes_of(logged)
        return fill_to_gpu_total(seat.device, [context, *logged, make_item("engine", rest)])
    return fill_to_gpu_total(seat.device, [context, *logged], rest="unknown")


def _split_held_memory(
    past: Reconstruction,
    held: int,
    is_attributed: bool,
    context: BreakdownItem,
    weights: BreakdownItem | None,
    working: list[BreakdownItem],
    kv: BreakdownItem | None,
) -> list[BreakdownItem]:
    """They add up to what NVML says that the engine holds."""
    leftover = "engine" if is_attributed else "unattributed"
    large = [one for one in (weights, kv) if one]
    if not large or not past.record.evidence.is_settled or total_bytes_of(large) > 1.02 * held:
        return [make_item(leftover, held, FigureBasis.MEASURED)]
    if weights and not kv and is_attributed and (past.scenario.shape.is_placeholder or past.scenario.layout.groups):
        kv = make_item("kv-cache", held - total_bytes_of([context, weights, *working]))
    if not (weights and kv):
        working = [one for one in working if one.basis is FigureBasis.LOGGED]
    lines = trim_to([one for one in (context, weights, *working, kv) if one], held)
    label = "the engine, beyond these" if weights and kv and is_attributed else None
    return [*lines, make_item(leftover, held - total_bytes_of(lines), label=label)]


def _name(ledger: RankBreakdown) -> str:
    return f"{ledger.device.name} ({ledger.label})" if ledger.device else ledger.label


def _why_it_failed(past: Reconstruction) -> Iterator[str]:
    figures, ranks = past.record.evidence.log.figures, past.record.ranks
    least = min((rank.logged["available"] for rank in ranks if "available" in rank.logged), default=None)
    if "refused_budget" in figures:
        free = min((rank.logged["free"] for rank in ranks if "free" in rank.logged), default=None)
        had = "less" if free is None else f"{free / GIB:.2f} GiB"
        yield (
            f"It did not start: its budget is {figures['refused_budget']:.2f} GiB, and {had} was free."
            " `gpulse diagnose` gives a memory fraction that passes this check."
        )
    elif least is not None and least <= 0:
        yield f"It did not start: it lacked {abs(least) / GIB:.2f} GiB before any KV cache."
    elif "wanted_context" in figures and {"needed", "too_few_tokens"} & figures.keys():
        needs = f" needs {figures['needed']:.2f} GiB, which" if "needed" in figures else ""
        yield (
            f"It did not start: one request of {figures['wanted_context']:,.0f} tokens{needs} is more than its KV"
            " cache would hold."
        )


def _breakdown_notes(past: Reconstruction, drawn: Sequence[RankBreakdown], limiting: int | None) -> list[str]:
    record, remarks = past.record, list(_why_it_failed(past))
    said = [(rank, ledger) for rank, ledger in zip(record.ranks, drawn, strict=True) if "available" in rank.logged]
    if said and len(said) < len(drawn):
        rank, ledger = said[0]
        card = "the first card" if rank is record.ranks[0] else "one card"
        remark = (
            f"The {rank.logged['available'] / GIB:.2f} GiB of KV cache in the log is {card}'s alone, {_name(ledger)}."
        )
        sizes = [ledger.size_of("kv-cache") for ledger in drawn]
        if None not in sizes:
            remark += f" The {len(drawn)} cards together hold about {sum(filter(None, sizes)) / GIB:.1f} GiB."
        elif past.scenario.shape.is_placeholder and not record.evidence.shape:
            remark += " The other stages hold other layers: give the model's config to see theirs."
        remarks.append(remark)
    is_named = "tightest" in record.evidence.log.figures and past.scenario.settings.parallel.pipeline > 1
    if limiting is not None and len(drawn) > 1 and (is_named or any(ledger.size_of("stranded") for ledger in drawn)):
        remarks.append(f"{_name(drawn[limiting])} limits the KV cache: every rank gets only as many blocks as it has.")
    if any(rank.logged.get("non_torch", 0) < -0.1 * GIB for rank in record.ranks):
        remarks.append("Its non-torch memory is logged as negative: a neighbour let memory go while it was measuring.")
    if not record.evidence.is_settled:
        remarks.append("It is starting or asleep, so what it holds now is not broken down.")
    return remarks
