"""Writes what a run's process says into its row."""

from dataclasses import asdict
from datetime import datetime
from typing import Any

from endpoints.load_tests import record_load_test
from endpoints.snapshot import load_snapshot
from gpulse.bench.messages import RunUpdate
from gpulse.bench.progress import RunProgress
from gpulse.bench.result import Result, Sweep
from gpulse.capacity.benchmarks.results import digest_of, final_state_of, result_columns
from gpulse.capacity.benchmarks.target import view_by_id, working_replicas
from gpulse.capacity.models import LARGE_FIELDS, Run, RunState


def record_progress(run_id: int, progress: RunProgress | None, measured: Result | Sweep | None, now: datetime) -> str:
    """Gives the reason to stop, if there is one."""
    running = Run.objects.filter(pk=run_id, state=RunState.RUNNING)
    columns = result_columns(measured) if measured else {}
    running.update(heartbeat_at=now, progress=asdict(progress) if progress else {}, **columns)
    if (run := running.select_related("endpoint").defer(*LARGE_FIELDS).first()) is None:
        return "It had been given up."
    if run.endpoint is None:
        return "Its endpoint was removed."
    record_load_test(run.endpoint.pk, now)
    if not run.endpoint.spec.allow_benchmarks:
        return "Its endpoint no longer allows benchmarks."
    return f"{run.cancelled_by} cancelled it." if run.cancelled_by else ""


def record_end(run_id: int, news: RunUpdate, why_stopped: str, exit_status: int, now: datetime) -> None:
    if (run := Run.objects.filter(pk=run_id).defer(*LARGE_FIELDS).first()) is None:
        return
    state, reason = _final_state(news, why_stopped, exit_status)
    columns: dict[str, Any] = {}
    if news.measured:
        columns = result_columns(news.measured) | {"digest": digest_of(news.measured, run.endpoint_id)}
        if (replicas := _replicas_now(run, now)) != run.replicas and replicas and run.replicas:
            columns["replicas"] = max(replicas, run.replicas)
            warning = f"It began with {run.replicas} replica(s) and ended with {replicas}. The higher count is kept."
            columns["summary_json"]["warnings"].append(warning)
    # One that was given up for lost stays so, but gets its result.
    Run.objects.filter(pk=run_id).update(ended_at=now, **columns)
    Run.objects.filter(pk=run_id, state=RunState.RUNNING).update(state=state, reason=reason)


def _final_state(news: RunUpdate, why_stopped: str, exit_status: int) -> tuple[RunState, str]:
    if news.is_last and news.measured and not news.measured.partial:
        return final_state_of(news.measured)
    if why_stopped:
        return RunState.CANCELLED, why_stopped
    if not news.is_last:
        how = f"was killed by signal {-exit_status}" if exit_status < 0 else f"exited with status {exit_status}"
        return RunState.LOST, f"Its process {how}. It will not start again by itself."
    return RunState.CANCELLED if news.measured else RunState.FAILED, news.problem


def _replicas_now(run: Run, now: datetime) -> int | None:
    """An autoscaler may have answered the load."""
    endpoint = view_by_id(load_snapshot(now), run.endpoint_id)
    if endpoint and endpoint.row.spec.gateway_url == run.target_url:
        return len(working_replicas(endpoint))
    return None
