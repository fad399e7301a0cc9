"""Stores the progress and the result that a run's child process reports."""

from dataclasses import asdict
from datetime import datetime
from typing import Any

from endpoints.load_tests import record_load_test
from endpoints.snapshot_loader import load_snapshot
from gpulse.bench.messages import RunUpdate
from gpulse.bench.progress import RunProgress
from gpulse.bench.result import Result, Sweep
from gpulse.capacity.benchmarks.results import digest_of, final_state_of, result_columns
from gpulse.capacity.benchmarks.target import view_by_id, working_replicas
from gpulse.capacity.models import LARGE_FIELDS, Run, RunState


def record_progress(run_id: int, progress: RunProgress | None, result: Result | Sweep | None, now: datetime) -> str:
    """Store a heartbeat, the progress and any partial result. Return the reason to stop the run, or "" to go on."""
    running = Run.objects.filter(pk=run_id, state=RunState.RUNNING)
    columns = result_columns(result) if result else {}
    running.update(heartbeat_at=now, progress=asdict(progress) if progress else {}, **columns)
    if (run := running.select_related("endpoint").defer(*LARGE_FIELDS).first()) is None:
        return "It had already been marked as lost."
    if run.endpoint is None:
        return "Its endpoint was removed."
    record_load_test(run.endpoint.pk, now)
    if not run.endpoint.spec.allow_benchmarks:
        return "Its endpoint no longer allows benchmarks."
    return f"{run.cancelled_by} cancelled it." if run.cancelled_by else ""


def record_end(run_id: int, message: RunUpdate, stop_reason: str, exit_status: int, now: datetime) -> None:
    """Store the run's result and final state."""
    if (run := Run.objects.filter(pk=run_id).defer(*LARGE_FIELDS).first()) is None:
        return
    state, reason = _final_state(message, stop_reason, exit_status)
    columns: dict[str, Any] = {}
    if message.measured:
        columns = result_columns(message.measured) | {"digest": digest_of(message.measured, run.endpoint_id)}
        if (replicas := _replicas_now(run, now)) != run.replicas and replicas and run.replicas:
            columns["replicas"] = max(replicas, run.replicas)
            warning = f"It began with {run.replicas} replica(s) and ended with {replicas}. The higher count is kept."
            columns["summary_json"]["warnings"].append(warning)
    # A run that was already marked as lost stays lost, but gets its result.
    Run.objects.filter(pk=run_id).update(ended_at=now, **columns)
    Run.objects.filter(pk=run_id, state=RunState.RUNNING).update(state=state, reason=reason)


def _final_state(message: RunUpdate, stop_reason: str, exit_status: int) -> tuple[RunState, str]:
    if message.is_last and message.measured and not message.measured.partial:
        return final_state_of(message.measured)
    if stop_reason:
        return RunState.CANCELLED, stop_reason
    if not message.is_last:
        how = f"was killed by signal {-exit_status}" if exit_status < 0 else f"exited with status {exit_status}"
        return RunState.LOST, f"Its process {how}. The run is not retried."
    return RunState.CANCELLED if message.measured else RunState.FAILED, message.problem


def _replicas_now(run: Run, now: datetime) -> int | None:
    """Return the gateway's current number of working replicas, which an autoscaler may have raised under the load."""
    endpoint = view_by_id(load_snapshot(now), run.endpoint_id)
    if endpoint and endpoint.row.spec.gateway_url == run.target_url:
        return len(working_replicas(endpoint))
    return None
