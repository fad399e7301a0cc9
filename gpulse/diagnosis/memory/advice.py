"""Ranks the levers by what each would free, and finds a set of them with which a launch starts."""

import re
from dataclasses import dataclass

from gpulse.common.sizes import GIB
from gpulse.diagnosis.changes import Advice, SettingValue
from gpulse.diagnosis.engine_flags import engine_flag_name
from gpulse.diagnosis.launch import UTILIZATION
from gpulse.diagnosis.memory.failures import FREE_MEMORY_CHECK, WARM_UP_OOM, WEIGHTS_OOM
from gpulse.diagnosis.memory.fit import FitPrediction, FitVerdict, predict, uncertainties_of
from gpulse.diagnosis.memory.refusals import startup_refusal
from gpulse.diagnosis.memory.setting_effects import (
    SETTING_PROPOSERS,
    SETTINGS_NEEDING_CONFIG,
    WEIGHT_REDUCING_SETTINGS,
    SettingChange,
    load_of,
    spare_bytes,
)

_MIN_WORTHWHILE_BYTES = 0.1 * GIB
_MIN_USEFUL_CONTEXT = 4096
_MAX_STEPS = 10


@dataclass(frozen=True)
class SettingOption:
    lever: str
    text: str
    move: SettingChange | None = None  # None where it will not help
    freed_bytes: float = 0  # on the tightest card, at the same load; negative for a smaller budget that starts
    result: FitPrediction | None = None


def rank_options(prediction: FitPrediction) -> list[SettingOption]:
    """Those that help, the most freeing first, and then those that do not."""
    if startup_refusal(prediction.scenario) or not prediction.scenario.shape.layers:
        return []
    return sorted(_in_order_of_cost(prediction), key=lambda o: (o.move is None, o.freed_bytes >= 0, -o.freed_bytes))


def _in_order_of_cost(prediction: FitPrediction) -> list[SettingOption]:
    if prediction.failure and prediction.failure.cause == FREE_MEMORY_CHECK:
        others = SettingOption(
            "every-other", "The start-up check looks only at the memory fraction and at what is free."
        )
        return [_try_setting(UTILIZATION, prediction), others]
    is_placeholder = prediction.scenario.shape.is_placeholder
    return [
        _try_setting(name, prediction)
        for name in SETTING_PROPOSERS
        if not (is_placeholder and name in SETTINGS_NEEDING_CONFIG)
    ]


def _try_setting(name: str, before: FitPrediction) -> SettingOption:
    cause = before.failure.cause if before.failure else None
    if cause == WEIGHTS_OOM and name not in WEIGHT_REDUCING_SETTINGS:
        return SettingOption(name, "The weights alone do not fit, and this does not shrink them.")
    move = SETTING_PROPOSERS[name](before)
    if isinstance(move, str):
        return SettingOption(name, move)
    if not all(engine_flag_name(flag, before.scenario.launch.engine) for flag in move.flags):
        return SettingOption(name, "This engine has no such setting.")
    after = predict(move.applied_to(before.scenario))
    if failure := startup_refusal(after.scenario):
        return SettingOption(name, failure.reason)
    requests, length = load_of(before.likely)
    # A shorter context is a lighter load only if the longer one did not fit.
    shorter = after.scenario.settings.context if requests == 1 else length
    freed = spare_bytes(after.likely, requests, shorter) - spare_bytes(before.likely, requests, length)
    mends = cause and (
        after.failure is None or (cause in (FREE_MEMORY_CHECK, WARM_UP_OOM) and after.failure.cause != cause)
    )
    if freed < _MIN_WORTHWHILE_BYTES and not mends:
        return SettingOption(name, move.no_effect_text)
    return SettingOption(name, move.text, move, freed, after)


def find_fix(prediction: FitPrediction) -> tuple[Advice, FitPrediction] | None:
    """Settings with which it starts on the same cards, and how it then fares. The least costly that were found."""
    texts: dict[str, str] = {}
    flags: dict[str, SettingValue] = {}
    environment: dict[str, str] = {}
    for _ in range(_MAX_STEPS):
        if prediction.verdict is FitVerdict.STARTS:
            return (Advice(" ".join(texts.values()), flags, environment), prediction) if texts else None
        step = _next_step(prediction)
        if step is None:
            return None
        name, advice = step
        texts[name] = _without_previous_value(advice.text) if name in texts else advice.text
        flags |= advice.flags
        environment |= advice.environment
        prediction = predict(prediction.scenario.changed(advice.flags, advice.environment))
    return None


def _without_previous_value(text: str) -> str:
    """A lever's second move starts from a value that the operator never had."""
    return re.sub(r"^(?:Raise|Lower)", "Set", re.sub(r" (?:from|instead of) [\d,./]*\d", "", text))


def _next_step(prediction: FitPrediction) -> tuple[str, Advice] | None:
    if failure := startup_refusal(prediction.scenario):
        advice = failure.advice
        return (failure.cause, advice) if advice and (advice.flags or advice.environment) else None
    if uncertainties_of(prediction.scenario) or not prediction.scenario.shape.layers:
        return None
    usable = [
        (option.lever, option.move, option.result)
        for option in _in_order_of_cost(prediction)
        if option.move and option.result and option.move.scenario is None
    ]
    # A context too short to be of use, or cut mostly for the estimates' margin, is the last resort.
    likely = prediction.likely
    shortest = min(likely.context, max(_MIN_USEFUL_CONTEXT, likely.longest_context // 2))
    sound = [item for item in usable if item[2].likely.context >= shortest]
    enough = [item for item in sound if item[2].verdict is FitVerdict.STARTS]
    for name, move, _ in enough or sound or usable:
        return name, Advice(move.text, move.flags, move.environment)
    return None
