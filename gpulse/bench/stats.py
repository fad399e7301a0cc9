"""A batch's figures, by the definitions of `vllm bench serve`."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpulse.bench.load import Batch
from gpulse.bench.plan import Metric, Plan
from gpulse.bench.request_record import RequestRecord
from gpulse.bench.result import ErrorCount, LatencyStats, SecondStats

_MAX_ERRORS = 10


def percentile_name(percentile: float) -> str:
    return f"{percentile + 0:.6f}".rstrip("0").rstrip(".")


def latency_stats(seconds: ArrayLike, percentiles: Sequence[float]) -> LatencyStats | None:
    values = np.asarray(seconds) * 1000
    if not values.size:
        return None
    middle, *rest = np.percentile(values, [50, *percentiles])
    named = dict(zip(map(percentile_name, percentiles), rest, strict=True))
    return LatencyStats(
        mean_ms=values.mean(), median_ms=middle, std_ms=values.std(), percentiles_ms=named, samples=values.size
    )


def result_fields(batch: Batch, plan: Plan) -> dict[str, Any]:
    """Fields of `Result`."""
    good = [exchange for exchange in batch.exchanges if exchange.succeeded]
    seconds = max(batch.seconds, 1e-6)
    input_tokens = sum(exchange.input_tokens for exchange in good)
    output_tokens = 0 if plan.is_embedding else sum(exchange.output_tokens for exchange in good)
    has_usage = all(one.prompt_tokens and (one.completion_tokens or plan.is_embedding) for one in good)
    series = _series(batch, plan)
    return {
        "duration_seconds": seconds,
        "completed": len(good),
        "failed": batch.failed,
        "unfinished": batch.in_flight,
        "total_input_tokens": input_tokens,
        "token_basis": None if not good else "usage" if has_usage else "chunks",
        "request_throughput": len(good) / seconds,
        "request_goodput": sum(one.meets(plan.goodput) for one in good) / seconds if plan.goodput else None,
        "total_token_throughput": (input_tokens + output_tokens) / seconds,
        "peak_in_flight": max(second.in_flight for second in series),
        "latencies": _latencies(good, plan),
        "client_wait": latency_stats([exchange.wait_seconds for exchange in good], plan.percentiles),
        "client_lag": latency_stats(batch.lags_seconds, [99, 100]),
        "client_cpu_percent": 100 * batch.cpu_seconds / seconds,
        "errors": _most_common_errors(batch.exchanges),
        "series": series,
    } | (
        {}
        if plan.is_embedding
        else {"total_output_tokens": output_tokens, "output_throughput": output_tokens / seconds, **_peaks(good)}
    )


def _latencies(good: list[RequestRecord], plan: Plan) -> dict[Metric, LatencyStats]:
    samples: dict[Metric, ArrayLike] = {}
    if good and not plan.is_embedding:
        samples["ttft"] = [exchange.ttft_seconds for exchange in good]
        samples["tpot"] = [exchange.tpot_seconds for exchange in good if exchange.output_tokens > 1]
        samples["itl"] = np.concatenate([np.diff(exchange.chunk_times) for exchange in good])
    samples["e2el"] = [exchange.e2el_seconds for exchange in good]
    return {metric: found for metric, values in samples.items() if (found := latency_stats(values, plan.percentiles))}


def _seconds_of(exchange: RequestRecord, start: float) -> NDArray[np.int64]:
    return np.asarray(np.subtract(exchange.chunk_times, start), dtype=np.int64)


def _peaks(good: list[RequestRecord]) -> dict[str, int]:
    """vLLM counts chunks here, and every request that was active in any part of a second."""
    start = min((exchange.sent_at for exchange in good), default=0)
    length = int(max((exchange.chunk_times[-1] for exchange in good), default=0) - start) + 1
    chunks, active = np.zeros(length), np.zeros(length)
    for exchange in good:
        np.add.at(chunks, _seconds_of(exchange, start), 1)
        active[int(exchange.sent_at - start) : int(exchange.chunk_times[-1] - start) + 1] += 1
    return {"max_output_tokens_per_s": int(chunks.max()), "max_concurrent_requests": int(active.max())}


def _series(batch: Batch, plan: Plan) -> list[SecondStats]:
    tokens = np.zeros(int(batch.seconds) + 1)
    ttfts_ms: dict[int, list[float]] = defaultdict(list)
    for exchange in batch.exchanges:
        if exchange.chunk_times and not plan.is_embedding:
            seconds = _seconds_of(exchange, batch.start)
            np.add.at(tokens, seconds, exchange.output_tokens / len(seconds))
            ttfts_ms[int(seconds[0])].append(1000 * max(exchange.ttft_seconds, 0))
    failed = Counter(int(exchange.ended_at - batch.start) for exchange in batch.exchanges if exchange.error)
    return [
        SecondStats(
            output_tokens=round(tokens[second], 2),
            in_flight=in_flight,
            ttft_ms=round(median(ttfts_ms[second]), 2) if second in ttfts_ms else None,
            failed=failed[second],
        )
        for second, in_flight in enumerate(_peak_in_flight(batch, len(tokens)))
    ]


def _peak_in_flight(batch: Batch, length: int) -> list[int]:
    changes: dict[int, list[tuple[float, int]]] = defaultdict(list)
    for exchange in batch.exchanges:
        for moment, change in ((exchange.began_at, 1), (exchange.ended_at, -1)):
            changes[int(moment - batch.start)].append((moment, change))
    peaks, now = [], 0
    for second in range(length):
        peak = now
        for _, change in sorted(changes[second]):
            now += change
            peak = max(peak, now)
        peaks.append(peak)
    return peaks


def _most_common_errors(exchanges: list[RequestRecord]) -> list[ErrorCount]:
    """Messages that differ only in a number or an id are one error, shown by its first."""
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for exchange in exchanges:
        if exchange.error:
            kind, _, detail = exchange.error.partition(":")
            alike[kind, re.sub(r"\b[a-z]*[0-9]\w*", "0", detail)].append(exchange.error)
    commonest = sorted(alike.values(), key=len, reverse=True)[:_MAX_ERRORS]
    return [ErrorCount(message=messages[0], count=len(messages)) for messages in commonest]
