"""A result's figures as rows, and in words."""

import re
from dataclasses import dataclass

from gpulse.bench.result import Result, Sweep
from gpulse.capacity.models import Run

LATENCY_NAMES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Time between chunks",
    "e2el": "End to end",
}
_METRIC_LABELS = {
    "best_rate": "Highest rate that met the objective, a second",
    "request_throughput": "Requests a second",
    "request_goodput": "Requests a second within the objective",
    "output_throughput": "Output tokens a second",
    "failed_percent": "Failed requests, %",
}


@dataclass(frozen=True)
class LatencyTable:
    percentiles: list[str]
    rows: list[tuple[str, list[float | None]]]  # the mean, the median, then each percentile


def latency_table(result: Result) -> LatencyTable:
    spreads = {LATENCY_NAMES[metric]: spread for metric, spread in result.latencies.items()}
    if spreads and result.client_wait:
        spreads["Waiting in the client, not counted above"] = result.client_wait
    percentiles = sorted({name for spread in spreads.values() for name in spread.percentiles_ms}, key=float)
    rows = [
        (name, [spread.mean_ms, spread.median_ms, *map(spread.percentiles_ms.get, percentiles)])
        for name, spread in spreads.items()
    ]
    return LatencyTable(percentiles, rows)


def metric_label(key: str) -> str:
    """For one of vLLM's result keys."""
    if found := re.fullmatch(r"(.+)_(ttft|tpot|itl|e2el)_ms", key):
        return f"{LATENCY_NAMES[found[2]]}, {found[1]}, ms"
    return _METRIC_LABELS.get(key, key)


def load_settings(run: Run, measured: Result | Sweep | None) -> dict[str, object]:
    """What was asked of the endpoint, as far as is known."""
    plan = run.wish.plan if run.wish else measured.plan if measured else None
    result = measured if isinstance(measured, Result) else None
    facts: dict[str, object] = {}
    if asked := result or plan:
        facts = {"Backend": asked.backend, "Concurrency limit": asked.max_concurrency or "none"}
        if not run.is_sweep:
            rate = f"{asked.request_rate:g} a second" if asked.request_rate else "unlimited"
            facts |= {"Requests": asked.num_prompts, "Rate": "rising" if plan and plan.ramp_up else rate}
    if run.wish:
        facts["Random prompts"] = f"{run.wish.plan.input_len:,} tokens in, {run.wish.plan.output_len:,} out"
    facts["Objective"] = measured.objective if isinstance(measured, Sweep) else plan and plan.goodput
    if result:
        facts |= {"Dataset": result.dataset, "Measured by": "vllm bench serve" if result.tool == "vllm" else None}
    return {name: value for name, value in facts.items() if value}
