"""A launch that is to be placed, and whether it starts on one kind of card with so much of it taken."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from fleet.memory_pools import MemoryPool
from gpulse.common.sizes import MIB, describe_size
from gpulse.diagnosis.budget import MemoryHolder
from gpulse.diagnosis.compatibility import EngineBuild, GpuHardware, ModelRequirements, find_incompatibilities
from gpulse.diagnosis.memory.fit import FitVerdict, predict
from gpulse.diagnosis.memory.gpus import GpuDevice
from gpulse.diagnosis.memory.sizing import LaunchScenario

_ROUNDING_BYTES = 64 * MIB


@dataclass(frozen=True)
class GpuKind:
    """Cards that can be ranks of one replica."""

    name: str
    total_bytes: int

    @classmethod
    def of(cls, pool: MemoryPool) -> "GpuKind":
        name = pool.gpu.name.removeprefix("NVIDIA ") or "GPU"
        sliced = f"{name} MIG slice of {describe_size(pool.total_bytes)}"
        return cls(sliced if pool.slice_name else name, pool.total_bytes)

    def is_like(self, other: "GpuKind") -> bool:
        return self.name == other.name and self.total_bytes >= 0.995 * other.total_bytes


@dataclass(frozen=True)
class GpuConditions:
    """All that a prediction depends on, so that a fleet of like cards needs one."""

    kind: GpuKind
    hardware: GpuHardware
    reserved_bytes: int
    taken_bytes: int
    is_unified: bool

    @classmethod
    def of(cls, pool: MemoryPool, hardware: GpuHardware, taken_bytes: int) -> "GpuConditions":
        reserved = min(pool.reserved_bytes or 0, pool.total_bytes - 1)
        return cls(
            GpuKind.of(pool),
            hardware,
            reserved,
            round(taken_bytes / _ROUNDING_BYTES) * _ROUNDING_BYTES,
            pool.is_unified,
        )

    @cached_property
    def emptied(self) -> "GpuConditions":
        return replace(self, taken_bytes=0)

    @property
    def device(self) -> GpuDevice:
        others = [MemoryHolder("what is on it now", self.taken_bytes)] if self.taken_bytes else []
        name, total = self.kind.name, self.kind.total_bytes
        return GpuDevice(name, total, self.reserved_bytes, self.hardware.capability, others, is_unified=self.is_unified)


@dataclass(frozen=True)
class GpuFit:
    verdict: FitVerdict
    reason: str
    kv_tokens: int | None = None
    takes_bytes: int | None = None  # of each card, at most

    def doubted(self, why: str) -> "GpuFit":
        return replace(self, verdict=FitVerdict.UNCERTAIN, reason=why) if self.verdict is FitVerdict.STARTS else self


@dataclass
class PlacementRequest:
    subject: str
    gpu_count: int
    scenario: LaunchScenario | None  # None where nothing is known of the model
    build: EngineBuild
    workload: ModelRequirements
    notes: list[str]
    runs_on: Sequence[GpuKind] = ()
    is_running: bool = False
    proven: Sequence[GpuHardware] = ()  # it runs there, whatever our tables say
    _fits: dict[GpuConditions, GpuFit] = field(default_factory=dict)
    _too_much_bytes: dict[GpuConditions, int] = field(default_factory=dict)  # by emptied situation: the least known

    def fit(self, situation: GpuConditions) -> GpuFit:
        if situation not in self._fits:
            self._fits[situation] = self._fit(situation)
        return self._fits[situation]

    def starts_beside(self, situation: GpuConditions) -> bool:
        """Where it is not sure to start, it is not with more taken either, which spares most predictions."""
        if situation.taken_bytes >= self._too_much_bytes.get(situation.emptied, math.inf):
            return False
        if not (starts := self.fit(situation).verdict is FitVerdict.STARTS):
            self._too_much_bytes[situation.emptied] = situation.taken_bytes
        return starts

    def _fit(self, situation: GpuConditions) -> GpuFit:
        found = (
            []
            if situation.hardware in self.proven
            else find_incompatibilities(self.build, self.workload, situation.hardware)
        )
        if found and found[0].is_fatal:
            return GpuFit(FitVerdict.WILL_NOT_START, f"{found[0].summary}.")
        is_like = bool(self.runs_on) and all(situation.kind.is_like(kind) for kind in self.runs_on)
        fit = self._predict(self.scenario, situation, is_like) if self.scenario else self._by_size(situation)
        if is_like and self.is_running and not situation.taken_bytes and fit.verdict is not FitVerdict.STARTS:
            fit = GpuFit(FitVerdict.STARTS, "It runs on such cards now.")
        return fit.doubted(f"{found[0].summary}.") if found else fit

    def _predict(self, scenario: LaunchScenario, situation: GpuConditions, is_like: bool) -> GpuFit:
        calibration = replace(scenario.calibration, is_exact=scenario.calibration.is_exact and is_like)
        prediction = predict(replace(scenario, devices=[situation.device] * self.gpu_count, calibration=calibration))
        if prediction.verdict is FitVerdict.WILL_NOT_START:
            return GpuFit(prediction.verdict, prediction.reason)
        outcomes = (prediction.likely, prediction.worst, prediction.best)
        takes = max(plan.context + plan.non_kv_bytes + one.kv_bytes(plan) for one in outcomes for plan in one.ranks)
        tokens = prediction.likely.tokens if scenario.layout.groups else None
        return GpuFit(prediction.verdict, prediction.reason, tokens, round(takes))

    def _by_size(self, situation: GpuConditions) -> GpuFit:
        least = max(kind.total_bytes for kind in self.runs_on)
        if situation.kind.total_bytes - situation.taken_bytes < 0.92 * least:
            reason = f"It runs on cards of {describe_size(least)}, and whether it could do with less is not known."
            return GpuFit(FitVerdict.WILL_NOT_START, reason)
        return GpuFit(
            FitVerdict.UNCERTAIN, "There is about as much memory as it has had, but its model's size is not known."
        )
