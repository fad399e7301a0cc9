"""Predicts a launch. It starts if it does at the worst end of every estimate, and fails if it does at the best."""

from dataclasses import dataclass
from enum import StrEnum

from gpulse.common.sizes import describe_size
from gpulse.diagnosis.memory.estimate import Lean
from gpulse.diagnosis.memory.failures import WEIGHTS, Failure, gate_failure, memory_failure, warm_up_failure
from gpulse.diagnosis.memory.refusals import refusal
from gpulse.diagnosis.memory.sizing import Outcome, Scenario, play


class Verdict(StrEnum):
    STARTS = "starts"
    WILL_NOT_START = "will-not-start"
    UNCERTAIN = "uncertain"


@dataclass(frozen=True)
class Prediction:
    verdict: Verdict
    reason: str
    failure: Failure | None  # what stops it, or may
    likely: Outcome
    worst: Outcome
    best: Outcome

    @property
    def scenario(self) -> Scenario:
        return self.likely.scenario


def predict(scenario: Scenario) -> Prediction:
    likely, worst, best = (play(scenario, lean) for lean in (Lean.LIKELY, Lean.WORST, Lean.BEST))
    verdict, reason, failure = _judge(likely, worst, best)
    return Prediction(verdict, reason, failure, likely, worst, best)


def doubts_of(scenario: Scenario) -> list[str]:
    shape, settings = scenario.shape, scenario.settings
    found = [*shape.doubts, *settings.doubts, *dict.fromkeys(d.doubt for d in scenario.devices if d.doubt)]
    if settings.engine != "vllm" and len({layer.cache for layer in shape.layers if layer.cache}) > 1:
        found.append("only vLLM's way of sharing memory between unlike layers is known to gpulse")
    if settings.parallel.size > settings.parallel.data and any("MIG " in d.name for d in scenario.devices):
        found.append("NCCL may be unable to join MIG slices")
    # What was so of a launch that happened is in its figures already.
    return [] if scenario.calibration.is_exact else found


def _judge(likely: Outcome, worst: Outcome, best: Outcome) -> tuple[Verdict, str, Failure | None]:
    if failure := refusal(likely.scenario):
        return Verdict.WILL_NOT_START, failure.reason, failure
    # Graphs are captured in memory that the activations have let go of, so their worst ends do not add up.
    failure = memory_failure(likely) or warm_up_failure(likely)
    at_best = memory_failure(best) or warm_up_failure(best)
    doubts = doubts_of(likely.scenario)
    # No doubt about the KV cache changes what is free, or what the weights take.
    is_beyond_doubt = at_best and (not doubts or gate_failure(best) or at_best.cause == WEIGHTS)
    if failure and at_best and is_beyond_doubt:
        failure = failure if failure.cause == at_best.cause else at_best
        return Verdict.WILL_NOT_START, failure.reason, failure
    if doubts:
        reason = f"It cannot be predicted, since {doubts[0]}."
        return Verdict.UNCERTAIN, f"{reason} On that footing: {failure.reason}" if failure else reason, failure
    if failure:
        return (
            Verdict.UNCERTAIN,
            f"It will probably fail, by less than the estimates' margin. {failure.reason}",
            failure,
        )
    if failure := memory_failure(worst):
        settings = likely.scenario.settings
        compiles = settings.engine == "vllm" and settings.version >= (0, 17, 0) and not settings.eager
        reason = f"It will probably start, but may not{', above all with an empty compile cache' * compiles}. At worst:"
        return Verdict.UNCERTAIN, f"{reason} {failure.reason}", failure
    return Verdict.STARTS, _how_it_starts(likely), None


def _how_it_starts(outcome: Outcome) -> str:
    plan, settings = outcome.ranks[outcome.limiting_rank], outcome.scenario.settings
    if not outcome.scenario.layout.groups:
        return "Its weights fit, and it keeps no KV cache."
    room = f"It has {describe_size(outcome.kv_bytes(plan))} for its KV cache on {plan.device.name}"
    if outcome.context < settings.context:
        return f"{room}, which cuts the context from {settings.context:,} to {outcome.context:,} tokens."
    return f"{room}: {outcome.concurrency:.2f} requests of {outcome.context:,} tokens at once."
