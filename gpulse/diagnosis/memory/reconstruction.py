"""Fits the memory estimates to an observed launch, so that they agree with everything that it logged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpulse.common.sizes import GIB
from gpulse.diagnosis.launch import UTILIZATION
from gpulse.diagnosis.memory.calibration import PLACEHOLDER_GPU, SCALED_PARTS, calibrate, with_implied_fraction
from gpulse.diagnosis.memory.estimate import Bound
from gpulse.diagnosis.memory.evidence import AssignedGpu, LaunchEvidence, ObservedLaunch, ObservedRank, combine_evidence
from gpulse.diagnosis.memory.gpus import GpuDevice, sized_device
from gpulse.diagnosis.memory.kv_cross_check import TokenCheck, check_tokens
from gpulse.diagnosis.memory.shape import AttentionCache, Layer, Layers, ModelShape, Quantization
from gpulse.diagnosis.memory.sizing import LaunchScenario, RankPlan, plan_rank
from gpulse.diagnosis.memory.weights import rank_weights

# Releases to try if the version is unknown. They count a hybrid model's KV tokens differently from later releases: the
# first assumes one batch in flight, and the second counts by blocks.
_ALTERNATIVE_VERSIONS = ("0.23.0", "0.19.0")
_PLAUSIBLE_WEIGHTS = (0.1, 2.2)  # as a share of the 16-bit size: from 2 bits to 32


@dataclass(frozen=True)
class Reconstruction:
    """An observed launch, and a scenario that is calibrated to reproduce it."""

    record: ObservedLaunch
    # Without a usable config.json, the scenario's shape is built from the log's totals, and may have no layers.
    scenario: LaunchScenario
    blocks: float | None  # blocks in each pool; None unless the model's shape gives the block size
    tokens_from_shape: int | None
    notes: Sequence[str]

    def plan(self, rank: ObservedRank) -> RankPlan:
        return plan_rank(self.scenario, rank.position, rank.gpu.device if rank.gpu else PLACEHOLDER_GPU, Bound.LIKELY)

    @property
    def reported_tokens(self) -> int | None:
        record, layout = self.record, self.scenario.layout
        if record.tokens or not record.blocks:
            return record.tokens
        if self.scenario.shape.is_placeholder:
            return record.blocks * self.scenario.settings.block_tokens
        return layout.tokens(record.blocks, record.served_context or self.scenario.settings.context)

    @cached_property
    def replay(self) -> LaunchScenario | None:
        """Return the launch as a scenario to try other settings on, or None if too little is known about it."""
        scenario, ranks = self.scenario, self.record.ranks
        if scenario.shape.is_placeholder and scenario.settings.parallel.pipeline > 1:
            # Without a config, only the pipeline stage that limits the KV cache is known, so use it for every stage.
            tightest = self.record.logged_limiting_rank
            ranks = [tightest] * len(ranks) if tightest else []
        devices = [rank.gpu.device for rank in ranks if rank.gpu]
        is_whole = bool(scenario.shape.layers and devices) and len(devices) == len(ranks)
        return scenario.on(devices) if is_whole else None


def reconstruct(evidence: LaunchEvidence) -> Reconstruction:
    record, check = _checked(evidence)
    notes = [*record.notes, *([check.note] if check and check.note else [])]
    tokens_from_shape = check.tokens if check else None
    scenario = _with_logged_weights(record, check.scenario, *_PLAUSIBLE_WEIGHTS) if check and check.agrees else None
    if check and check.agrees and scenario is None:
        notes.append("The logged weights cannot be those of this config, so the config was ignored.")
        tokens_from_shape = None
    if scenario is None:
        check, scenario = None, _placeholder_scenario(record)
    elif scenario.shape.uncertainties and not (tokens_from_shape and record.tokens):
        check = None
    record = _with_derived_gpus(record, scenario, notes)
    blocks = _blocks(record, check)
    scenario = with_implied_fraction(record, scenario, blocks, notes)
    scenario = scenario.calibrated(calibrate(record, scenario, blocks))
    return Reconstruction(record, scenario, blocks, tokens_from_shape, notes)


def _checked(evidence: LaunchEvidence) -> tuple[ObservedLaunch, TokenCheck | None]:
    """Combine the evidence and check its token count. If the version is unknown, pick one that explains the count."""
    if not (evidence.shape and evidence.shape.layers):
        return combine_evidence(evidence), None
    tries = []
    is_version_open = evidence.launch.engine == evidence.log.engine == "vllm" and not evidence.stated_version
    for version in (None, *(_ALTERNATIVE_VERSIONS if is_version_open else ())):
        record = combine_evidence(evidence, version)
        scenario = LaunchScenario(evidence.shape, record.launch, record.version, _first_gpu(record))
        tries.append((record, check_tokens(record, scenario)))
    return min(tries, key=lambda pair: (not pair[1].agrees, pair[1].agrees and pair[1].note is not None))


def _first_gpu(record: ObservedLaunch) -> list[GpuDevice]:
    return [rank.gpu.device for rank in record.ranks if rank.gpu][:1]


def _with_logged_weights(
    record: ObservedLaunch, scenario: LaunchScenario, min_scale: float, max_scale: float
) -> LaunchScenario | None:
    """Scale the model's layers so that its weights have the size in the log.

    Return None if the factor would be outside the given range.
    """
    rank = next((rank for rank in record.ranks if "weights" in rank.logged), None)
    if rank is None:
        return scenario
    shape = scenario.shape._replace(weight_scale=1)
    parts = rank_weights(shape, scenario.settings, rank.position.pipeline)
    scale = (rank.logged["weights"] - parts.embeddings - parts.tower) / (parts.layers or 1)
    if not min_scale < scale < max_scale:
        return None
    if scenario.settings.quantization is None and scale < 0.7 and not shape.is_placeholder:
        # The config describes the 16-bit model, but the launch loaded a quantized copy.
        return replace(scenario, shape=shape._replace(quantization=Quantization("unknown", 16 * scale)))
    return scenario.with_weight_scale(scale)


def _placeholder_scenario(record: ObservedLaunch) -> LaunchScenario:
    """Build a scenario without a config: one layer per stage, with the log's weights and bytes per token."""
    figures, rank = record.evidence.log.figures, record.logged_limiting_rank
    context = round(figures.get("wanted_context", 0)) or record.served_context
    shape = ModelShape(Layers(), 0, 0, 0, max_context=context, is_placeholder=True)
    scenario = LaunchScenario(shape, record.launch, record.version, _first_gpu(record))
    if rank is None or "weights" not in rank.logged:
        return scenario
    tokens = figures.get("concurrency", 0) * figures.get("served_context", 0)
    if record.tokens and (not tokens or abs(record.tokens / tokens - 1) < 0.02):
        tokens = record.tokens
    tokens = tokens or (record.blocks or 0) * scenario.settings.block_tokens
    bytes_per_token = rank.logged["available"] / tokens if tokens else figures.get("needed", 0) * GIB / (context or 1)
    layer = Layer(AttentionCache(1, max(1, round(bytes_per_token / scenario.settings.kv_bytes))), replicated=GIB)
    scenario = replace(scenario, shape=shape._replace(layers=Layers([layer] * scenario.settings.parallel.pipeline)))
    return _with_logged_weights(replace(record, ranks=[rank]), scenario, 0, float("inf")) or replace(
        scenario, shape=shape
    )


