"""Would a running engine start again, beside the neighbours that it has now, or as another release?"""

from dataclasses import dataclass, replace

from gpulse.common.sizes import GIB, describe_size
from gpulse.diagnosis.accounting import parse_version
from gpulse.diagnosis.changes import Advice
from gpulse.diagnosis.launch import UTILIZATION
from gpulse.diagnosis.memory.advice import remedy
from gpulse.diagnosis.memory.estimate import Lean
from gpulse.diagnosis.memory.failures import GATE, gate_failure
from gpulse.diagnosis.memory.fit import Prediction, Verdict, predict
from gpulse.diagnosis.memory.reconstruction import Reconstruction
from gpulse.diagnosis.memory.refusals import refusal
from gpulse.diagnosis.memory.setting_effects import LEVERS, Move
from gpulse.diagnosis.memory.shape import Shape
from gpulse.diagnosis.memory.sizing import Scenario, play

_NEGLIGIBLE = 0.25 * GIB
_AMPLE_CONCURRENCY = 4


@dataclass(frozen=True)
class Comeback:
    verdict: Verdict
    reason: str
    cause: str | None = None
    advice: Advice | None = None
    kv_tokens: int | None = None


def would_come_back(past: Reconstruction, target: str | None, *, knows_settings: bool = True) -> Comeback:
    """`target` is a vLLM version to upgrade to. Without it, or for another engine, the question is of a restart."""
    record, is_vllm = past.record, past.record.launch.engine == "vllm"
    seats = [rank.seat for rank in record.ranks if rank.seat]
    has_version = parse_version(record.evidence.version or record.evidence.log.version) is not None
    if not seats:
        return Comeback(Verdict.UNCERTAIN, "The memory of its cards cannot be read.")
    if is_vllm and not (has_version or target):
        return Comeback(Verdict.UNCERTAIN, "Its version is not known, and with it whether it checks free memory.")
    if not knows_settings:
        return Comeback(Verdict.UNCERTAIN, "Its memory setting is out of sight. Give the endpoint its `launch`.")
    version = target if target and is_vllm else record.version
    is_same = (has_version and parse_version(version) == parse_version(record.version)) or not is_vllm

    # The ranks on other nodes are out of sight, so these cards stand for them.
    devices = [(rank.seat or seats[0]).device for rank in record.ranks]
    shape = record.evidence.shape or Shape((), 0, 0, 0)
    bare = Scenario(replace(shape, layers=(), is_stand_in=True), record.launch, version, devices)
    if not is_same and (failure := refusal(bare)):
        return Comeback(Verdict.WILL_NOT_START, failure.reason, failure.cause, failure.advice)
    if past.replay and (past.replay.calibration.is_exact or not is_same):
        calibration = replace(past.replay.calibration, is_exact=is_same)
        if not is_same:  # the new release has estimates of its own
            before = play(past.replay).ranks
            plain = play(replace(past.replay, calibration=replace(calibration, scales={}, corrections={}))).ranks
            gaps = {old.place.pipeline: old.room - new.room for old, new in zip(before, plain, strict=True)}
            calibration = replace(calibration, scales={}, corrections=gaps)
        prediction = predict(replace(past.replay, version=version, calibration=calibration))
        if gate_failure(play(bare)) is None or (prediction.failure and prediction.failure.cause == GATE):
            return _unless_unattributed(past, _from_prediction(past, prediction))
    return _unless_unattributed(past, _by_the_budget(past, bare, is_same))


def _from_prediction(past: Reconstruction, prediction: Prediction) -> Comeback:
    failure, found = prediction.failure, remedy(prediction)
    advice = found[0] if found else failure.advice if failure else None
    if advice is None and failure and failure.cause == GATE:
        advice = _lower_fraction(prediction)
    knows_tokens = past.record.tokens or not prediction.scenario.shape.is_stand_in
    tokens = prediction.likely.tokens if knows_tokens and prediction.verdict is Verdict.STARTS else None
    reason = prediction.reason if failure or knows_tokens else "Its weights and a KV cache would fit."
    return Comeback(prediction.verdict, reason, failure.cause if failure else None, advice, tokens)


def _lower_fraction(prediction: Prediction) -> Advice:
    move = LEVERS[UTILIZATION](prediction)
    if not isinstance(move, Move) or not prediction.scenario.shape.is_stand_in or prediction.scenario.shape.layers:
        return Advice("Stop or move what else holds the card: no setting leaves the model enough of it.")
    return Advice(f"Stop or move what else holds the card. Or, if the model still fits: {move.text}", move.flags)


def _by_the_budget(past: Reconstruction, after: Scenario, is_same: bool) -> Comeback:
    """With nothing known of the model: it started once, so it will again with no less room."""
    prediction = predict(after)
    if failure := gate_failure(prediction.likely):
        verdict = Verdict.WILL_NOT_START if gate_failure(prediction.best) else Verdict.UNCERTAIN
        return Comeback(verdict, failure.reason, GATE, _lower_fraction(replace(prediction, failure=failure)))
    settings, lost = after.settings, 0.0
    before = play(replace(after, version=past.record.version), Lean.LIKELY)
    for rank, old, new in zip(past.record.ranks, before.ranks, prediction.likely.ranks, strict=True):
        if rank.seat and rank.seat.held_bytes is not None:
            # It may have started before its neighbours did, when it found more room than there is now.
            had = (
                max(old.room, rank.seat.held_bytes - old.context - old.beside_kv)
                if _takes_what_is_free(after)
                else old.room
            )
            lost = max(lost, had - new.room)
    is_explicit = settings.explicit_kv_bytes or settings.explicit_blocks
    served = past.record.served_context
    is_ample = served and (past.reported_tokens or 0) >= _AMPLE_CONCURRENCY * served and lost <= GIB
    if is_explicit or lost <= (GIB if is_same else _NEGLIGIBLE) or is_ample:
        return Comeback(Verdict.STARTS, "It would find the memory that it asks for.")
    return Comeback(
        Verdict.UNCERTAIN,
        f"It would have about {describe_size(lost)} less for its KV cache. Whether a full request still fits cannot"
        " be told without its config or its start-up log.",
    )


def _takes_what_is_free(scenario: Scenario) -> bool:
    rules = scenario.settings.accounting
    return scenario.settings.engine != "vllm" or rules.elastic or rules.charges_other_processes


def _unless_unattributed(past: Reconstruction, comeback: Comeback) -> Comeback:
    if comeback.verdict is Verdict.STARTS and any(r.seat and not r.seat.is_attributed for r in past.record.ranks):
        reason = "It starts on an empty card, but its memory cannot be told from that of any neighbour."
        return replace(comeback, verdict=Verdict.UNCERTAIN, reason=reason)
    return comeback
