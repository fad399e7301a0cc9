"""Plays one deploy on a simulated endpoint, and asks for its verdict as often as the job does."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np

from endpoints.changes.job import MAX_WAIT
from endpoints.changes.result import Assessment
from endpoints.changes.verdict import assess, kv_figure, look_interval
from endpoints.latency.model.samples import LoadSamples, without_warm_up
from endpoints.latency.served import ServedTraffic
from gpulse.protocol.changes import Verdict
from gpulse.simulator.batching.roofline import Roofline
from gpulse.simulator.batching.traces import Request, with_prefixes
from tests.support.load_samples import SampledReplica
from tools.perf.slowness.cases import Traces, draw_case, scaled

HISTORY_SECONDS = 900
_END_SECONDS = HISTORY_SECONDS + round(MAX_WAIT.total_seconds())
_STEP_SECONDS = 10
_LOSS = 1.15
_MAX_LOAD = 0.9  # the busiest ten seconds' share of the capacity, after a shift

Shift = Callable[[list[Request], random.Random], list[Request]]


def _factor(chance: random.Random, least: float, most: float) -> float:
    return float(chance.uniform(least, most) ** chance.choice([1, 1, -1]))


def _other_load(requests: list[Request], chance: random.Random) -> list[Request]:
    return scaled(requests, _factor(chance, 1.3, 2), chance)


def _other_mix(requests: list[Request], chance: random.Random) -> list[Request]:
    prompts, outputs = _factor(chance, 1.3, 2), _factor(chance, 1, 1.5)
    shared = chance.choice([1, 1, 0.5, 0])  # how much remains of the prefixes that requests share
    return [
        request._replace(
            prompt_tokens=max(round(request.prompt_tokens * prompts), 1),
            prefix_tokens=int(request.prefix_tokens * prompts * shared),
            output_tokens=max(round(request.output_tokens * outputs), 1),
        )
        for request in requests
    ]


class Scenario(NamedTuple):
    title: str
    is_loss: bool = False
    shift: Shift | None = None
    is_canary: bool = False


SCENARIOS = {
    "loss": Scenario("15% slower", is_loss=True),
    "canary-loss": Scenario("15% slower, on a canary", is_loss=True, is_canary=True),
    "load-loss": Scenario("15% slower, and the load shifts", is_loss=True, shift=_other_load),
    "neutral": Scenario("Neutral"),
    "canary": Scenario("Neutral, on a canary", is_canary=True),
    "load": Scenario("Neutral, and the load shifts", shift=_other_load),
    "mix": Scenario("Neutral, and the prompt mix shifts", shift=_other_mix),
}


@dataclass(frozen=True)
class Run:
    trace: str
    description: str
    assessment: Assessment
    took: timedelta


def play(name: str, seed: int, traces: Traces) -> Run:
    """Play a scenario. Seeds take turns among the traces."""
    scenario, chance = SCENARIOS[name], random.Random(f"{name} {seed}")
    trace = sorted(traces)[seed % len(traces)]
    count = chance.choice([2, 3] if scenario.is_canary else [1, 1, 2])
    case = draw_case({trace: traces[trace]}, chance, replicas=count)
    offset = chance.uniform(0, max(traces[trace][-1].at - _END_SECONDS, 0))
    window = [request._replace(at=request.at - offset) for request in traces[trace] if request.at >= offset]
    window = list(with_prefixes(window, chance.choice([0, 0.2, 0.5, 0.7]), chance))
    window = [request for request in window if request.at < _END_SECONDS]
    before, after = ([request for request in window if (request.at < HISTORY_SECONDS) == side] for side in (1, 0))
    shifted = before + (scenario.shift(after, chance) if scenario.shift else after)
    factor = min(case.load / case.busiest_share(window, 10), _MAX_LOAD / case.busiest_share(shifted, 10))
    requests = scaled(shifted, factor, chance)
    replicas = [
        SampledReplica(case.engine, requests[number::count], replica_id=number, seed=seed) for number in range(count)
    ]
    changed = replicas[:1] if scenario.is_canary else replicas
    roofline = _slowed(case.engine.roofline, _LOSS if scenario.is_loss else 1)
    assessment, took = _judge(replicas, changed, roofline, chance)
    description = f"{count} x {case.deployment}, {trace}, {len(requests) / _END_SECONDS:.1f} requests a second"
    return Run(trace, description, assessment, took)


def _slowed(roofline: Roofline, factor: float) -> Roofline:
    return replace(roofline.slowed(factor), overhead=roofline.overhead * factor)


def _judge(
    replicas: list[SampledReplica], changed: list[SampledReplica], roofline: Roofline, chance: random.Random
) -> tuple[Assessment, timedelta]:
    """Run the replicas until there is a verdict. A changed one begins up to twice as slow, for up to a minute."""
    warm_up_seconds, cold = chance.uniform(10, 60), _slowed(roofline, chance.uniform(1, 2))
    steps: dict[int, list[ServedTraffic]] = {replica.replica_id: [] for replica in replicas}
    due = timedelta(0)
    for now in range(_STEP_SECONDS, _END_SECONDS + 1, _STEP_SECONDS):
        elapsed = timedelta(seconds=now - HISTORY_SECONDS)
        for replica in replicas:
            if replica in changed and now > HISTORY_SECONDS:
                replica.change(roofline=cold if elapsed.total_seconds() <= warm_up_seconds else roofline)
            steps[replica.replica_id].append(replica.step())
        if elapsed >= due:
            assessment, due = (
                _look(steps, [replica.replica_id for replica in changed]),
                elapsed + look_interval(elapsed),
            )
            if assessment.verdict != Verdict.UNDECIDED:
                break
    return assessment, elapsed


def _look(steps: dict[int, list[ServedTraffic]], changed: list[int]) -> Assessment:
    times = _STEP_SECONDS * np.arange(1.0, len(steps[0]) + 1)
    samples = LoadSamples.joined(LoadSamples.of(pk, times, traffic) for pk, traffic in steps.items())
    is_new = np.isin(samples.replica_id, changed) & (samples.time > HISTORY_SECONDS)
    served_for = timedelta(seconds=times[-1] - samples.time[is_new].min(initial=times[-1]))
    new = without_warm_up(samples.where(is_new), datetime.fromtimestamp(HISTORY_SECONDS, UTC))
    return assess(samples.where(~is_new), new, served_for, kv_figure([]))
