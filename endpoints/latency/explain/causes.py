"""Writes each cause of slowness: a summary, the evidence, and a change to make in the engine's own settings."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from endpoints.latency.explain import advice
from endpoints.latency.explain import evidence as lines
from endpoints.latency.explain.attribution import is_limit_lowered
from endpoints.latency.explain.evidence import MAX_NAMED, describe_seconds
from endpoints.latency.explain.signals import CONCURRENCY_FLAG, Signals
from gpulse.common.sizes import GIB
from gpulse.diagnosis.changes import Advice, SettingValue
from gpulse.diagnosis.engine_flags import engine_flag_name
from gpulse.protocol.explanation import CauseCode, SlownessCause

THROTTLED_FIX = (
    "Check that node's cooling, its power supplies and its power limit. Meanwhile, send the traffic to other GPUs."
)
SHARED_FIX = "Stop the other program, or move it to another GPU with `CUDA_VISIBLE_DEVICES`. `nvidia-smi` lists it."
_PREFIX_CACHE_SWITCHES = {"vllm": "--no-enable-prefix-caching", "sglang": "--disable-radix-cache"}
_DRAFT_SETTINGS = {
    "vllm": "num_speculative_tokens in --speculative-config",
    "sglang": "--speculative-num-steps",
    "tgi": "--speculate",
}


class _Text(NamedTuple):
    summary: str
    evidence: Sequence[str | None]
    fix: str


def describe(cause: CauseCode, share: float, signals: Signals) -> SlownessCause:
    text = _WRITERS[cause](signals)
    return SlownessCause(
        cause=cause,
        summary=text.summary,
        evidence=list(filter(None, text.evidence)),
        fix=text.fix,
        share_percent=round(100 * share),
    )


def _advice(
    signals: Signals, text: str, flags: Mapping[str, SettingValue] | None = None, others: Sequence[str] = ()
) -> str:
    """Add to `text` the settings, which are given by vLLM's names."""
    return advice.spell(Advice(text, flags or {}, other_settings=others), signals.comparison)


def _queueing(signals: Signals) -> _Text:
    before, during = signals.before, signals.during
    summary = "Requests arrive faster than the replicas can start them."
    fix = "Add replicas, or limit what its clients send."
    if signals.load and before.load.mean and during.load.mean:
        factor = during.load.mean / before.load.mean
        summary = f"Each replica gets {factor:.1f} times as many requests as before."
        needed = math.ceil(round(factor, 1) * during.replicas)
        fix += f" With {needed} replicas instead of {during.replicas}, each would have its former load."
        if during.replicas < before.replicas:
            summary += f" Only {during.replicas} of {before.replicas} replicas are left."
    evidence = [lines.load(signals), *lines.queue(signals), lines.running(signals), lines.itl(signals)]
    has_room = during.has_queue.any() and not signals.is_kv_short
    others = [CONCURRENCY_FLAG if signals.limit else "max-num-batched-tokens"] if has_room else []
    return _Text(summary, evidence, _advice(signals, fix, others=others))


def _concurrency_limit(signals: Signals) -> _Text:
    limit, kv_usage = signals.limit, signals.during.kv_while_queued
    assert limit is not None
    flag = (
        engine_flag_name(CONCURRENCY_FLAG, signals.comparison.engine)
        if advice.knows_flags(signals.comparison)
        else None
    )
    setting = "the engine's batch size limit" if flag is None else f"`{flag if flag.isupper() else '--' + flag}`"
    pinned_at = f"`--{flag} {limit.flag_value}`" if flag and limit.flag_value else f"{limit.running}, by {setting},"
    room = "others wait" if kv_usage is None else f"the KV cache is {kv_usage:.0%} full"
    summary = f"Running requests are pinned at {pinned_at} while {room}."
    evidence = [
        *lines.queue(signals),
        lines.figure(signals, "Most requests running at a replica", lambda figures: figures.peak_running)
        if not limit.was_higher
        else lines.compared("Most requests running at a replica", signals.before.peak_running, limit.running),
        lines.load(signals),
        None if limit.flag_value else "The limit is inferred: the number running stayed flat while requests waited.",
    ]
    value = advice.suggested_limit(limit.flag_value or limit.running, kv_usage)
    if is_limit_lowered(signals):
        evidence += [f"{limit.change}."] if limit.change else lines.changes(signals)
        summary += f" {limit.change}." if limit.change else " The limit was higher before."
        if former := re.search(rf"{flag} from (\d+) to", limit.change or ""):
            value = max(int(former[1]), value) if int(former[1]) <= (limit.flag_value or 0) else int(former[1])
    return _Text(summary, evidence, advice.spell(advice.raise_limit(value), signals.comparison))


