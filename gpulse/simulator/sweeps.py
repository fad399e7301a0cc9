"""Builds the result file that `gpulse bench` would save after sweeping a simulated endpoint."""

import json
from datetime import UTC, datetime, timedelta

from gpulse.bench.files import result_document
from gpulse.bench.plan import Objective, Plan, SweepSettings
from gpulse.bench.result import LatencyStats, Result, Sweep, SweepStep
from gpulse.simulator.engine import OUTPUT_TOKENS, PROMPT_TOKENS, SimulatedVllm
from gpulse.simulator.traffic import DAY, TrafficProfile

_SHARES = (0.15, 0.3, 0.6, 1.2, 0.9, 1.05, 0.98)  # shares of the capacity, in the order that a sweep would try them
_STEP = timedelta(seconds=60)
_LABEL = "simulated"


def sweep_file(profile: TrafficProfile, server: SimulatedVllm) -> str:
    start = datetime.fromtimestamp(profile.began - 2.5 * DAY, UTC)
    objective = Objective(ttft_ms=round(server.ttft_seconds * 12_000))
    steps = [
        _step(round(share * profile.capacity, 2), share, server, start + index * _STEP)
        for index, share in enumerate(_SHARES)
    ]
    plan = Plan(
        model=server.model,
        label=_LABEL,
        input_len=PROMPT_TOKENS,
        output_len=OUTPUT_TOKENS,
        goodput=objective,
        sweep=SweepSettings(start_rate=steps[0].rate, step_seconds=_STEP.total_seconds()),
    )
    sweep = Sweep(
        plan=plan,
        objective=objective,
        started_at=start,
        ended_at=start + len(steps) * _STEP,
        outcome="limit-found",
        summary=f"Simulated: {steps[-1].rate:g} requests a second met {objective}, and {steps[-2].rate:g} did not.",
        steps=steps,
    )
    return json.dumps(result_document(sweep))


def _step(rate: float, share: float, server: SimulatedVllm, start: datetime) -> SweepStep:
    seconds, passed = _STEP.total_seconds(), share <= 1
    count, served = round(rate * seconds), rate / max(share, 1)
    ttft_ms = 1000 * server.ttft_seconds * (1 + 3.5 * share**4 if passed else 12 * share**4)
    tpot_ms = 1000 * server.itl_seconds * (0.7 + 0.5 * min(share, 1))
    attainment = 100 - 4 * share**8 if passed else 45 / share**6
    medians = {"ttft": ttft_ms, "tpot": tpot_ms, "itl": tpot_ms, "e2el": ttft_ms + OUTPUT_TOKENS * tpot_ms}
    result = Result.model_validate(
        {
            "started_at": start,
            "ended_at": start + _STEP,
            "model_id": server.model,
            "label": _LABEL,
            "num_prompts": count,
            "request_rate": rate,
            "duration_seconds": count / served,
            "completed": count,
            "failed": 0,
            "total_input_tokens": count * PROMPT_TOKENS,
            "total_output_tokens": count * OUTPUT_TOKENS,
            "request_throughput": served,
            "request_goodput": served * attainment / 100,
            "output_throughput": served * OUTPUT_TOKENS,
            "latencies": {
                name: LatencyStats(mean_ms=1.1 * median, median_ms=median, percentiles_ms={"99": 2.8 * median})
                for name, median in medians.items()
            },
        }
    )
    reason = f"{attainment:.0f}% of requests met the SLO"
    return SweepStep(rate=rate, passed=passed, reason=reason, attainment_percent=attainment, result=result)
