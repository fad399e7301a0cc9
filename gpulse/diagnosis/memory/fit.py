"""Predicts a launch. It starts if it does at the worst end of every estimate, and fails if it does at the best."""

from dataclasses import dataclass
from enum import StrEnum

from gpulse.common.sizes import describe_size
from gpulse.diagnosis.memory.estimate import Bound
from gpulse.diagnosis.memory.failures import (
    WEIGHTS_OOM,
    StartupFailure,
    free_memory_failure,
    memory_failure,
    warm_up_failure,
)
from gpulse.diagnosis.memory.refusals import startup_refusal
from gpulse.diagnosis.memory.sizing import LaunchScenario, SimulatedLaunch, simulate


class FitVerdict(StrEnum):
    STARTS = "starts"
    WILL_NOT_START = "will-not-start"
    UNCERTAIN = "uncertain"


@dataclass(frozen=True)
class FitPrediction:
    verdict: FitVerdict
    reason: str
    failure: StartupFailure | None  # what stops it, or may
    likely: SimulatedLaunch
    worst: SimulatedLaunch
    best: SimulatedLaunch

    @property
    def scenario(self) -> LaunchScenario:
        return self.likely.scenario


def predict(scenario: LaunchScenario) -> FitPrediction:
    likely, worst, best = (simulate(scenario, lean) for lean in (Bound.LIKELY, Bound.WORST, Bound.BEST))
    verdict, reason, failure = _decide(likely, worst, best)
    return FitPrediction(verdict, reason, failure, likely, worst, best)


def uncertainties_of(scenario: LaunchScenario) -> list[str]:
    shape, settings = scenario.shape, scenario.settings
    found = [*shape.doubts, *settings.doubts, *dict.fromkeys(d.doubt for d in scenario.devices if d.doubt)]
    if settings.engine != "vllm" and len({layer.cache for layer in shape.layers if layer.cache}) > 1:
        found.append("only vLLM's way of sharing memory between unlike layers is known to gpulse")
    if settings.parallel.size > settings.parallel.data and any("MIG " in d.name for d in scenario.devices):
        found.append("NCCL may be unable to join MIG slices")
    # What was so of a launch that happened is in its figures already.
    return [] if scenario.calibration.is_exact else found


def _decide(
    likely: SimulatedLaunch, worst: SimulatedLaunch, best: SimulatedLaunch
) -> tuple[FitVerdict, str, StartupFailure | None]:
    if failure := startup_refusal(likely.scenario):
        return FitVerdict.WILL_NOT_START, failure.reason, failure
    # Graphs are captured in memory that the activations have let go of, so their worst ends do not add up.
    failure = memory_failure(likely) or warm_up_failure(likely)
    at_best = memory_failure(best) or warm_up_failure(best)
    doubts = uncertainties_of(likely.scenario)
    # No doubt about the KV cache changes what is free, or what the weights take.
    is_beyond_doubt = at_best and (not doubts or free_memory_failure(best) or at_best.cause == WEIGHTS_OOM)
    if failure and at_best and is_beyond_doubt:
        failure = failure if failure.cause == at_best.cause else at_best
        return FitVerdict.WILL_NOT_START, failure.reason, failure
    if doubts:
        reason = f"It cannot be predicted, since {doubts[0]}."
        return FitVerdict.UNCERTAIN, f"{reason} On that footing: {failure.reason}" if failure else reason, failure
    if failure:
        return (
            FitVerdict.UNCERTAIN,
            f"It will probably fail, by less than the estimates' margin. {failure.reason}",
            failure,
        )
    if failure := memory_failure(worst):
        settings = likely.scenario.settings
        compiles = settings.engine == "vllm" and settings.version >= (0, 17, 0) and not settings.eager
        reason = f"It will probably start, but may not{', above all with an empty compile cache' * compiles}. At worst:"
        return FitVerdict.UNCERTAIN, f"{reason} {failure.reason}", failure
    return FitVerdict.STARTS, _how_it_starts(likely), None


def _how_it_starts(outcome: SimulatedLaunch) -> str:
    plan, settings = outcome.ranks[outcome.limiting_rank], outcome.scenario.settings
    if not outcome.scenario.layout.groups:
        return "Its weights fit, and it keeps no KV cache."
    room = f"It has {describe_size(outcome.kv_bytes(plan))} for its KV cache on {plan.device.name}"
    if outcome.context < settings.context:
        return f"{room}, which cuts the context from {settings.context:,} to {outcome.context:,} tokens."
    return f"{room}: {outcome.concurrency:.2f} requests of {outcome.context:,} tokens at once."