def _longer_prompts(signals: Signals) -> _Text:
    old, new = signals.before.prompt.mean, signals.during.prompt.mean or 0
    summary = f"Prompts are long: {lines.number(new)} tokens on average."
    if signals.prompt_length and old:
        summary = f"Prompts grew from {lines.number(old)} to {lines.number(new)} tokens on average."
    fix = "Find the client that sends the long prompts and shorten them, or add replicas."
    evidence = [lines.prompt(signals), lines.phase_time(signals, "prefill"), *lines.queue(signals), lines.load(signals)]
    return _Text(summary, evidence, _advice(signals, fix, others=["max-num-batched-tokens", "tensor-parallel-size"]))


def _longer_outputs(signals: Signals) -> _Text:
    old, new = signals.before.output.mean or 0, signals.during.output.mean or 0
    evidence = [
        lines.compared("Tokens in the mean output", old, new),
        lines.phase_time(signals, "decode"),
        lines.itl(signals),
    ]
    evidence += [
        lines.figure(
            signals,
            "Share of requests that ended at their token limit",
            lambda figures: figures.steps.ratio("finished_length", "completed").mean,
            lines.percent,
        ),
        *lines.queue(signals),
    ]
    fix = (
        f"Have its clients set `max_tokens`, such as to {2 * old:.0f}, and look for a new prompt"
        " or reasoning setting. If the longer outputs are wanted, add replicas."
    )
    return _Text(f"Outputs grew from {lines.number(old)} to {lines.number(new)} tokens on average.", evidence, fix)


def _prefix_cache_misses(signals: Signals) -> _Text:
    old, new = signals.hit_rates
    evidence = [lines.compared("Share of prompt tokens found in the prefix cache", old, new, lines.percent)]
    evidence += [
        lines.phase_time(signals, "prefill"),
        lines.prompt(signals),
        *lines.queue(signals),
        *lines.changes(signals),
    ]
    fix = (
        "Look for a prompt that now begins with changing text, such as a time or a user's name, and move that text to"
        " its end. Send requests that share a prefix to the same replica."
    )
    if switch := _PREFIX_CACHE_SWITCHES.get(signals.comparison.engine or "vllm"):
        fix += f" Check that `{switch}` is not set."
    if signals.comparison.restarts:
        fix += " A restart empties the cache, which then fills again by itself."
    return _Text(f"The prefix cache's hit rate fell from {old:.0%} to {new:.0%}.", evidence, fix)


def _kv_pressure(signals: Signals) -> _Text:
    during = signals.during
    effect = "running requests are preempted" if during.preemptions else "requests wait for room in it"
    evidence = [
        lines.figure(signals, "Peak KV cache use", lambda figures: figures.peak_kv_usage, lines.percent),
        lines.figure(signals, "Preemptions", lambda figures: figures.preemptions),
        lines.running(signals),
        *lines.queue(signals),
    ]
    fix = advice.LARGER_KV_CACHE.text
    if signals.kv_shrinkage:
        evidence += [f"A request takes {math.exp(signals.kv_shrinkage):.1f} times its former share of the cache."]
        evidence += lines.changes(signals)
        fix = f"Undo what made the KV cache smaller. {fix}" if lines.changes(signals) else fix
    flags = {}
    if during.preemptions and (during.running or 0) >= 2:
        fix += " Admitting fewer requests at once stops the preemptions."
        flags = {CONCURRENCY_FLAG: int(0.8 * (during.running or 0))}
    return _Text(
        f"The KV cache is full, so {effect}.",
        evidence,
        _advice(signals, fix, flags, advice.LARGER_KV_CACHE.other_settings),
    )


def _speculation_decay(signals: Signals) -> _Text:
    old, new = signals.before.acceptance or 0, signals.during.acceptance or 0
    evidence = [
        lines.compared("Share of draft tokens accepted", old, new, lines.percent),
        lines.figure(signals, "Time per output token", lambda figures: figures.tpot or figures.itl, describe_seconds),
        *lines.queue(signals),
        *lines.changes(signals),
    ]
    setting = _DRAFT_SETTINGS.get(signals.comparison.engine or "vllm", "the number of draft tokens")
    fix = f"Restart one replica. If its acceptance rate stays low, the traffic suits the draft less: lower {setting}."
    return _Text(f"The acceptance rate of speculative decoding fell from {old:.0%} to {new:.0%}.", evidence, fix)


def _kv_transfer(signals: Signals) -> _Text:
    failures = lines.figure(signals, "Failed transfers", lambda figures: figures.transfer_failures)
    what = "are failing" if signals.has_transfer_failures else "are slow"
    fix = (
        "Check the network between the prefill and decode nodes: that the InfiniBand or RoCE ports are up, and that"
        " UCX has not fallen back to TCP (`UCX_TLS`, `UCX_NET_DEVICES`)."
    )
    evidence = [lines.phase_time(signals, "kv_transfer"), failures, lines.prompt(signals), *lines.changes(signals)]
    return _Text(f"Transfers of the KV cache between replicas {what}.", evidence, fix)


