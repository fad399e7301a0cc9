"""Prints a benchmark: vLLM's table line for line, and what only gpulse says below it."""

from collections.abc import Iterator, Mapping, Sequence

from gpulse.bench.compare import Comparison
from gpulse.bench.result import LatencyStats, Result, Sweep, SweepStep

# By the name in --percentile-metrics: the label and the heading.
SECTIONS = {
    "ttft": ("TTFT", "Time to First Token"),
    "tpot": ("TPOT", "Time per Output Token (excl. 1st token)"),
    "itl": ("ITL", "Inter-token Latency"),
    "e2el": ("E2EL", "End-to-end Latency"),
    "client_queue_time": ("Client Queue Time", "Client-side Queueing"),
    "e2el_including_client_queue": ("E2EL incl. Client Queue", "Queue-inclusive End-to-end Latency"),
}
_MAX_ERRORS = 5


def _rows(values: Mapping[str, float | None]) -> Iterator[str]:
    for label, value in values.items():
        if value is not None:
            yield f"{label + ':':<40} {value:<10{'.2f' if isinstance(value, float) else ''}}"


def run_lines(result: Result, metrics: Sequence[str], more_spreads: Mapping[str, LatencyStats]) -> Iterator[str]:
    peak = result.max_concurrent_requests
    yield f"{' Serving Benchmark Result ':=^50}"
    yield from _rows(
        {
            "Successful requests": result.completed,
            "Failed requests": result.failed,
            "Maximum request concurrency": result.max_concurrency,
            "Request rate configured (RPS)": result.request_rate,
            "Benchmark duration (s)": result.duration_seconds,
            "Total input tokens": result.total_input_tokens,
            "Total generated tokens": result.total_output_tokens,
            "Request throughput (req/s)": result.request_throughput,
            "Input throughput (inputs/s)": result.request_throughput if result.backend == "openai-embeddings" else None,
            "Request goodput (req/s)": result.request_goodput,
            "Output token throughput (tok/s)": result.output_throughput,
            "Peak output token throughput (tok/s)": result.max_output_tokens_per_s,
            "Peak concurrent requests": None if peak is None else float(peak),
            "Total token throughput (tok/s)": result.total_token_throughput,
        }
    )
    spreads = {**{str(metric): spread for metric, spread in result.latencies.items()}, **more_spreads}
    for metric, (label, heading) in SECTIONS.items():
        if metric in metrics and (spread := spreads.get(metric)):
            figures = {"Mean": spread.mean_ms, "Median": spread.median_ms}
            figures |= {f"P{name}": value for name, value in spread.percentiles_ms.items()}
            yield f"{heading:-^50}"
            yield from _rows({f"{name} {label} (ms)": value for name, value in figures.items()})
    yield "=" * 50
    yield from _rows(
        {
            "Mean client-side wait (ms)": result.client_wait.mean_ms if result.client_wait else None,
            "Most requests in flight": result.peak_in_flight,
            "Client event-loop lag, mean (ms)": result.client_lag.mean_ms if result.client_lag else None,
            "Client CPU (% of a core)": result.client_cpu_percent,
        }
    )
    yield from (f"Error, {error.count} x: {error.message}" for error in result.errors[:_MAX_ERRORS])
    yield from (f"Warning: {warning}" for warning in result.warnings)


def verdict(step: SweepStep) -> str:
    return "stopped" if step.result.partial else f"{'passed' if step.passed else 'failed'}: {step.reason}"


def sweep_lines(sweep: Sweep, metrics: Sequence[str]) -> Iterator[str]:
    shown = sweep.best or min(sweep.steps, key=lambda step: step.rate)
    yield from run_lines(shown.result, metrics, {})
    yield f"\n{'Rate':>8}{'Served/s':>10}{'Tokens/s':>10}{'TTFT ms':>10}{'TPOT ms':>10}  (medians)"
    for step in sorted(sweep.steps, key=lambda step: step.rate):
        result = step.result
        medians = (result.latencies.get(metric, LatencyStats()).median_ms for metric in ("ttft", "tpot"))
        cells = (result.request_throughput, result.output_throughput, *medians)
        figures = "".join(f"{'-' if cell is None else f'{cell:.2f}':>10}" for cell in cells)
        yield f"{step.rate:>8g}{figures}  {verdict(step)}"
    yield f"\n{'Partial: ' if sweep.partial else ''}{sweep.summary}"


def comparison_lines(comparison: Comparison) -> Iterator[str]:
    yield f"{'':<22}{'Before':>12}{'After':>12}{'Change':>10}"
    for change in comparison.changes:
        percent = "" if change.change_percent is None else f"{change.change_percent:+.1f}%"
        mark = f"  WORSE, past {change.threshold_percent:g}%" if change.regressed else ""
        yield f"{change.name:<22}{change.before:>12.2f}{change.after:>12.2f}{percent:>10}{mark}".rstrip()
    yield from (f"Warning: {warning}" for warning in comparison.warnings)
    worse = [change.name for change in comparison.changes if change.regressed]
    yield f"Regressed: {', '.join(worse)}." if worse else "No regression."
