"""Divides a slowdown among its causes.

Each phase that grew is divided among the changes that can lengthen it, in proportion to their sizes. A queue grows
whenever the engine gets more work or works more slowly, so it is credited to those changes, and to a limit only if
nothing else filled it.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

from endpoints.latency.explain.detection import SLIGHT_RISE, Latency
from endpoints.latency.explain.figures import Figures
from endpoints.latency.explain.signals import Signals, clock_drop, growth
from gpulse.protocol.explanation import CauseCode, PhaseName

Weights = dict[CauseCode, float]
Key = TypeVar("Key")
_MIN_SHARE = 0.08
_SECONDARY = 0.25  # the share of a cause that is part of the mechanism, next to the cause that set it off
_FULL_KV_WEIGHT = math.log(1.6)  # with less than 60% more load, a full KV cache is the larger cause
_THRASHING_SHARE = 0.05  # with this many preemptions a request, the cache outranks the load that filled it
_MANY_REQUESTS = 20
_LONG_PROMPT_TOKENS = 2000
_TRAFFIC_CAUSES = ("queueing", "slow-replica", "unknown")


def shares_of(signals: Signals, latency: Latency | None) -> Weights:
    """Return each cause's share of the slowdown, or of the rise of `latency` alone. The largest is first.

    Users feel the wait for the first token and the rest of the response separately, so each counts by the factor by
    which it grew, and not by its seconds. Otherwise, a small change in a long decode would outweigh any TTFT.
    """
    before, during = signals.before, signals.during
    scores: Weights = defaultdict(float)
    ttft_growth = growth(max(before.ttft or 0, 0.001), during.ttft)
    if latency != "itl" and (added := added_to_ttft(before, during)):
        for phase, share in _normalized(added).items():
            _add(scores, _causes_of(phase, signals), ttft_growth * share)
    if latency == "itl":
        _add(scores, _token_time_causes(signals), 1)
    elif latency != "ttft" or not any(scores.values()):
        if signals.token_time >= math.log(SLIGHT_RISE):
            _add(scores, _token_time_causes(signals), signals.token_time)
        _add(scores, {"longer-outputs": 1}, signals.outputs)
    return _ranked(_for_odd_replicas(scores, signals, signals.peers) if signals.peers else scores, signals)


def lasting_shares_of(signals: Signals, latency: Latency | None) -> Weights:
    """Return each cause's share of the latency itself, for an endpoint with no faster past to compare with."""
    during, scores = signals.during, defaultdict[CauseCode, float](float)
    gpu_faults = _faults(signals, 1)
    seconds = {phase: time for phase, time in during.phases.items() if (phase == "decode") == (latency == "itl")}
    if latency is None and during.has_queue.any():
        seconds["queue"] = max(seconds.get("queue", 0), during.wait.mean or 0)
    for phase, time in seconds.items():
        causes: Weights = gpu_faults or {"unknown": 1}
        if phase == "queue":
            causes = _queue_causes(signals)
        elif phase == "kv_transfer":
            causes = {"kv-transfer": 1}
        elif signals.is_kv_short and not gpu_faults:
            causes = {"kv-pressure": 1}
        elif phase == "prefill" and not gpu_faults and (during.prompt.mean or 0) >= _LONG_PROMPT_TOKENS:
            causes = {"longer-prompts": 1}
        _add(scores, causes, time)
    if not any(scores.values()) and signals.is_kv_short:
        scores["kv-pressure"] = 1
    return _ranked(_for_odd_replicas(scores, signals, signals.peers) if signals.peers else scores, signals)


def is_due_to_traffic(cause: CauseCode, signals: Signals) -> bool:
    """Return whether ordinary variation of the traffic can bring this cause about."""
    if cause == "kv-pressure":
        return not signals.kv_shrinkage
    if cause in ("longer-prompts", "longer-outputs"):
        size = signals.prompt_length if cause == "longer-prompts" else signals.outputs
        return size < math.log(2.5) or signals.during.requests < _MANY_REQUESTS
    if cause == "kv-transfer":
        return not signals.has_transfer_failures and _transfer_growth(signals) < math.log(3)
    if cause == "concurrency-limit":
        return not (is_limit_lowered(signals) and (signals.comparison.restarts or signals.comparison.changes))
    return cause in _TRAFFIC_CAUSES


