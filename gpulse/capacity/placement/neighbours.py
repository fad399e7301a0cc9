"""Whether a newcomer on a partly used card would keep the engines there from restarting."""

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
        self._comebacks: dict[tuple[object, ...], RestartCheck] = {}

    def beside(self, seat: GpuSlot, pool: MemoryPool, situation: GpuConditions, fit: GpuFit) -> GpuFit:
        """`fit` is of a launch that starts in what is left."""
        assert fit.takes_bytes is not None
        engines = {engine.occupant.tenant.id: engine for engine in self._memory.engines_on(pool.gpu)}
        answer = fit
        for holder in seat.holders:
            if (engine := engines.get(holder.engine_id or "")) is None:
                answer = fit.doubted(f"It fits beside {holder.name}, which may take more at any time.")
                continue
            tenant = engine.occupant.tenant
            key = (situation, fit.takes_bytes, repr(tenant.launch), tenant.version, tenant.setting, len(seat.holders))
            if key not in self._comebacks:
                self._comebacks[key] = _restart_check_with_newcomer(engine, fit.takes_bytes)
            if (verdict := self._comebacks[key].verdict) is not FitVerdict.STARTS:
                could = "could" if verdict is FitVerdict.WILL_NOT_START else "might"
                return GpuFit(
                    FitVerdict.WILL_NOT_START, f"It would start there, but {holder.name} {could} then not restart."
                )
        return answer


def _restart_check_with_newcomer(engine: EngineMemory, takes_bytes: int) -> RestartCheck:
    """With a newcomer on each of its cards, since each of them may be offered."""
    record, newcomer = engine.ledger.reconstruction.record, MemoryHolder("the new replica", takes_bytes)
    seats = [
        replace(seat, device=replace(seat.device, others=[*seat.device.others, newcomer]))
        for seat in record.evidence.seats
    ]
    knows_settings = engine.occupant.tenant.settings_known or record.launch.utilization is not None
    return check_restart(reconstruct(replace(record.evidence, seats=seats)), None, knows_settings=knows_settings)
