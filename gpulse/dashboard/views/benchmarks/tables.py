"""Turns a benchmark result into the labelled rows that its page shows."""

import re
from dataclasses import dataclass

from gpulse.alerts.incidents.figure_labels import figure_label
from gpulse.bench.result import Result, Sweep
from gpulse.capacity.models import Run

LATENCY_NAMES = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "itl": "ITL",
    "e2el": "End-to-end latency",
}
_METRIC_LABELS = {
    "best_rate": "Highest rate that met the SLO, requests/s",
    "request_throughput": "Requests/s",
    "request_goodput": "Goodput, requests/s",
    "output_throughput": "Output tokens/s",
    "failed_percent": "Failed requests, %",
}


@dataclass(frozen=True)
class LatencyTable:
    percentiles: list[str]
    rows: list[tuple[str, list[float | None]]]  # the mean, the median, then each percentile


def latency_table(result: Result) -> LatencyTable:
    by_label = {LATENCY_NAMES[metric]: stats for metric, stats in result.latencies.items()}
    if by_label and result.client_wait:
        by_label["Waiting in the client, not counted above"] = result.client_wait
    percentiles = sorted({name for stats in by_label.values() for name in stats.percentiles_ms}, key=float)
    rows = [
        (name, [stats.mean_ms, stats.median_ms, *map(stats.percentiles_ms.get, percentiles)])
        for name, stats in by_label.items()
    ]
    return LatencyTable(percentiles, rows)


def metric_label(key: str) -> str:
    """Return the label for one of the keys in vLLM's benchmark results."""
    if match := re.fullmatch(r"(.+)_(ttft|tpot|itl|e2el)_ms", key):
        return f"{LATENCY_NAMES[match[2]]}, {match[1]}, ms"
    return _METRIC_LABELS.get(key) or figure_label(key)


def load_settings(run: Run, measured: Result | Sweep | None) -> dict[str, object]:
    """Return the known settings of the load that the run sent, by label."""
    plan = run.spec.plan if run.spec else measured.plan if measured else None
    result = measured if isinstance(measured, Result) else None
    settings: dict[str, object] = {}
    if source := result or plan:
        settings = {"Backend": source.backend, "Concurrency limit": source.max_concurrency or "none"}
        if not run.is_sweep:
            rate = f"{source.request_rate:g} a second" if source.request_rate else "unlimited"
            settings |= {"Requests": source.num_prompts, "Rate": "rising" if plan and plan.ramp_up else rate}
    if run.spec:
        settings["Random prompts"] = f"{run.spec.plan.input_len:,} tokens in, {run.spec.plan.output_len:,} out"
    settings["SLO"] = measured.objective if isinstance(measured, Sweep) else plan and plan.goodput
    if result:
        settings |= {"Dataset": result.dataset, "Measured by": "vllm bench serve" if result.tool == "vllm" else None}
    return {name: value for name, value in settings.items() if value}
