"""Ranks the levers by what each would free, and finds a set of them with which a launch starts."""

import re
from dataclasses import dataclass

from gpulse.common.sizes import GIB
from gpulse.diagnosis.changes import Advice, Value
from gpulse.diagnosis.engine_flags import own_name
from gpulse.diagnosis.launch import UTILIZATION
from gpulse.diagnosis.memory.failures import GATE, WARM_UP, WEIGHTS
from gpulse.diagnosis.memory.fit import Prediction, Verdict, doubts_of, predict
from gpulse.diagnosis.memory.refusals import refusal
from gpulse.diagnosis.memory.setting_effects import LEVERS, MOVE_WEIGHTS, NEED_THE_CONFIG, Move, load_of, spare_bytes

_WORTHWHILE = 0.1 * GIB
_SHORTEST_USEFUL_CONTEXT = 4096
_MOST_STEPS = 10


@dataclass(frozen=True)
class Option:
    lever: str
    text: str
    move: Move | None = None  # None where it will not help
    freed_bytes: float = 0  # on the tightest card, at the same load; negative for a smaller budget that starts
    result: Prediction | None = None


def options(prediction: Prediction) -> list[Option]:
    """Those that help, the most freeing first, and then those that do not."""
    if refusal(prediction.scenario) or not prediction.scenario.shape.layers:
        return []
    return sorted(_in_order_of_cost(prediction), key=lambda o: (o.move is None, o.freed_bytes >= 0, -o.freed_bytes))


def _in_order_of_cost(prediction: Prediction) -> list[Option]:
    if prediction.failure and prediction.failure.cause == GATE:
        others = Option("every-other", "The start-up check looks only at the memory fraction and at what is free.")
        return [_try(UTILIZATION, prediction), others]
    is_stand_in = prediction.scenario.shape.is_stand_in
    return [_try(name, prediction) for name in LEVERS if not (is_stand_in and name in NEED_THE_CONFIG)]


def _try(name: str, before: Prediction) -> Option:
    cause = before.failure.cause if before.failure else None
    if cause == WEIGHTS and name not in MOVE_WEIGHTS:
        return Option(name, "The weights alone do not fit, and this does not shrink them.")
    move = LEVERS[name](before)
    if isinstance(move, str):
        return Option(name, move)
    if not all(own_name(flag, before.scenario.launch.engine) for flag in move.flags):
        return Option(name, "This engine has no such setting.")
    after = predict(move.applied_to(before.scenario))
    if failure := refusal(after.scenario):
        return Option(name, failure.reason)
    requests, length = load_of(before.likely)
    # A shorter context is a lighter load only if the longer one did not fit.
    shorter = after.scenario.settings.context if requests == 1 else length
    freed = spare_bytes(after.likely, requests, shorter) - spare_bytes(before.likely, requests, length)
    mends = cause and (after.failure is None or (cause in (GATE, WARM_UP) and after.failure.cause != cause))
    if freed < _WORTHWHILE and not mends:
        return Option(name, move.if_useless)
    return Option(name, move.text, move, freed, after)


def remedy(prediction: Prediction) -> tuple[Advice, Prediction] | None:
    """Settings with which it starts on the same cards, and how it then fares. The least costly that were found."""
    texts: dict[str, str] = {}
    flags: dict[str, Value] = {}
    environment: dict[str, str] = {}
    for _ in range(_MOST_STEPS):
        if prediction.verdict is Verdict.STARTS:
            return (Advice(" ".join(texts.values()), flags, environment), prediction) if texts else None
        step = _next_step(prediction)
        if step is None:
            return None
        name, advice = step
        texts[name] = _without_its_start(advice.text) if name in texts else advice.text
        flags |= advice.flags
        environment |= advice.environment
        prediction = predict(prediction.scenario.changed(advice.flags, advice.environment))
    return None


def _without_its_start(text: str) -> str:
    """A lever's second move starts from a value that the operator never had."""
    return re.sub(r"^(?:Raise|Lower)", "Set", re.sub(r" (?:from|instead of) [\d,./]*\d", "", text))


def _next_step(prediction: Prediction) -> tuple[str, Advice] | None:
    if failure := refusal(prediction.scenario):
        advice = failure.advice
        return (failure.cause, advice) if advice and (advice.flags or advice.environment) else None
    if doubts_of(prediction.scenario) or not prediction.scenario.shape.layers:
        return None
    usable = [
        (option.lever, option.move, option.result)
        for option in _in_order_of_cost(prediction)
        if option.move and option.result and option.move.scenario is None
    ]
    # A context too short to be of use, or cut mostly for the estimates' margin, is the last resort.
    likely = prediction.likely
    shortest = min(likely.context, max(_SHORTEST_USEFUL_CONTEXT, likely.longest_context // 2))
    sound = [item for item in usable if item[2].likely.context >= shortest]
    enough = [item for item in sound if item[2].verdict is Verdict.STARTS]
    for name, move, _ in enough or sound or usable:
        return name, Advice(move.text, move.flags, move.environment)
    return None
