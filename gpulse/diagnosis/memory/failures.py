"""Why a launch would run out of memory, under the code that its log would be given."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpulse.common.sizes import describe_size
from gpulse.diagnosis.changes import Advice
from gpulse.diagnosis.memory.sizing import Outcome, RankPlan, Scenario

GATE, WARM_UP, CONTEXT = "startup-free-memory", "oom-warmup", "kv-cache-too-small"
WEIGHTS, NO_KV = "oom-loading-weights", "no-kv-memory"


@dataclass(frozen=True)
class Failure:
    cause: str
    reason: str
    advice: Advice | None = None  # where the cure is not one of the memory levers
    is_of_states: bool = False  # what it lacks is a state for each sequence, and not room for one long request


def gate_failure(outcome: Outcome) -> Failure | None:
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
    return Failure(GATE, reason)


def memory_failure(outcome: Outcome) -> Failure | None:
    """The first that the launch would meet."""
    return gate_failure(outcome) or next(_shortages(outcome), None)


def warm_up_failure(outcome: Outcome) -> Failure | None:
    plan = min(outcome.ranks, key=lambda plan: plan.free - plan.beside_kv - outcome.kv_bytes(plan))
    short = plan.beside_kv + outcome.kv_bytes(plan) - plan.free
    if short <= 0:
        return None
    reason = f"With the KV cache in place, {_where(outcome, plan)} lacks {describe_size(short)} for graphs and warm-up."
    return Failure(WARM_UP, reason)


def _shortages(outcome: Outcome) -> Iterator[Failure]:
    scenario = outcome.scenario
    plan = min(outcome.ranks, key=lambda plan: plan.free - plan.weights)
    if plan.weights > plan.free:
        yield Failure(
            WEIGHTS,
            f"The weights take {describe_size(plan.weights)} on {_where(outcome, plan)},"
            f" which has {describe_size(max(0, plan.free))} free.",
        )
    plan = outcome.ranks[outcome.limiting_rank]
    if not scenario.layout.groups:
        return
    if outcome.blocks == 0 or (scenario.settings.fits_context and outcome.context == 0):
        yield Failure(
            NO_KV,
            f"{describe_size(plan.weights)} of weights and {describe_size(plan.beside_kv - plan.weights)} of working"
            f" memory leave no room for a KV cache on {_where(outcome, plan)}.",
        )
    needed = scenario.layout.blocks_for(outcome.context)
    if needed > outcome.blocks:
        yield Failure(
            CONTEXT,
            f"One request of {outcome.context:,} tokens needs {describe_size(needed * plan.block_bytes)} of KV cache"
            f" on {_where(outcome, plan)}, which has {describe_size(plan.available)}:"
            f" enough for {outcome.longest_context:,} tokens.",
        )
    if _needs_a_block_a_sequence(scenario) and scenario.settings.sequences > outcome.blocks:
        reason = (
            f"A Mamba or linear-attention model needs a cache block for each of its {scenario.settings.sequences:,}"
            f" sequences, and {_where(outcome, plan)} has room for {outcome.blocks:,}."
        )
        yield Failure(CONTEXT, reason, is_of_states=True)


def _needs_a_block_a_sequence(scenario: Scenario) -> bool:
    """vLLM checks this only before it captures full CUDA graphs."""
    settings, launch = scenario.settings, scenario.launch
    if settings.engine != "vllm" or settings.version < (0, 20, 0) or not scenario.shape.has_state:
        return False
    if scenario.calibration.is_exact and not launch.count("max-num-seqs"):
        return False  # it may have had a limit that went unsaid
    compilation = " ".join(f"{flag} {value}" for flag, value in launch.flags.items() if flag.startswith("compilation"))
    is_piecewise = "cudagraph_mode" in compilation.replace("-", "_") and "FULL" not in compilation.upper()
    return not (settings.eager or is_piecewise or launch.value("optimization-level") in ("0", "1"))


def _where(outcome: Outcome, plan: RankPlan) -> str:
    label = outcome.scenario.settings.parallel.label(plan.place)
    return f"{plan.device.name} ({label})" if label else plan.device.name
