"""Saves a result with the same location, file name and keys as `vllm bench serve`."""

import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Mapping
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any

from gpulse.bench.arrivals import ramp_rates
from gpulse.bench.files import latency_keys, result_document
from gpulse.bench.load import Batch
from gpulse.bench.plan import Plan
from gpulse.bench.result import LatencyStats, Result, Sweep
from gpulse.common.errors import InputError

# The only result keys that --metadata may replace.
_DESCRIPTIONS = ("date", "endpoint_type", "backend", "label", "model_id", "tokenizer_id")


def check_writable(flags: Namespace) -> None:
    """Raise InputError now if the result cannot be saved, rather than after a run that may take an hour."""
    path = Path(flags.result_dir or "") / (flags.result_filename or "result.json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_writable = not path.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)
    except OSError as error:
        raise InputError(f"cannot save the result as {path}: {error.strerror}") from None
    if not is_writable:
        raise InputError(f"cannot save the result as {path}: it is a directory, or read-only")


def queue_latencies(batch: Batch, plan: Plan) -> dict[str, LatencyStats]:
    """Return the statistics of vLLM's two metrics that include the client-side wait."""
    from gpulse.bench.stats import latency_stats  # imported late, because numpy would delay the first request

    successful = [record for record in batch.records if record.succeeded]
    samples = {
        "client_queue_time": [record.wait_seconds for record in successful],
        "e2el_including_client_queue": [record.wait_seconds + record.e2el_seconds for record in successful],
    }
    return {name: stats for name, values in samples.items() if (stats := latency_stats(values, plan.percentiles))}


def save(measured: Result | Sweep, batch: Batch, plan: Plan, flags: Namespace, metadata: Mapping[str, str]) -> Path:
    document = result_document(measured)
    if isinstance(measured, Result):
        document |= _request_keys(batch, is_detailed=flags.save_detailed) | _ramp_keys(batch, plan)
        for name, stats in queue_latencies(batch, plan).items():
            document |= latency_keys(name, stats)
        if plan.is_embedding:
            document["total_input_sequences"] = measured.completed
            document["input_sequence_throughput"] = measured.request_throughput
    for key, value in metadata.items():
        if key in document and key not in _DESCRIPTIONS:
            print(f"Note: --metadata {key} is ignored: the result has that key.", file=sys.stderr)
        else:
            document[key] = value
    path = Path(flags.result_dir or "") / (flags.result_filename or _default_filename(measured, plan))
    try:
        with path.open("a" if flags.append_result else "w") as file:
            file.write("\n" * (flags.append_result and file.tell() > 0) + json.dumps(document))
    except OSError as error:
        raise InputError(f"cannot save the result as {path}: {error.strerror}") from None
    return path


def _default_filename(measured: Result | Sweep, plan: Plan) -> str:
    result = measured if isinstance(measured, Result) else measured.steps[-1].result
    load = "sweep" if plan.sweep else f"{plan.request_rate or 'inf'}qps"
    if ramp := plan.ramp_up:
        load = f"ramp-up-{ramp.strategy}-{ramp.start_rps:g}qps-{ramp.end_rps:g}qps"
    load += f"-concurrency{plan.max_concurrency}" if plan.max_concurrency else ""
    model = (result.model_id or "").rstrip("/").rpartition("/")[2]
    return re.sub(
        r"[^\w.:=+@-]",
        "_",
        f"{(plan.label or plan.backend)[:80]}-{load}-{model[:80]}-{result.date}.json",
        flags=re.ASCII,
    )


def _request_keys(batch: Batch, *, is_detailed: bool) -> dict[str, Any]:
    """Return vLLM's per-request lists, with times in seconds. As in vLLM, a failed request has zeros."""
    records = batch.records
    keys: dict[str, Any] = {
        "latencies": [record.e2el_seconds if record.succeeded else 0 for record in records],
        "queue_times": [record.wait_seconds for record in records],
        "rtfx": 0.0,
    }
    if not is_detailed:
        return keys
    return keys | {
        "input_lens": [record.input_tokens for record in records],
        "output_lens": [record.output_tokens if record.succeeded else 0 for record in records],
        "ttfts": [record.ttft_seconds if record.succeeded else 0 for record in records],
        "itls": [[later - earlier for earlier, later in pairwise(record.chunk_times)] for record in records],
        "start_times": [record.sent_at for record in records],
        "generated_texts": [record.text for record in records],
        "errors": ["" if record.succeeded else record.error or "stopped" for record in records],
    }


def _ramp_keys(batch: Batch, plan: Plan) -> dict[str, Any]:
    if not (ramp := plan.ramp_up):
        return {}
    start, reached, events = batch.started_at.astimezone().replace(tzinfo=None), int(ramp.start_rps) - 1, []
    for record, rate in zip(batch.records, ramp_rates(ramp, plan.num_prompts), strict=False):
        timestamp = (start + timedelta(seconds=record.due_at - batch.start)).isoformat()
        events += [{"rps": rps, "timestamp": timestamp} for rps in range(reached + 1, int(rate) + 1)]
        reached = int(rate)
    return {f"ramp_up_{name}": value for name, value in ramp} | {"rps_change_events": events}
