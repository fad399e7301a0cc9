"""Checks whether a new replica on a partly used GPU would stop the engines already there from restarting."""

from dataclasses import replace

from endpoints.memory.breakdowns import EngineMemory, FleetMemory
from fleet.memory_pools import MemoryPool
from gpulse.capacity.allocation.types import GpuSlot
from gpulse.capacity.placement.request import GpuConditions, GpuFit
from gpulse.diagnosis.budget import MemoryHolder
from gpulse.diagnosis.memory.fit import FitVerdict
from gpulse.diagnosis.memory.reconstruction import reconstruct
from gpulse.diagnosis.memory.restart_check import RestartCheck, check_restart


class NeighbourCheck:
    def __init__(self, memory: FleetMemory) -> None:
        self._memory = memory
        self._restart_checks: dict[tuple[object, ...], RestartCheck] = {}

    def beside(self, slot: GpuSlot, pool: MemoryPool, conditions: GpuConditions, fit: GpuFit) -> GpuFit:
        """Return `fit`, downgraded if sharing the GPU with its current holders is a risk.

        The verdict becomes "uncertain" beside a process that could take more memory, and "will not start" beside an
        engine that might then fail to restart. `fit` must be that of a launch that starts in the free memory.
        """
        assert fit.takes_bytes is not None
        on_gpu = self._memory.engines_on(pool.gpu) if any(holder.engine_id for holder in slot.holders) else []
        engines = {engine.occupant.tenant.id: engine for engine in on_gpu}
        result = fit
        for holder in slot.holders:
            if (engine := engines.get(holder.engine_id or "")) is None:
                result = fit.as_uncertain(f"It fits beside {holder.name}, which may take more at any time.")
                continue
            running = engine.occupant.tenant
            key = (
                conditions,
                fit.takes_bytes,
                repr(running.launch),
                running.version,
                running.setting,
                len(slot.holders),
            )
            if key not in self._restart_checks:
                self._restart_checks[key] = _restart_check_with_newcomer(engine, fit.takes_bytes)
            if (verdict := self._restart_checks[key].verdict) is not FitVerdict.STARTS:
                could = "could" if verdict is FitVerdict.WILL_NOT_START else "might"
                return GpuFit(
                    FitVerdict.WILL_NOT_START, f"It would start there, but {holder.name} {could} then not restart."
                )
        return result


def _restart_check_with_newcomer(engine: EngineMemory, takes_bytes: int) -> RestartCheck:
    """Run the engine's restart check as if the new replica were on every one of the engine's GPUs.

    Any of those GPUs may be offered to the new replica.
    """
    record, newcomer = engine.reconstruction.record, MemoryHolder("the new replica", takes_bytes)
    ranks = [
        replace(rank, device=replace(rank.device, others=[*rank.device.others, newcomer]))
        for rank in record.evidence.gpus
    ]
    knows_settings = engine.occupant.tenant.settings_known or record.launch.utilization is not None
    return check_restart(reconstruct(replace(record.evidence, gpus=ranks)), None, knows_settings=knows_settings)
