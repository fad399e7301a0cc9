"""Converts between a benchmark result and the columns of a run's row."""

import hashlib
from typing import Annotated, Any

from django.db.models import QuerySet
from pydantic import Field, TypeAdapter

from endpoints.models import Endpoint
from gpulse.bench.result import LatencyStats, Result, Sweep
from gpulse.capacity.benchmarks.schemas import RunSummary
from gpulse.capacity.models import LARGE_FIELDS, Run, RunState

_LATEST_RUN_COUNT = 3
_RESULT_ADAPTER: TypeAdapter[Result | Sweep] = TypeAdapter(Annotated[Result | Sweep, Field(discriminator="kind")])


def latest_runs(endpoint: Endpoint) -> QuerySet[Run]:
    return Run.objects.filter(endpoint=endpoint).defer(*LARGE_FIELDS)[:_LATEST_RUN_COUNT]


def result_of(run: Run) -> Result | Sweep | None:
    return _RESULT_ADAPTER.validate_python(run.result) if run.result else None


def step_results(measured: Result | Sweep) -> list[Result]:
    """Return the result of each step of a sweep, or a list of the single result."""
    return [step.result for step in measured.steps] if isinstance(measured, Sweep) else [measured]


def result_columns(measured: Result | Sweep) -> dict[str, Any]:
    """Return the column values that store the result and its summary."""
    return {"result": measured.model_dump(mode="json"), "summary_json": _summary(measured).model_dump()}


def digest_of(measured: Result | Sweep, endpoint_id: int | None) -> str:
    """Hash the parsed result and its endpoint, so that a file's encoding and layout do not affect deduplication."""
    return hashlib.sha256(f"{endpoint_id} {measured.model_dump_json(exclude_defaults=True)}".encode()).hexdigest()


def final_state_of(measured: Result | Sweep) -> tuple[RunState, str]:
    """Return the state that a run with this result ends in, and the reason."""
    steps = step_results(measured)
    if measured.partial:
        return RunState.CANCELLED, "It was stopped early."
    if not any(step.completed for step in steps):
        commonest = next((failure.message for step in steps for failure in step.errors), None)
        return RunState.FAILED, "No request succeeded" + (f": {commonest}" if commonest else ".")
    if isinstance(measured, Sweep) and measured.best is None and measured.outcome != "none-passed":
        return RunState.FAILED, measured.summary
    return RunState.FINISHED, ""


def _summary(measured: Result | Sweep) -> RunSummary:
    if isinstance(measured, Result):
        return _result_summary(measured)
    best, steps = measured.best, step_results(measured)
    of_best = _result_summary(best.result) if best else RunSummary(model=steps[0].model_id if steps else None)
    return of_best.model_copy(
        update={
            "best_rate": best.rate if best else None,
            "found_limit": measured.outcome in ("limit-found", "none-passed"),
            "objective": str(measured.objective),
        }
    )


def _result_summary(result: Result) -> RunSummary:
    ttft, tpot = result.latencies.get("ttft", LatencyStats()), result.latencies.get("tpot", LatencyStats())
    return RunSummary(
        model=result.model_id,
        completed=result.completed,
        failed=result.failed,
        requests_per_second=result.request_throughput,
        output_tokens_per_second=result.output_throughput,
        mean_prompt_tokens=result.mean_input_tokens,
        mean_output_tokens=result.mean_output_tokens,
        median_ttft_ms=ttft.median_ms,
        p99_ttft_ms=ttft.percentiles_ms.get("99"),
        median_tpot_ms=tpot.median_ms,
        warnings=result.warnings,
    )