def added_to_ttft(before: Figures, during: Figures) -> dict[PhaseName | None, float]:
    """Return the seconds that each phase added to the mean TTFT. None stands for time that no phase accounts for."""
    added: dict[PhaseName | None, float] = {
        phase: seconds - before.phases.get(phase, 0)
        for phase, seconds in during.phases.items()
        if phase != "decode" and seconds > before.phases.get(phase, 0)
    }
    # Phases are recorded when a request ends, and omit the wait for the engine's current step, so they may fall short.
    rest = (during.ttft or 0) - (before.ttft or 0) - 3 * sum(added.values())
    return added | {None: rest + 2 * sum(added.values())} if rest > 0 else added


def is_limit_lowered(signals: Signals) -> bool:
    if (limit := signals.limit) is None:
        return False
    if limit.change:
        old, new = (figures.running or 0 for figures in (signals.before, signals.during))
        return limit.was_higher or new <= 1.5 * old or not signals.load
    # Long prompts also let fewer requests run, as they use up each step's budget of tokens.
    is_plausible = limit.has_room and not any(signals.uncached_tokens)
    return limit.was_higher and (bool(signals.comparison.restarts) or is_plausible)


def _causes_of(phase: PhaseName | None, signals: Signals) -> Weights:
    if phase == "queue" or (phase == "prefill" and signals.during.is_prefill_hidden):
        return _queue_causes(signals)
    if phase == "kv_transfer":
        slower = _transfer_growth(signals) - 1.5 * signals.prompt_length
        return _positive({"longer-prompts": signals.prompt_length, "kv-transfer": slower}) or {"kv-transfer": 1}
    if phase == "prefill":
        return _prefill_causes(signals)
    # An engine that publishes no phases may have spent the time in either of them.
    if "prefill" not in signals.during.phases:
        weights = _work(signals) | _positive({"kv-pressure": _kv_weight(signals)})
        return _with_remainder(weights, growth(signals.before.ttft, signals.during.ttft), signals)
    return _faults(signals, 1) or {"unknown": 1}


def _work(signals: Signals) -> Weights:
    """Return the changes that give the engine more to do."""
    prompts, misses = signals.uncached_tokens
    return _positive(
        {
            "queueing": signals.load,
            "longer-prompts": prompts,
            "prefix-cache-misses": misses,
            "longer-outputs": signals.outputs,
            "speculation-decay": signals.speculation,
            "kv-transfer": signals.has_transfer_failures * _FULL_KV_WEIGHT,
        }
    )


def _prefill_causes(signals: Signals) -> Weights:
    # A prompt shares each step with the other requests, so their number matters too, but less than its own length.
    direct = ("longer-prompts", "prefix-cache-misses", "kv-transfer")
    weights = {cause: size * (1 if cause in direct else 0.5) for cause, size in _work(signals).items()}
    return _with_remainder(weights, _prefill_growth(signals), signals)


def _prefill_growth(signals: Signals) -> float:
    if signals.during.is_prefill_hidden:
        return 0
    return growth(signals.before.phases.get("prefill"), signals.during.phases.get("prefill"))


def _transfer_growth(signals: Signals) -> float:
    return growth(signals.before.phases.get("kv_transfer", 0.001), signals.during.phases.get("kv_transfer"))


def _token_time_causes(signals: Signals) -> Weights:
    # Longer requests slow each step only by making the batch larger, and by putting more prefill into it.
    direct = ("queueing", "speculation-decay")
    weights = {cause: size * (1 if cause in direct else 0.5) for cause, size in _work(signals).items()}
    if (peak := signals.during.peak_running) is not None and peak < 2:  # a request that runs alone feels no load
        weights.pop("queueing", None)
    if signals.speculation and "queueing" in weights:  # its effect on each token is exact, so load gets only the rest
        weights["queueing"] = max(min(signals.load, signals.token_time - signals.speculation), 0)
    return _with_remainder(weights, signals.token_time, signals)


def _with_remainder(weights: Weights, observed: float, signals: Signals) -> Weights:
    """Add the causes of whatever part of the `observed` growth the changes in `weights` are too small to explain."""
    named = sum(weights.values())
    faults = _faults(signals, max(observed - 1.5 * named, 0.01))
    weights = weights | faults | _positive({"kv-pressure": _kv_weight(signals)})
    # Near saturation, a small change has a large effect.
    is_saturated = signals.during.has_queue.any(axis=0).mean() >= 0.1
    if not faults and sum(weights.values()) <= (min(0.2 * observed, 0.25) if is_saturated else 0.4 * observed):
        weights["unknown"] = observed - named
    return _positive(weights) or {"unknown": 1}


