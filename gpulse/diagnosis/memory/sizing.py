"""Plays a launch through, rank by rank, with every estimate leaning one way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from gpulse.common.sizes import GIB
from gpulse.diagnosis.launch import Launch
from gpulse.diagnosis.memory.estimate import Bound
from gpulse.diagnosis.memory.gpus import GpuDevice
from gpulse.diagnosis.memory.kv import KvCacheLayout, build_kv_layout
from gpulse.diagnosis.memory.overheads import overheads
from gpulse.diagnosis.memory.settings import RankPosition, ResolvedSettings, resolve_settings
from gpulse.diagnosis.memory.shape import ModelShape
from gpulse.diagnosis.memory.weights import rank_weights

_ELASTIC_MARGIN, _ELASTIC_MARGIN_SHARE = 1 * GIB, 0.75
_TGI_WIGGLE_ROOM = 0.9


@dataclass(frozen=True)
class Calibration:
    """What a launch that happened says about the estimates."""

    scales: Mapping[str, float] = field(default_factory=dict)  # of activation, non_torch and graphs
    corrections: Mapping[int, float] = field(default_factory=dict)  # to the KV cache's room, by pipeline rank
    is_exact: bool = False  # the same engine again, so only its neighbours can make a difference


@dataclass(frozen=True)
class LaunchScenario:
    shape: ModelShape
    launch: Launch
    version: str | None
    devices: Sequence[GpuDevice]  # in the order of the ranks; any more are spare
    calibration: Calibration = Calibration()

    @cached_property
    def settings(self) -> ResolvedSettings:
        return resolve_settings(self.launch, self.version, self.shape, self.devices[0] if self.devices else None)

    @cached_property
    def layout(self) -> KvCacheLayout:
        return build_kv_layout(self.shape, self.settings)

    def changed(self, flags: Mapping[str, object], environment: Mapping[str, str] | None = None) -> "LaunchScenario":
        return replace(self, launch=self.launch.changed(flags, environment))


@dataclass(frozen=True)
class RankPlan:
    """All in bytes."""

    place: RankPosition
    device: GpuDevice
    context: float
    weights: float
    activation: float
    non_torch: float
    graphs: float
    are_graphs_inside: bool
    block_bytes: int
    room: float = 0  # for the KV cache, by the engine's own accounting; may be negative
    available: float = 0  # the same, unless the KV cache's size is given

    @property
    def free(self) -> float:
        """As the engine finds it at start-up."""
        return self.device.usable_bytes - self.device.others_bytes - self.context

    @property
    def non_kv_bytes(self) -> float:
        return self.weights + self.activation + self.non_torch + self.graphs

    @property
    def blocks(self) -> float:
        return self.available / self.block_bytes if self.block_bytes else float("inf")


@dataclass(frozen=True)
class SimulatedLaunch:
    scenario: LaunchScenario
    ranks: Sequence[RankPlan]

    @cached_property
    def limiting_rank(self) -> int:
        return min(range(len(self.ranks)), key=lambda rank: (self.ranks[rank].blocks, self.ranks[rank].available))

    @cached_property
    def _blocks_by_pool(self) -> dict[int, int]:
        pools: dict[int, int] = {}
        for plan in self.ranks:
            if plan.block_bytes:
                blocks = max(0, int(plan.blocks + 1e-6))
                pools[plan.place.data] = min(pools.get(plan.place.data, blocks), blocks)
        return pools

    @property
    def blocks(self) -> int:
        """Of the smallest pool. Each data-parallel engine has one, as large as its poorest rank allows."""
        return min(self._blocks_by_pool.values(), default=0)

    def kv_bytes(self, plan: RankPlan) -> int:
        return self._blocks_by_pool.get(plan.place.data, 0) * plan.block_bytes

    @property
    def longest_context(self) -> int:
        limit = max(self.scenario.shape.max_context or 2**24, self.scenario.settings.context)
        return self.scenario.layout.longest(self.blocks, limit)

    @cached_property
    def context(self) -> int:
        """The length that it would serve."""
        settings = self.scenario.settings
        return (
            self.scenario.layout.longest(self.blocks, settings.context) if settings.fits_context else settings.context
        )

    @property
    def tokens(self) -> int:
        return self.scenario.layout.tokens(self.blocks, self.context)

    @property
    def concurrency(self) -> float | None:
        needed = self.scenario.layout.blocks_for(self.context)
        return self.blocks / needed if needed else None


def simulate(scenario: LaunchScenario, lean: Bound = Bound.LIKELY) -> SimulatedLaunch:
    """The ranks for which there is a card."""
    lean = Bound.LIKELY if scenario.calibration.is_exact else lean
    alike: dict[tuple[int, int], RankPlan] = {}
    ranks = []
    for place, device in zip(scenario.settings.parallel.places, scenario.devices, strict=False):
        if (key := (place.pipeline, id(device))) not in alike:
            alike[key] = plan_rank(scenario, place, device, lean)
        ranks.append(replace(alike[key], place=place))
    return SimulatedLaunch(scenario, ranks)


def plan_rank(scenario: LaunchScenario, place: RankPosition, device: GpuDevice, lean: Bound) -> RankPlan:
    shape, settings, scales = scenario.shape, scenario.settings, scenario.calibration.scales
    extra = overheads(shape, settings, device, place.pipeline)
    plan = RankPlan(
        place=place,
        device=device,
        context=extra.context.at(lean),
        weights=rank_weights(shape, settings, place.pipeline).span.at(lean),
        activation=extra.activation.at(lean) * scales.get("activation", 1),
        non_torch=extra.non_torch.at(lean) * scales.get("non_torch", 1),
        graphs=extra.graphs.at(lean) * scales.get("graphs", 1),
        are_graphs_inside=extra.are_graphs_inside,
        block_bytes=scenario.layout.block_bytes(place.pipeline),
    )
    explicit = settings.explicit_kv_bytes
    if settings.explicit_blocks:
        explicit = settings.explicit_blocks * plan.block_bytes
    if explicit is not None:
        return replace(plan, room=plan.free - plan.non_kv_bytes, available=explicit)
    room = _room(plan, settings) + scenario.calibration.corrections.get(place.pipeline, 0)
    most = settings.max_kv_tokens / settings.block_tokens * plan.block_bytes if settings.max_kv_tokens else room
    return replace(plan, room=room, available=min(room, most))


def _room(plan: RankPlan, settings: ResolvedSettings) -> float:
    fraction, total, rules = settings.utilization, plan.device.usable_bytes, settings.accounting
    if settings.engine == "sglang":
        return fraction * plan.free - plan.weights
    if settings.engine == "tgi":
        kept = total * (1 - fraction * _wiggle_room(settings.launch))
        return plan.free - plan.weights - plan.activation - plan.non_torch - kept
    used = plan.weights + plan.non_torch + plan.activation + plan.graphs * plan.are_graphs_inside
    if rules.elastic:
        margin = max(_ELASTIC_MARGIN, _ELASTIC_MARGIN_SHARE * plan.activation)
        return min(fraction * total, plan.free - margin) - used
    counts_the_whole_card = rules.charges_other_processes or (0, 6, 4) <= settings.version < (0, 6, 5)
    return fraction * total - used - (total - plan.free if counts_the_whole_card else 0)


def _wiggle_room(launch: Launch) -> float:
    try:
        value = float(launch.environment.get("TGI_WIGGLE_ROOM", ""))
    except ValueError:
        return _TGI_WIGGLE_ROOM
    return value if 0 < value <= 1 else _TGI_WIGGLE_ROOM
