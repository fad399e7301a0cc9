"""Would a running engine start again, beside the neighbours that it has now, or as another release?"""

from dataclasses import dataclass, replace

from gpulse.common.sizes import GIB, describe_size
from gpulse.diagnosis.accounting import parse_version
from gpulse.diagnosis.changes import Advice
from gpulse.diagnosis.launch import UTILIZATION
from gpulse.diagnosis.memory.advice import find_fix
from gpulse.diagnosis.memory.estimate import Bound
from gpulse.diagnosis.memory.failures import FREE_MEMORY_CHECK, free_memory_failure
from gpulse.diagnosis.memory.fit import FitPrediction, FitVerdict, predict
from gpulse.diagnosis.memory.reconstruction import Reconstruction
from gpulse.diagnosis.memory.refusals import startup_refusal
from gpulse.diagnosis.memory.setting_effects import SETTING_PROPOSERS, SettingChange
from gpulse.diagnosis.memory.shape import ModelShape
from gpulse.diagnosis.memory.sizing import LaunchScenario, simulate

_NEGLIGIBLE_BYTES = 0.25 * GIB
_AMPLE_CONCURRENCY = 4


@dataclass(frozen=True)
class RestartCheck:
    verdict: FitVerdict
    reason: str
    cause: str | None = None
    advice: Advice | None = None
    kv_tokens: int | None = None


def check_restart(past: Reconstruction, target: str | None, *, knows_settings: bool = True) -> RestartCheck:
    """`target` is a vLLM version to upgrade to. Without it, or for another engine, the question is of a restart."""
    record, is_vllm = past.record, past.record.launch.engine == "vllm"
    seats = [rank.seat for rank in record.ranks if rank.seat]
    has_version = parse_version(record.evidence.version or record.evidence.log.version) is not None
    if not seats:
        return RestartCheck(FitVerdict.UNCERTAIN, "The memory of its cards cannot be read.")
    if is_vllm and not (has_version or target):
        return RestartCheck(
            FitVerdict.UNCERTAIN, "Its version is not known, and with it whether it checks free memory."
        )
    if not knows_settings:
        return RestartCheck(FitVerdict.UNCERTAIN, "Its memory setting is out of sight. Give the endpoint its `launch`.")
    version = target if target and is_vllm else record.version
    is_same = (has_version and parse_version(version) == parse_version(record.version)) or not is_vllm

    # The ranks on other nodes are out of sight, so these cards stand for them.
    devices = [(rank.seat or seats[0]).device for rank in record.ranks]
    shape = record.evidence.shape or ModelShape((), 0, 0, 0)
    bare = LaunchScenario(replace(shape, layers=(), is_placeholder=True), record.launch, version, devices)
    if not is_same and (failure := startup_refusal(bare)):
        return RestartCheck(FitVerdict.WILL_NOT_START, failure.reason, failure.cause, failure.advice)
    if past.replay and (past.replay.calibration.is_exact or not is_same):
        calibration = replace(past.replay.calibration, is_exact=is_same)
        if not is_same:  # the new release has estimates of its own
            before = simulate(past.replay).ranks
            plain = simulate(replace(past.replay, calibration=replace(calibration, scales={}, corrections={}))).ranks
            gaps = {old.place.pipeline: old.room - new.room for old, new in zip(before, plain, strict=True)}
            calibration = replace(calibration, scales={}, corrections=gaps)
        prediction = predict(replace(past.replay, version=version, calibration=calibration))
        if free_memory_failure(simulate(bare)) is None or (
            prediction.failure and prediction.failure.cause == FREE_MEMORY_CHECK
        ):
            return _unless_unattributed(past, _from_prediction(past, prediction))
    return _unless_unattributed(past, _by_the_budget(past, bare, is_same))


def _from_prediction(past: Reconstruction, prediction: FitPrediction) -> RestartCheck:
    failure, found = prediction.failure, find_fix(prediction)
    advice = found[0] if found else failure.advice if failure else None
    if advice is None and failure and failure.cause == FREE_MEMORY_CHECK:
        advice = _lower_fraction(prediction)
    knows_tokens = past.record.tokens or not prediction.scenario.shape.is_placeholder
    tokens = prediction.likely.tokens if knows_tokens and prediction.verdict is FitVerdict.STARTS else None
    reason = prediction.reason if failure or knows_tokens else "Its weights and a KV cache would fit."
    return RestartCheck(prediction.verdict, reason, failure.cause if failure else None, advice, tokens)


def _lower_fraction(prediction: FitPrediction) -> Advice:
    move = SETTING_PROPOSERS[UTILIZATION](prediction)
    if (
        not isinstance(move, SettingChange)
        or not prediction.scenario.shape.is_placeholder
        or prediction.scenario.shape.layers
    ):
        return Advice("Stop or move what else holds the card: no setting leaves the model enough of it.")
    return Advice(f"Stop or move what else holds the card. Or, if the model still fits: {move.text}", move.flags)


def _by_the_budget(past: Reconstruction, after: LaunchScenario, is_same: bool) -> RestartCheck:
    """With nothing known of the model: it started once, so it will again with no less room."""
    prediction = predict(after)
    if failure := free_memory_failure(prediction.likely):
        verdict = FitVerdict.WILL_NOT_START if free_memory_failure(prediction.best) else FitVerdict.UNCERTAIN
        return RestartCheck(
            verdict, failure.reason, FREE_MEMORY_CHECK, _lower_fraction(replace(prediction, failure=failure))
        )
    settings, lost = after.settings, 0.0
    before = simulate(replace(after, version=past.record.version), Bound.LIKELY)
    for rank, old, new in zip(past.record.ranks, before.ranks, prediction.likely.ranks, strict=True):
        if rank.seat and rank.seat.held_bytes is not None:
            # It may have started before its neighbours did, when it found more room than there is now.
            had = (
                max(old.room, rank.seat.held_bytes - old.context - old.non_kv_bytes)
                if _takes_what_is_free(after)
                else old.room
            )
            lost = max(lost, had - new.room)
    is_explicit = settings.explicit_kv_bytes or settings.explicit_blocks
    served = past.record.served_context
    is_ample = served and (past.reported_tokens or 0) >= _AMPLE_CONCURRENCY * served and lost <= GIB
    if is_explicit or lost <= (GIB if is_same else _NEGLIGIBLE_BYTES) or is_ample:
        return RestartCheck(FitVerdict.STARTS, "It would find the memory that it asks for.")
    return RestartCheck(
        FitVerdict.UNCERTAIN,
        f"It would have about {describe_size(lost)} less for its KV cache. Whether a full request still fits cannot"
        " be told without its config or its start-up log.",
    )


def _takes_what_is_free(scenario: LaunchScenario) -> bool:
    rules = scenario.settings.accounting
    return scenario.settings.engine != "vllm" or rules.elastic or rules.charges_other_processes


def _unless_unattributed(past: Reconstruction, comeback: RestartCheck) -> RestartCheck:
    if comeback.verdict is FitVerdict.STARTS and any(r.seat and not r.seat.is_attributed for r in past.record.ranks):
        reason = "It starts on an empty card, but its memory cannot be told from that of any neighbour."
        return replace(comeback, verdict=FitVerdict.UNCERTAIN, reason=reason)
    return comeback
