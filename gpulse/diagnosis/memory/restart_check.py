"""Checks whether a running engine would start again.

The restart is predicted beside the other processes that are now on its GPUs, and optionally on another vLLM release.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from pydantic import BaseModel

from gpulse.common.sizes import GIB, describe_size
from gpulse.diagnosis.accounting import parse_version, unknown_release
from gpulse.diagnosis.changes import Advice
from gpulse.diagnosis.engine_settings import is_refused
from gpulse.diagnosis.launch import UTILIZATION, Launch
from gpulse.diagnosis.memory.advice import find_fix
from gpulse.diagnosis.memory.config_errors import startup_refusal
from gpulse.diagnosis.memory.estimate import Bound
from gpulse.diagnosis.memory.evidence import ObservedLaunch
from gpulse.diagnosis.memory.fit import FitPrediction, FitVerdict, predict
from gpulse.diagnosis.memory.oom_causes import FREE_MEMORY_CHECK, free_memory_failure
from gpulse.diagnosis.memory.reconstruction import Reconstruction
from gpulse.diagnosis.memory.reported_defaults import GivenSettings, possible_defaults, without_settings
from gpulse.diagnosis.memory.setting_effects import SETTING_PROPOSERS, SettingChange
from gpulse.diagnosis.memory.shape import Layers, ModelShape
from gpulse.diagnosis.memory.sizing import Calibration, LaunchScenario, plan_rank, simulate

_NEGLIGIBLE_BYTES = 0.25 * GIB
_AMPLE_CONCURRENCY = 4
_NO_LAYERS = Layers()


@dataclass(frozen=True)
class RestartCheck:
    verdict: FitVerdict
    reason: str
    cause: str | None = None
    find_advice: Callable[[], Advice | None] = field(default=lambda: None, compare=False)
    kv_tokens: int | None = None

    @cached_property
    def advice(self) -> Advice | None:
        """Return what to change before the restart. Finding that takes many simulations, so it waits until asked."""
        return self.find_advice()


class RestartCheckOut(BaseModel):
    name: str
    endpoint: str | None
    node: str | None
    engine: str | None
    version: str | None = None
    verdict: FitVerdict
    cause: str | None = None
    reason: str
    fix: str | None = None
    change: str | None = None
    safe_utilization: float | None = None
    kv_tokens: int | None = None  # before the restart
    kv_tokens_after: int | None = None


def check_restart(
    reconstruction: Reconstruction,
    target: str | None,
    *,
    knows_settings: bool = True,
    given: GivenSettings | None = None,
) -> RestartCheck:
    """Predict a restart, or an upgrade to vLLM version `target`. `target` is ignored for other engines.

    `given` is the part of the observed settings that an upgrade is known to keep, by default the evidence's launch.
    """
    record, is_vllm = reconstruction.record, reconstruction.record.launch.engine == "vllm"
    has_version = parse_version(record.evidence.version or record.evidence.log.version) is not None
    if record.launch.engine not in ("vllm", "sglang", "tgi"):
        return RestartCheck(FitVerdict.UNCERTAIN, "Only the memory of vLLM, SGLang and TGI is modelled.")
    if not any(rank.gpu for rank in record.ranks):
        return RestartCheck(FitVerdict.UNCERTAIN, "The memory of the engine's GPUs cannot be read.")
    if is_vllm and not (has_version or target):
        return RestartCheck(
            FitVerdict.UNCERTAIN, "The version is not known, so neither is whether it checks free memory."
        )
    if not knows_settings and record.evidence.launch.has_unknown_arguments:
        return RestartCheck(
            FitVerdict.UNCERTAIN,
            "Cannot tell the memory setting: some arguments of its `launch` come from an undefined variable.",
        )
    if not knows_settings:
        return RestartCheck(FitVerdict.UNCERTAIN, "The memory setting is not known. Give the endpoint its `launch`.")
    version = target if target and is_vllm else record.version
    if reason := unknown_release(record.launch.engine, version) or unknown_release(
        record.launch.engine, record.version
    ):
        return RestartCheck(FitVerdict.UNCERTAIN, f"{reason}.")
    is_same = (has_version and parse_version(version) == parse_version(record.version)) or not is_vllm
    if is_same:
        return _predict_restart(reconstruction, version, is_same=True)
    given = given or GivenSettings(record.evidence.launch, is_complete=True)
    if refusal := _refused_flags(given.launch, record.version if has_version else None, version):
        return refusal
    defaults = possible_defaults(record.launch, record.evidence.stated_version, given)
    check = _predict_restart(reconstruction, version, defaults, is_same=False)
    if given.is_complete or not defaults:
        return check
    if_given = _predict_restart(reconstruction, version, is_same=False)
    if if_given.verdict is check.verdict:
        return check
    worse = if_given if check.verdict is FitVerdict.STARTS or if_given.verdict is FitVerdict.WILL_NOT_START else check
    names = ", ".join(f"`{name}`" if name.isupper() else f"`--{name}`" for name in sorted(defaults))
    reason = (
        f"Cannot tell whether the engine was given {names}, or only reports its release's defaults. Give the endpoint"
        f" its `launch`. In the {'first' if worse is if_given else 'second'} case: {worse.reason}"
    )
    return replace(worse, verdict=FitVerdict.UNCERTAIN, reason=reason)


def _refused_flags(launch: Launch, current: str | None, target: str | None) -> RestartCheck | None:
    """Return the failure of a launch that has flags which vLLM `target` lacks, or None."""
    refused = [
        flag
        for flag in launch.flags
        if is_refused(flag, "vllm", target) and not (current and is_refused(flag, "vllm", current))
    ]
    if not refused:
        return None
    names = ", ".join(f"`--{flag}`" for flag in refused)
    advice = Advice(f"Remove {names}, and see the release notes for any replacement. Then check again.")
    reason = f"vLLM {target} does not have {names}, and exits on a flag that it does not know."
    return RestartCheck(FitVerdict.WILL_NOT_START, reason, "invalid-argument", lambda: advice)


def _predict_restart(
    reconstruction: Reconstruction, version: str | None, defaults: frozenset[str] = frozenset(), *, is_same: bool
) -> RestartCheck:
    """Predict a launch on `version`, in which the settings named by `defaults` take that release's defaults."""
    record = reconstruction.record
    replay, prediction = reconstruction.replay, None
    if replay and (replay.calibration.is_exact or not is_same):
        prediction = predict(replay if is_same else _upgraded(replay, version, defaults))
        # A launch that starts as it was observed has also passed the checks below, which need no model.
        if prediction.failure is None and replay.launch is record.launch and not replay.shape.is_placeholder:
            return _unless_unattributed(reconstruction, _from_prediction(reconstruction, prediction))
    bare = _without_layers(record, without_settings(record.launch, defaults), version)
    if not is_same and (refusal := startup_refusal(bare)):
        return RestartCheck(FitVerdict.WILL_NOT_START, refusal.reason, refusal.cause, lambda: refusal.advice)
    if prediction and (
        (prediction.failure and prediction.failure.cause == FREE_MEMORY_CHECK)
        or free_memory_failure(simulate(bare)) is None
    ):
        return _unless_unattributed(reconstruction, _from_prediction(reconstruction, prediction))
    return _unless_unattributed(reconstruction, _by_the_budget(reconstruction, bare, is_same))


