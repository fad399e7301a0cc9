"""Explains why a simulated launch would run out of memory, using the cause codes of `gpulse diagnose`."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpulse.common.sizes import describe_size
from gpulse.diagnosis.changes import Advice
from gpulse.diagnosis.memory.sizing import LaunchScenario, RankPlan, SimulatedLaunch

FREE_MEMORY_CHECK = "startup-free-memory"
WARM_UP_OOM = "oom-warmup"
KV_TOO_SMALL = "kv-cache-too-small"
WEIGHTS_OOM = "oom-loading-weights"
NO_KV_MEMORY = "no-kv-memory"


@dataclass(frozen=True)
class StartupFailure:
    cause: str
    reason: str
    advice: Advice | None = None  # set if the fix is not one of the memory settings
    # True if the KV cache is too small for one state-space block per sequence, rather than for one long request.
    lacks_state_blocks: bool = False


def free_memory_failure(outcome: SimulatedLaunch) -> StartupFailure | None:
    """Return the failure of vLLM's start-up check that its whole budget is free, or None."""
    settings = outcome.scenario.settings
    if settings.engine != "vllm" or not settings.accounting.checks_free_memory or not outcome.ranks:
        return None
    plan = min(outcome.ranks, key=lambda plan: plan.free / plan.device.usable_bytes)
    budget = settings.utilization * plan.device.usable_bytes
    if plan.free >= budget:
        return None
    reason = (
        f"This release starts only if its whole budget is free. At {settings.utilization:g} that is"
        f" {describe_size(budget)}, and {_where(outcome, plan)} would have {describe_size(max(0, plan.free))} free."
    )
    largest = max(plan.device.others, key=lambda holder: holder.memory_bytes or 0, default=None)
    if largest and largest.memory_bytes:
        reason += f" Of the rest, {describe_size(largest.memory_bytes)} is held by {largest.name}."
    return StartupFailure(FREE_MEMORY_CHECK, reason)


def memory_failure(outcome: SimulatedLaunch) -> StartupFailure | None:
    """Return the first lack of memory that the launch would meet before warm-up, or None."""
    return free_memory_failure(outcome) or next(_shortages(outcome), None)


def warm_up_failure(outcome: SimulatedLaunch) -> StartupFailure | None:
    plan = min(outcome.ranks, key=lambda plan: plan.free - plan.non_kv_bytes - outcome.kv_bytes(plan))
    short = plan.non_kv_bytes + outcome.kv_bytes(plan) - plan.free
    if short <= 0:
        return None
    reason = f"With the KV cache in place, {_where(outcome, plan)} lacks {describe_size(short)} for graphs and warm-up."
    return StartupFailure(WARM_UP_OOM, reason)


def _shortages(outcome: SimulatedLaunch) -> Iterator[StartupFailure]:
    scenario = outcome.scenario
    plan = min(outcome.ranks, key=lambda plan: plan.free - plan.weights)
    if plan.weights > plan.free:
        yield StartupFailure(
            WEIGHTS_OOM,
            f"The weights take {describe_size(plan.weights)} on {_where(outcome, plan)},"
            f" which has {describe_size(max(0, plan.free))} free.",
        )
    plan = outcome.ranks[outcome.limiting_rank]
    if not scenario.layout.groups:
        return
    if outcome.blocks == 0 or (scenario.settings.fits_context and outcome.context == 0):
        yield StartupFailure(
            NO_KV_MEMORY,
            f"{describe_size(plan.weights)} of weights and {describe_size(plan.non_kv_bytes - plan.weights)} of working"
            f" memory leave no room for a KV cache on {_where(outcome, plan)}.",
        )
    needed = scenario.layout.blocks_for(outcome.context)
    if needed > outcome.blocks:
        yield StartupFailure(
            KV_TOO_SMALL,
            f"One request of {outcome.context:,} tokens needs {describe_size(needed * plan.block_bytes)} of KV cache"
            f" on {_where(outcome, plan)}, which has {describe_size(plan.available)}:"
            f" enough for {outcome.longest_context:,} tokens.",
        )
    if _needs_block_per_sequence(scenario) and scenario.settings.sequences > outcome.blocks:
        reason = (
            f"A Mamba or linear-attention model needs a cache block for each of its {scenario.settings.sequences:,}"
            f" sequences, and {_where(outcome, plan)} has room for {outcome.blocks:,}."
        )
        yield StartupFailure(KV_TOO_SMALL, reason, lacks_state_blocks=True)


def _needs_block_per_sequence(scenario: LaunchScenario) -> bool:
    """Return whether vLLM requires a cache block for each sequence, which it checks only for full CUDA graphs."""
    settings, launch = scenario.settings, scenario.launch
    if settings.engine != "vllm" or settings.version < (0, 20, 0) or not scenario.shape.has_state:
        return False
    if scenario.calibration.is_exact and not launch.count("max-num-seqs"):
        return False  # the observed launch may have had a --max-num-seqs that gpulse does not know
    compilation = " ".join(f"{flag} {value}" for flag, value in launch.flags.items() if flag.startswith("compilation"))
    is_piecewise = "cudagraph_mode" in compilation.replace("-", "_") and "FULL" not in compilation.upper()
    return not (settings.eager or is_piecewise or launch.value("optimization-level") in ("0", "1"))


def _where(outcome: SimulatedLaunch, plan: RankPlan) -> str:
    label = outcome.scenario.settings.parallel.label(plan.position)
    return f"{plan.device.name} ({label})" if label else plan.device.name
