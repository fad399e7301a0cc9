"""Scales the estimates of one rank until they leave it the KV cache that it had."""

from dataclasses import replace

from gpulse.common.sizes import GIB
from gpulse.diagnosis.launch import UTILIZATION
from gpulse.diagnosis.memory.estimate import Basis, Lean
from gpulse.diagnosis.memory.evidence import Rank, Record
from gpulse.diagnosis.memory.gpus import sized_device
from gpulse.diagnosis.memory.inference import tightest_logged
from gpulse.diagnosis.memory.sizing import Calibration, RankPlan, Scenario, plan_rank

PARTS = ("activation", "non_torch", "graphs")
ANY_CARD = sized_device(24 * GIB)
_LEAST_SCALE, _MOST_SCALE = 0.2, 8
# How far the working memory may exceed its estimate, by whether that is a stand-in's, and fall short of it.
_MOST_EXCESS, _MOST_SHORTFALL = {False: 4 * GIB, True: 8 * GIB}, 0.5 * GIB


def with_implied_fraction(record: Record, scenario: Scenario, blocks: float | None, notes: list[str]) -> Scenario:
    """A gap that no working memory could explain is one in the budget."""
    settings, rank = scenario.settings, _best_known(record)
    room = _room(record, scenario, rank, blocks)
    if room is None or rank.seat is None or rank.seat.device.basis is Basis.MEASURED or settings.engine != "vllm":
        return scenario
    plan = _plan(scenario, rank, Calibration(_logged_scales(scenario, rank)))
    gap, working = plan.room - room, plan.beside_kv - plan.weights
    is_stated = record.launch.value(UTILIZATION) is not None or record.evidence.log.lists_its_settings
    if -working - _MOST_SHORTFALL < gap < _MOST_EXCESS[scenario.shape.is_stand_in]:
        if not is_stated:
            notes.append(f"The memory fraction is not known, so the default, {settings.utilization:g}, was assumed.")
        return scenario
    if is_stated and gap > 0:
        notes.append(
            f"Its budget went {gap / GIB:.1f} GiB less far than expected. That is shown as working memory, as far as"
            " it can be, but check the card's name and the engine's flags."
        )
        return scenario
    used = room + plan.beside_kv - plan.graphs * (not plan.are_graphs_inside)
    implied = min(1, max(0.01, round(used / plan.device.usable_bytes, 2)))
    notes.append(
        f"On this card the log's figures suit a memory fraction of about {implied:g}, not {settings.utilization:g},"
        " and that was assumed. Or else the card is not the one named, or was shared."
    )
    return scenario.changed({UTILIZATION: implied})


def calibrate(record: Record, scenario: Scenario, blocks: float | None) -> Calibration:
    settings, rank = scenario.settings, _best_known(record)
    scales, room = _logged_scales(scenario, rank), _room(record, scenario, rank, blocks)
    if room is None:
        is_explicit = settings.explicit_kv_bytes or settings.explicit_blocks
        is_known = blocks or "available" in rank.logged
        return Calibration(scales, is_exact=bool(is_explicit and is_known and rank.seat and scenario.shape.layers))
    plan = _plan(scenario, rank, Calibration(scales))
    adjustable = [] if settings.engine == "sglang" else [p for p in ("activation", "non_torch") if p not in scales]
    if unlogged := sum(getattr(plan, part) for part in adjustable):
        scales |= dict.fromkeys(adjustable, min(max(1 + (plan.room - room) / unlogged, _LEAST_SCALE), _MOST_SCALE))
    correction = room - _plan(scenario, rank, Calibration(scales)).room
    stages = range(settings.parallel.pipeline) if scenario.shape.is_stand_in else [rank.place.pipeline]
    corrections = dict.fromkeys(stages, correction)
    # Any other stage had room for at least as many blocks, whatever its estimates say.
    for other in record.ranks:
        if blocks and other.seat and (stage := other.place.pipeline) not in stages:
            plan = _plan(scenario, other, Calibration(scales))
            corrections[stage] = max(corrections.get(stage, 0), (blocks + 0.01) * plan.block_bytes - plan.room)
    return Calibration(scales, corrections, is_exact=True)


def _best_known(record: Record) -> Rank:
    """Where no rank has said more than another, the one on the smallest card."""
    return tightest_logged(record) or max(
        record.ranks, key=lambda rank: (len(rank.logged), -rank.seat.device.usable_bytes if rank.seat else -(2**62))
    )


def _plan(scenario: Scenario, rank: Rank, calibration: Calibration) -> RankPlan:
    """As it found the card. The neighbours that it has now may have come later."""
    device = rank.seat.device if rank.seat else ANY_CARD
    if rank.seat and rank.seat.held_bytes is not None:
        device = replace(device, others=())
    return plan_rank(replace(scenario, calibration=calibration), rank.place, device, Lean.LIKELY)


def _logged_scales(scenario: Scenario, rank: Rank) -> dict[str, float]:
    plan, logged = _plan(scenario, rank, Calibration()), dict(rank.logged)
    if plan.are_graphs_inside and "graph_estimate" in logged and not scenario.settings.accounting.elastic:
        logged["graphs"] = logged["graph_estimate"]
    return {part: max(0, logged[part]) / size for part in PARTS if part in logged and (size := getattr(plan, part))}


def _room(record: Record, scenario: Scenario, rank: Rank, blocks: float | None) -> float | None:
    """What the budget left it for the KV cache. None where that is not known, or did not decide the cache's size."""
    settings, own = scenario.settings, rank.logged.get("available")
    if rank.seat is None or not scenario.shape.layers or settings.explicit_kv_bytes or settings.explicit_blocks:
        return None
    # With one stage, the pool's size is that of the rank that limits it.
    if blocks and settings.parallel.pipeline == 1 and (own is None or rank is tightest_logged(record)):
        return (blocks + 0.01) * scenario.layout.block_bytes(0)
    return own
