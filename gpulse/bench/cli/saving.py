"""Writes a result where, and under the name that, `vllm bench serve` would."""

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

_DESCRIPTIONS = (
    "date",
    "endpoint_type",
    "backend",
    "label",
    "model_id",
    "tokenizer_id",
)  # --metadata may replace these


def check_writable(flags: Namespace) -> None:
    """Before the run, which may take an hour."""
    path = Path(flags.result_dir or "") / (flags.result_filename or "result.json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_writable = not path.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)
    except OSError as error:
        raise InputError(f"cannot save the result as {path}: {error.strerror}") from None
    if not is_writable:
        raise InputError(f"cannot save the result as {path}: it is a folder, or read-only")


def queue_latencies(batch: Batch, plan: Plan) -> dict[str, LatencyStats]:
    from gpulse.bench.stats import latency_stats  # numpy would hold up the first request

    good = [exchange for exchange in batch.exchanges if exchange.succeeded]
    samples = {
        "client_queue_time": [exchange.wait_seconds for exchange in good],
        "e2el_including_client_queue": [exchange.wait_seconds + exchange.e2el_seconds for exchange in good],
    }
    return {name: found for name, values in samples.items() if (found := latency_stats(values, plan.percentiles))}


def save(measured: Result | Sweep, batch: Batch, plan: Plan, flags: Namespace, metadata: Mapping[str, str]) -> Path:
    document = result_document(measured)
    if isinstance(measured, Result):
        document |= _request_keys(batch, is_detailed=flags.save_detailed) | _ramp_keys(batch, plan)
        for name, found in queue_latencies(batch, plan).items():
            document |= latency_keys(name, found)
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
    """In seconds. As in vLLM, a request that failed has zeros."""
    exchanges = batch.exchanges
    keys: dict[str, Any] = {
        "latencies": [one.e2el_seconds if one.succeeded else 0 for one in exchanges],
        "queue_times": [one.wait_seconds for one in exchanges],
        "rtfx": 0.0,
    }
    if not is_detailed:
        return keys
    return keys | {
        "input_lens": [one.input_tokens for one in exchanges],
        "output_lens": [one.output_tokens if one.succeeded else 0 for one in exchanges],
        "ttfts": [one.ttft_seconds if one.succeeded else 0 for one in exchanges],
        "itls": [[later - earlier for earlier, later in pairwise(one.chunk_times)] for one in exchanges],
        "start_times": [one.sent_at for one in exchanges],
        "generated_texts": [one.text for one in exchanges],
        "errors": ["" if one.succeeded else one.error or "stopped" for one in exchanges],
    }


def _ramp_keys(batch: Batch, plan: Plan) -> dict[str, Any]:
    if not (ramp := plan.ramp_up):
        return {}
    start, reached, events = batch.started_at.astimezone().replace(tzinfo=None), int(ramp.start_rps) - 1, []
    for exchange, rate in zip(batch.exchanges, ramp_rates(ramp, plan.num_prompts), strict=False):
        moment = (start + timedelta(seconds=exchange.due_at - batch.start)).isoformat()
        events += [{"rps": rps, "timestamp": moment} for rps in range(reached + 1, int(rate) + 1)]
        reached = int(rate)
    return {f"ramp_up_{name}": value for name, value in ramp} | {"rps_change_events": events}