def _with_derived_gpus(record: ObservedLaunch, scenario: LaunchScenario, notes: list[str]) -> ObservedLaunch:
    """Estimate the size of each unknown GPU from the logged budget and the utilization setting."""
    settings, ranks = scenario.settings, list(record.ranks)
    if all(rank.gpu for rank in ranks):
        return record
    if record.launch.value(UTILIZATION) is None or settings.engine != "vllm" or settings.explicit_kv_bytes:
        return record
    for index, rank in enumerate(ranks):
        if rank.gpu is None and {"weights", "available"} <= rank.logged.keys():
            plan = plan_rank(scenario, rank.position, PLACEHOLDER_GPU, Bound.LIKELY)
            inside = [part for part in SCALED_PARTS if part != "graphs" or plan.are_graphs_inside]
            beside = sum(rank.logged.get(part, getattr(plan, part)) for part in inside)
            usable = (rank.logged["weights"] + rank.logged["available"] + beside) / settings.utilization
            if usable > rank.logged["weights"] + beside + plan.context + plan.graphs:
                ranks[index] = replace(rank, gpu=AssignedGpu(sized_device(round(usable))))
                notes.append("The GPU's size is an estimate from the budget. Name the GPU for a better breakdown.")
    return replace(record, ranks=ranks)


def _blocks(record: ObservedLaunch, check: TokenCheck | None) -> float | None:
    if check is None or not check.scenario.layout.groups:
        return None
    layout, settings = check.scenario.layout, check.scenario.settings
    tokens = record.tokens or (None if record.blocks else check.tokens)
    if tokens:
        return tokens / layout.tokens_per_block(record.served_context or min(tokens, settings.context))
    return record.blocks or settings.explicit_blocks