def _faults(signals: Signals, size: float) -> Weights:
    """Divide a loss of speed among the GPU faults and changes of settings that came with it."""
    weights: Weights = {}
    if signals.throttled_gpus:
        weights["gpu-throttled"] = max(size, *map(clock_drop, signals.throttled_gpus))
    if signals.shared_gpus:
        weights["gpu-shared"] = size
    if signals.comparison.changes:
        # A change whose effect is known is reported as that effect, which names the change.
        has_effect = signals.kv_shrinkage or signals.uncached_tokens[1] or signals.speculation
        weights["config-change"] = size * (_SECONDARY if weights or has_effect or is_limit_lowered(signals) else 1)
    return weights


def _kv_weight(signals: Signals) -> float:
    if not signals.is_kv_short:
        return 0
    if signals.kv_shrinkage:
        return _FULL_KV_WEIGHT + 2 * signals.kv_shrinkage
    if _faults(signals, 1) or max(_work(signals).values(), default=0) > max(signals.load, _FULL_KV_WEIGHT / 2):
        return _SECONDARY * _FULL_KV_WEIGHT
    # If the larger batch hardly slowed each token, the GPU could serve more, and only the cache holds it back.
    has_spare_compute = signals.during.preemptions and signals.token_time < math.log(3)
    is_thrashing = (signals.during.preemptions or 0) >= _THRASHING_SHARE * max(signals.during.requests, 1)
    return max(_FULL_KV_WEIGHT * (2 if has_spare_compute else 1), 1.5 * signals.load * is_thrashing)


def _queue_causes(signals: Signals) -> Weights:
    if is_limit_lowered(signals):
        weights: Weights = {"concurrency-limit": 1}
        return weights | {cause: _SECONDARY * share for cause, share in _normalized(_work(signals)).items()}
    weights = _work(signals) | _positive({"kv-pressure": _kv_weight(signals)})
    has_room = signals.limit is not None and signals.limit.has_room
    # A larger batch is slower per token by itself, so next to a limit it is no sign of an unknown fault.
    has_larger_batch = growth(signals.before.running, signals.during.running) >= math.log(1.5)
    for observed, causes in (
        (signals.token_time, _token_time_causes(signals)),
        (_prefill_growth(signals), _prefill_causes(signals)),
    ):
        for cause in causes.keys() - _work(signals).keys() - {"kv-pressure"}:
            is_unproven = cause == "unknown" and ((has_room and has_larger_batch) or observed < math.log(1.5))
            if observed >= math.log(SLIGHT_RISE) and not is_unproven:
                weights[cause] = max(weights.get(cause, 0), causes[cause])
    if not weights and _transfer_growth(signals) >= math.log(2):
        weights["kv-transfer"] = 1
    weights = _normalized(weights or _faults(signals, 1) or {"queueing": 1})
    if has_room:
        # More load would not have queued but for the limit. Any other cause is a problem of its own.
        load = weights.pop("queueing", 0)
        weights |= {"queueing": _SECONDARY * load * bool(signals.load), "concurrency-limit": max(load, _SECONDARY)}
    return weights


def _for_odd_replicas(scores: Weights, signals: Signals, peers: Figures) -> Weights:
    """Credit `slow-replica` with what only traffic would explain, since the other replicas had that traffic too."""
    odd: Weights = defaultdict(float)
    during = signals.during
    lengths = {"longer-prompts": (peers.prompt, during.prompt), "longer-outputs": (peers.output, during.output)}
    for cause, score in scores.items():
        is_own = not is_due_to_traffic(cause, signals)
        if cause in lengths:
            is_own = growth(*(ratio.mean for ratio in lengths[cause])) >= math.log(1.5)
        odd[cause] += score * is_own
        odd["slow-replica"] += score * (_SECONDARY if is_own else 1)
    return odd


def _ranked(scores: Weights, signals: Signals) -> Weights:
    shares = _normalized(scores) or {"slow-replica" if signals.peers else "unknown": 1}
    ranked = sorted(shares.items(), key=lambda item: (-item[1], item[0]))
    return dict(ranked[:1] + [(cause, share) for cause, share in ranked[1:] if share >= _MIN_SHARE])


def _add(scores: Weights, weights: Weights, amount: float) -> None:
    for cause, share in _normalized(weights).items():
        scores[cause] += amount * share


def _positive(weights: Weights) -> Weights:
    return {cause: weight for cause, weight in weights.items() if weight > 0}


def _normalized(weights: Mapping[Key, float]) -> dict[Key, float]:
    total = sum(weights.values())
    return {key: weight / total for key, weight in weights.items() if weight > 0}
