"""`memory-mismatch`: an engine's memory utilization setting does not suit its GPU.

It reports each engine's worst GPU.
"""

from collections import defaultdict
from dataclasses import fields
from itertools import starmap
from operator import attrgetter

from endpoints.memory.gpu_occupancy import (
    GpuOccupancy,
    Occupant,
    OccupiedPools,
    engine_subject,
    occupancy_of,
    occupants,
    occupied_pools,
)
from endpoints.state.status import READY_STATES
from fleet.memory_pools import MemoryPool
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding, NoFinding, PartlyClear, RuleContext, RuleVerdict
from gpulse.alerts.wording import cause_in_sentence
from gpulse.diagnosis.budget import ReservedMemoryGuideline
from gpulse.diagnosis.changes import Advice, ConfigFormat, respell_flags
from gpulse.diagnosis.launch import UTILIZATION
from gpulse.diagnosis.mismatch import CAUSES, NEED_NO_ATTRIBUTION, Mismatch, MismatchStatus, check_utilization

_POOL_FIGURES = attrgetter(*(field.name for field in fields(MemoryPool) if field.name != "gpu"))


class MemoryMismatch:
    name = "memory-mismatch"
    waits_for_pending = True

    def __init__(self) -> None:
        # By node id: the inputs of its last check, if that found nothing. An engine's memory seldom changes.
        self._unremarkable: dict[int, tuple[object, dict[str, RuleVerdict]]] = {}

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        everyone, guideline = occupants(context.snapshot), context.settings.guideline
        verdicts: dict[str, RuleVerdict] = dict.fromkeys(_between_launches(context), NoFinding.CANNOT_TELL)
        verdicts |= dict.fromkeys((occupant.subject for occupant in everyone), NoFinding.CANNOT_TELL)
        earlier, self._unremarkable = self._unremarkable, {}
        for node, pools in occupied_pools(context.snapshot, everyone):
            inputs, known = (guideline, _comparable(pools)), earlier.get(node.id)
            found = known[1] if known and known[0] == inputs else _check(pools, guideline)
            if not any(isinstance(verdict, AlertFinding) for verdict in found.values()):
                self._unremarkable[node.id] = inputs, found
            verdicts |= found
        return verdicts


def _comparable(pools: OccupiedPools) -> object:
    """Return all that `_check` reads, without the rows, which every report replaces."""
    return [
        (pool.gpu.uuid, _POOL_FIGURES(pool), [(occupant.subject, occupant.tenant) for occupant in here])
        for pool, here in pools
    ]


def _check(pools: OccupiedPools, guideline: ReservedMemoryGuideline) -> dict[str, RuleVerdict]:
    by_subject = defaultdict(list)
    for occupancy in starmap(occupancy_of, pools):
        for occupant in occupancy.occupants:
            result = check_utilization(occupancy.usage, occupant.tenant, guideline)
            by_subject[occupant.subject].append((result, occupancy, occupant))
    verdicts: dict[str, RuleVerdict] = {}
    for subject, results in by_subject.items():
        if mismatches := [(result, where, who) for result, where, who in results if isinstance(result, Mismatch)]:
            verdicts[subject] = _finding(mismatches)
        elif all(result is MismatchStatus.FINE for result, _, _ in results):
            verdicts[subject] = NoFinding.CLEAR
        elif (utilization := results[-1][2].tenant.utilization) is not None:
            verdicts[subject] = PartlyClear(NEED_NO_ATTRIBUTION, {"utilization": utilization})
    return verdicts


def _between_launches(context: RuleContext) -> list[str]:
    """Return the subjects of engines that have exited and are expected back, whose incidents must stay open."""
    awaited = {
        replica.launches[-1].pk
        for replica in context.snapshot.replicas
        if replica.launches and replica.row.state not in READY_STATES
    }
    return [
        engine_subject(engine.node_id, engine.slot)
        for engine in context.snapshot.engines
        if engine.ended_at and (engine.pk in awaited or context.now - engine.ended_at < context.settings.stable_after)
    ]


def _finding(mismatches: list[tuple[Mismatch, GpuOccupancy, Occupant]]) -> AlertFinding:
    # One setting applies to all of an engine's GPUs, so the GPU with the least room decides.
    mismatch, occupancy, occupant = min(
        mismatches, key=lambda item: (item[0].safe_utilization or 0, CAUSES.index(item[0].cause))
    )
    others = [
        f"Also on {other.usage.name}: {cause_in_sentence(found.cause)}."
        for found, other, _ in mismatches
        if other is not occupancy
    ]
    form = (occupant.replica.endpoint.config_format if occupant.replica else None) or ConfigFormat.FLAGS
    flags = {UTILIZATION: mismatch.safe_utilization} if mismatch.safe_utilization else {}
    change = Advice(respell_flags(mismatch.fix, form), flags)
    return AlertFinding(
        cause=mismatch.cause,
        severity=Severity.WARNING,
        summary=mismatch.summary,
        evidence=mismatch.evidence + others,
        fix=mismatch.fix if form == ConfigFormat.FLAGS else change.fix(form, occupant.tenant.engine),
        snippet=change.change(form, occupant.tenant.engine),
        figures=mismatch.figures,
        endpoint=occupant.replica.endpoint.row.name if occupant.replica else None,
        node=occupancy.gpu.node.name,
        gpu=occupancy.gpu.uuid,
    )