def _slow_replica(signals: Signals) -> _Text:
    during, peers = signals.during, signals.peers
    assert peers is not None
    names = lines.listed([replica.name for replica in signals.replicas])
    gpus = lines.listed([gpu.label for replica in signals.replicas for gpu in replica.gpus])
    evidence = [
        f"{name}: {show(own)} there, against {show(theirs)} at the other replicas."
        for name, own, theirs, show in (
            ("Mean TTFT", during.ttft, peers.ttft, describe_seconds),
            ("Mean ITL", during.itl, peers.itl, describe_seconds),
            ("Mean end-to-end latency", during.e2e, peers.e2e, describe_seconds),
            ("Requests a second", during.load.mean, peers.load.mean, lines.number),
        )
        if own is not None and theirs is not None
    ]
    fix = f"Take {names} out of the load balancer, and restart it. If it stays slow, check its GPUs and its node."
    if (during.load.mean or 0) >= 1.5 * (peers.load.mean or math.inf):
        fix = f"Spread the requests evenly: {names} gets more than its share. Check for sticky sessions or connections."
    return _Text(f"{names} is slower than the other replicas.", [*evidence, gpus and f"It runs on {gpus}."], fix)


def _gpu_throttled(signals: Signals) -> _Text:
    evidence: list[str | None] = []
    for gpu in signals.throttled_gpus[:MAX_NAMED]:
        evidence += [
            lines.gpu_reading(gpu, "sm_clock_mhz", "SM clock", "MHz"),
            lines.gpu_reading(gpu, "temperature_celsius", "temperature", "°C"),
            lines.gpu_reading(gpu, "power_watts", "power", "W"),
            f"{gpu.label} now reports {', '.join(gpu.throttle_reasons)}." if gpu.throttle_reasons else None,
        ]
    summary = f"Throttling slows {lines.listed([gpu.label for gpu in signals.throttled_gpus])}."
    return _Text(summary, [*evidence, lines.itl(signals), *lines.queue(signals)], THROTTLED_FIX)


def _gpu_shared(signals: Signals) -> _Text:
    evidence: list[str | None] = []
    for gpu in signals.shared_gpus[:MAX_NAMED]:
        evidence += [
            f"{gpu.label} now also runs {lines.listed(gpu.neighbours)}." if gpu.neighbours else None,
            lines.compared(
                f"{gpu.label}, other programs", gpu.before.other_processes, gpu.during.other_processes or None
            ),
            lines.gpu_reading(gpu, "memory_used_bytes", "memory in use", "GiB", GIB),
        ]
    summary = f"Another program uses {lines.listed([gpu.label for gpu in signals.shared_gpus])}."
    return _Text(summary, [*evidence, lines.itl(signals), *lines.queue(signals)], SHARED_FIX)


def _config_change(signals: Signals) -> _Text:
    change = signals.comparison.changes[-1]
    evidence = [
        *lines.changes(signals),
        lines.phase_time(signals, "prefill"),
        lines.itl(signals),
        *lines.queue(signals),
        lines.load(signals),
    ]
    return _Text(
        f"It became slower after a change. {change}.",
        evidence,
        "Undo that change, on one replica first if there are several.",
    )


def _unknown(signals: Signals) -> _Text:
    during = signals.during
    gpus = [gpu for replica in signals.replicas for gpu in replica.gpus]
    evidence = [lines.figure(signals, "Mean TTFT", lambda figures: figures.ttft, describe_seconds)]
    evidence += [
        lines.phase_time(signals, "prefill"),
        lines.itl(signals),
        *lines.queue(signals),
        lines.load(signals),
        lines.prompt(signals),
    ]
    evidence += lines.changes(signals)
    evidence += [f"{gpu.label} now also runs {lines.listed(gpu.neighbours)}." for gpu in gpus if gpu.neighbours][
        :MAX_NAMED
    ]
    fix = "Read the engine's log for that time, and check its node's CPU, its GPUs and the network."
    if not gpus:
        fix += " With an agent on its node, gpulse would see throttling, other programs on a GPU, and changed flags."
    if signals.before.requests or not during.phases:
        return _Text("Nothing that gpulse can see explains the slowdown.", evidence, fix)
    fix = advice.spell(advice.FASTER_REPLICA, signals.comparison)
    return _Text("No fault shows: this may be the model's own speed.", evidence, fix)


_WRITERS: dict[CauseCode, Callable[[Signals], _Text]] = {
    "queueing": _queueing,
    "concurrency-limit": _concurrency_limit,
    "longer-prompts": _longer_prompts,
    "longer-outputs": _longer_outputs,
    "prefix-cache-misses": _prefix_cache_misses,
    "kv-pressure": _kv_pressure,
    "speculation-decay": _speculation_decay,
    "kv-transfer": _kv_transfer,
    "slow-replica": _slow_replica,
    "gpu-throttled": _gpu_throttled,
    "gpu-shared": _gpu_shared,
    "config-change": _config_change,
    "unknown": _unknown,
}