def _without_layers(record: ObservedLaunch, launch: Launch, version: str | None) -> LaunchScenario:
    """Return the launch with a model of no size, which is enough to check its settings and its budget."""
    # GPUs on other nodes are unknown, so assume that they match the first local GPU.
    first = next(rank.gpu for rank in record.ranks if rank.gpu)
    shape = (record.evidence.shape or ModelShape(_NO_LAYERS, 0, 0, 0))._replace(layers=_NO_LAYERS, is_placeholder=True)
    return LaunchScenario(shape, launch, version, [(rank.gpu or first).device for rank in record.ranks])


def _upgraded(replay: LaunchScenario, version: str | None, defaults: frozenset[str]) -> LaunchScenario:
    """Return the launch on another release.

    It uses that release's own estimates, corrected by how far the current release's estimates were from the observed
    room for the KV cache.
    """
    ranks = zip(replay.settings.parallel.positions, replay.devices, strict=False)
    last_ranks = {position.pipeline: (position, device) for position, device in ranks}
    estimated = replay.calibrated(Calibration())
    gaps = {
        stage: plan_rank(replay, *rank, Bound.LIKELY).room - plan_rank(estimated, *rank, Bound.LIKELY).room
        for stage, rank in last_ranks.items()
    }
    launch = without_settings(replay.launch, defaults)
    return LaunchScenario(replay.shape, launch, version, replay.devices, Calibration(corrections=gaps))


def _from_prediction(reconstruction: Reconstruction, prediction: FitPrediction) -> RestartCheck:
    failure = prediction.failure
    knows_tokens = reconstruction.record.tokens or not prediction.scenario.shape.is_placeholder
    reason = prediction.reason if failure or knows_tokens else "The weights and a KV cache would fit."
    if prediction.verdict is FitVerdict.STARTS:
        return RestartCheck(prediction.verdict, reason, kv_tokens=prediction.likely.tokens if knows_tokens else None)
    return RestartCheck(prediction.verdict, reason, failure.cause if failure else None, lambda: _advice(prediction))


def _advice(prediction: FitPrediction) -> Advice | None:
    failure, found = prediction.failure, find_fix(prediction)
    advice = found[0] if found else failure.advice if failure else None
    if advice is None and failure and failure.cause == FREE_MEMORY_CHECK:
        return _lower_fraction(prediction)
    return advice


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
            verdict, failure.reason, FREE_MEMORY_CHECK, lambda: _lower_fraction(replace(prediction, failure=failure))
        )
    settings, lost = after.settings, 0.0
    record = reconstruction.record
    before = prediction.likely if is_same else simulate(replace(after, launch=record.launch, version=record.version))
    for rank, old, new in zip(record.ranks, before.ranks, prediction.likely.ranks, strict=True):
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
