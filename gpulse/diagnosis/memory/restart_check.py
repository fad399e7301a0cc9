"""Checks whether a running engine would start again.

The restart is predicted beside the other processes that are now on its GPUs, and optionally on another vLLM release.
"""

from dataclasses import dataclass, replace

from gpulse.common.sizes import GIB, describe_size
from gpulse.diagnosis.accounting import parse_version
from gpulse.diagnosis.changes import Advice
from gpulse.diagnosis.launch import UTILIZATION
from gpulse.diagnosis.memory.advice import find_fix
from gpulse.diagnosis.memory.config_errors import startup_refusal
from gpulse.diagnosis.memory.estimate import Bound
from gpulse.diagnosis.memory.fit import FitPrediction, FitVerdict, predict
from gpulse.diagnosis.memory.oom_causes import FREE_MEMORY_CHECK, free_memory_failure
from gpulse.diagnosis.memory.reconstruction import Reconstruction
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


def check_restart(reconstruction: Reconstruction, target: str | None, *, knows_settings: bool = True) -> RestartCheck:
    """Predict a restart, or an upgrade to vLLM version `target`. `target` is ignored for other engines."""
    record, is_vllm = reconstruction.record, reconstruction.record.launch.engine == "vllm"
    gpus = [rank.gpu for rank in record.ranks if rank.gpu]
    has_version = parse_version(record.evidence.version or record.evidence.log.version) is not None
    if not gpus:
        return RestartCheck(FitVerdict.UNCERTAIN, "The memory of the engine's GPUs cannot be read.")
    if is_vllm and not (has_version or target):
        return RestartCheck(
            FitVerdict.UNCERTAIN, "The version is not known, so neither is whether it checks free memory."
        )
    if not knows_settings:
        return RestartCheck(FitVerdict.UNCERTAIN, "The memory setting is not known. Give the endpoint its `launch`.")
    version = target if target and is_vllm else record.version
    is_same = (has_version and parse_version(version) == parse_version(record.version)) or not is_vllm

    # GPUs on other nodes are unknown, so assume that they match the first local GPU.
    devices = [(rank.gpu or gpus[0]).device for rank in record.ranks]
    shape = record.evidence.shape or ModelShape((), 0, 0, 0)
    bare = LaunchScenario(replace(shape, layers=(), is_placeholder=True), record.launch, version, devices)
    if not is_same and (failure := startup_refusal(bare)):
        return RestartCheck(FitVerdict.WILL_NOT_START, failure.reason, failure.cause, failure.advice)
    if reconstruction.replay and (reconstruction.replay.calibration.is_exact or not is_same):
        calibration = replace(reconstruction.replay.calibration, is_exact=is_same)
        # Use the new release's own estimates, corrected by how far the current release's estimates were from the
        # observed room for the KV cache.
        if not is_same:
            before = simulate(reconstruction.replay).ranks
            plain = simulate(
                replace(reconstruction.replay, calibration=replace(calibration, scales={}, corrections={}))
            ).ranks
            gaps = {old.position.pipeline: old.room - new.room for old, new in zip(before, plain, strict=True)}
            calibration = replace(calibration, scales={}, corrections=gaps)
        prediction = predict(replace(reconstruction.replay, version=version, calibration=calibration))
        if free_memory_failure(simulate(bare)) is None or (
            prediction.failure and prediction.failure.cause == FREE_MEMORY_CHECK
        ):
            return _unless_unattributed(reconstruction, _from_prediction(reconstruction, prediction))
    return _unless_unattributed(reconstruction, _by_the_budget(reconstruction, bare, is_same))


def _from_prediction(reconstruction: Reconstruction, prediction: FitPrediction) -> RestartCheck:
    failure, found = prediction.failure, find_fix(prediction)
    advice = found[0] if found else failure.advice if failure else None
    if advice is None and failure and failure.cause == FREE_MEMORY_CHECK:
        advice = _lower_fraction(prediction)
    knows_tokens = reconstruction.record.tokens or not prediction.scenario.shape.is_placeholder
    tokens = prediction.likely.tokens if knows_tokens and prediction.verdict is FitVerdict.STARTS else None
    reason = prediction.reason if failure or knows_tokens else "The weights and a KV cache would fit."
    return RestartCheck(prediction.verdict, reason, failure.cause if failure else None, advice, tokens)


def _lower_fraction(prediction: FitPrediction) -> Advice:
    change = SETTING_PROPOSERS[UTILIZATION](prediction)
    if (
        not isinstance(change, SettingChange)
        or not prediction.scenario.shape.is_placeholder
        or prediction.scenario.shape.layers
    ):
        return Advice("Stop or move what else holds the GPU: no setting leaves the model enough of it.")
    return Advice(f"Stop or move what else holds the GPU. Or, if the model still fits: {change.text}", change.flags)


def _by_the_budget(reconstruction: Reconstruction, after: LaunchScenario, is_same: bool) -> RestartCheck:
    """Predict the restart from the memory budget alone, without knowing the model's layers.

    The engine started once, so it starts again if it has as much room for its KV cache as it had then.
    """
    prediction = predict(after)
    if failure := free_memory_failure(prediction.likely):
        verdict = FitVerdict.WILL_NOT_START if free_memory_failure(prediction.best) else FitVerdict.UNCERTAIN
        return RestartCheck(
            verdict, failure.reason, FREE_MEMORY_CHECK, _lower_fraction(replace(prediction, failure=failure))
        )
    settings, lost = after.settings, 0.0
    before = simulate(replace(after, version=reconstruction.record.version), Bound.LIKELY)
    for rank, old, new in zip(reconstruction.record.ranks, before.ranks, prediction.likely.ranks, strict=True):
        if rank.gpu and rank.gpu.held_bytes is not None:
            # The engine may have started before the other processes on its GPU, and so found more free memory than
            # there is now.
            had = (
                max(old.room, rank.gpu.held_bytes - old.context - old.non_kv_bytes)
                if _takes_what_is_free(after)
                else old.room
            )
            lost = max(lost, had - new.room)
    is_explicit = settings.explicit_kv_bytes or settings.explicit_blocks
    served = reconstruction.record.served_context
    is_ample = served and (reconstruction.reported_tokens or 0) >= _AMPLE_CONCURRENCY * served and lost <= GIB
    if is_explicit or lost <= (GIB if is_same else _NEGLIGIBLE_BYTES) or is_ample:
        return RestartCheck(FitVerdict.STARTS, "The engine would find the memory that it asks for.")
    return RestartCheck(
        FitVerdict.UNCERTAIN,
        f"The engine would have about {describe_size(lost)} less for its KV cache. Whether a full request still fits"
        " cannot be told without its config or its start-up log.",
    )


def _takes_what_is_free(scenario: LaunchScenario) -> bool:
    accounting = scenario.settings.accounting
    return scenario.settings.engine != "vllm" or accounting.elastic or accounting.charges_other_processes


def _unless_unattributed(reconstruction: Reconstruction, restart: RestartCheck) -> RestartCheck:
    """Downgrade "starts" to "uncertain" if the engine's memory cannot be told from other processes'."""
    if restart.verdict is FitVerdict.STARTS and any(
        r.gpu and not r.gpu.is_attributed for r in reconstruction.record.ranks
    ):
        reason = "The engine starts on an empty GPU, but its memory cannot be told from that of other processes."
        return replace(restart, verdict=FitVerdict.UNCERTAIN, reason=reason)
    return restart
