"""Reasons not to take a result at its word."""

import math
from collections.abc import Iterator
from statistics import fmean

from gpulse.bench.load import Batch
from gpulse.bench.plan import Plan
from gpulse.bench.request_record import RequestRecord
from gpulse.bench.result import Result

_BUSY_CPU_PERCENT = 90
_LATE_MS = 10
_STALL_MS = 250
_LENGTH_TOLERANCE = 0.05
_CACHED_SHARE = 0.2


def client_bottleneck(result: Result, batch: Batch) -> str | None:
    lag_ms = (result.client_lag.mean_ms if result.client_lag else None) or 0
    if any(exchange.is_out_of_sockets for exchange in batch.exchanges):
        return "it ran out of sockets. Raise `ulimit -n`, or limit the concurrency"
    if (result.client_cpu_percent or 0) >= _BUSY_CPU_PERCENT and result.duration_seconds >= 0.5:
        return f"it used {result.client_cpu_percent:.0f}% of its one core. Share the load between processes or machines"
    if lag_ms > _LATE_MS:
        return f"its event loop ran {lag_ms:.0f} ms late on average. Use a quieter or faster machine"
    return None


def result_warnings(result: Result, batch: Batch, plan: Plan) -> Iterator[str]:
    good = [exchange for exchange in batch.exchanges if exchange.succeeded]
    if result.partial:
        yield (
            f"Partial: stopped after {batch.completed + batch.failed} of {batch.total} requests. The {batch.in_flight}"
            " in flight are left out, so latency and throughput may both read low."
        )
    if cause := client_bottleneck(result, batch):
        yield f"The client was the bottleneck, so the server may be faster than this shows: {cause}."
    elif (stall_ms := 1000 * max(batch.lags_seconds, default=0)) > _STALL_MS:
        yield f"The client stalled for {stall_ms:.0f} ms, which may be in the highest percentiles."
    if good:
        yield from _wait_warnings(good, plan)
        yield from _token_count_warnings(good, plan)
        yield from _sample_size_warnings(result, plan)


def _wait_warnings(good: list[RequestRecord], plan: Plan) -> Iterator[str]:
    noticeable_ms = max(_LATE_MS, 100 * fmean(exchange.ttft_seconds for exchange in good))
    slot_ms = 1000 * fmean(exchange.began_at - exchange.due_at for exchange in good)
    if plan.max_concurrency and (plan.request_rate or plan.ramp_up) and slot_ms > noticeable_ms:
        yield (
            f"Requests waited {slot_ms:.0f} ms on average in the client for one of {plan.max_concurrency} slots, so"
            " they were not sent at the rate asked for. Latencies leave that wait out."
        )
    if (connect_ms := 1000 * fmean(exchange.sent_at - exchange.began_at for exchange in good)) > noticeable_ms:
        yield f"Connecting took {connect_ms:.0f} ms a request on average. That is client-side waiting, not TTFT."


def _token_count_warnings(good: list[RequestRecord], plan: Plan) -> Iterator[str]:
    if uncounted := sum(not (one.prompt_tokens and (one.completion_tokens or plan.is_embedding)) for one in good):
        yield (
            f"The server gave no usage for {uncounted} of {len(good)} answers. Their prompt tokens are estimates, and"
            " their chunks were counted as output tokens, which is too few if a chunk holds several."
        )
    if textless := sum(exchange.is_textless for exchange in good):
        yield f"{textless} answers had tokens but no text, and were timed at their last chunk."
    asked, got = fmean(one.asked_output_tokens for one in good), fmean(one.output_tokens for one in good)
    if plan.ignore_eos and not (plan.is_embedding or uncounted) and abs(got - asked) > _LENGTH_TOLERANCE * asked:
        yield f"Answers had {got:.0f} tokens on average, not {asked:.0f}: the server may not honour ignore_eos."
    cached, prompt = fmean(one.cached_tokens or 0 for one in good), fmean(one.input_tokens for one in good)
    if cached - plan.prefix_len > max(_CACHED_SHARE * prompt, 64):  # a chat template is always cached
        yield f"The server took {100 * cached / prompt:.0f}% of the prompt tokens from its prefix cache."


def prompt_length_warnings(batch: Batch) -> Iterator[str]:
    """For random prompts, whose length was calibrated."""
    if counted := [exchange for exchange in batch.exchanges if exchange.succeeded and exchange.prompt_tokens]:
        meant, got = fmean(one.asked_input_tokens for one in counted), fmean(one.input_tokens for one in counted)
        if abs(got - meant) > max(_LENGTH_TOLERANCE * meant, 2):
            yield f"The server counted {got:.0f} tokens in a prompt on average, not {meant:.0f}. It may cut long ones."


def _sample_size_warnings(result: Result, plan: Plan) -> Iterator[str]:
    """Below this, no request lies beyond the percentile, and it is little more than the extreme."""
    for percentile in plan.percentiles:
        beyond = min(percentile, 100 - percentile)
        if beyond > 1e-6 and result.completed < (needed := math.ceil(round(100 / beyond, 6))):
            yield f"The sample is too small for P{percentile:g}: {result.completed} requests, where it needs {needed}."
