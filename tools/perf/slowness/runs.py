"""Plays a case through gpulse, and asks gpulse about it.

Metrics pages go through the parser, the recorder and history, and agents' reports through ingest.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from endpoints.latency.explain.load import explain_span
from endpoints.latency.history import TrafficHistory
from endpoints.snapshot import EndpointView
from endpoints.snapshot_loader import load_snapshot
from gpulse.common.histogram import Percentile
from gpulse.core.timeseries import store
from gpulse.protocol.explanation import Explanation
from tests.support.replay import Replay
from tests.support.rig import process
from tools.perf.slowness.cases import DRAIN_SECONDS, Case, Fault
from tools.perf.slowness.probing_rig import ProbingRig
from tools.perf.slowness.truth import MIN_REQUESTS, PERCENTS, ExactLatency

_EPOCH = datetime(2026, 3, 2, tzinfo=UTC)
_OBJECTIVE_HEADROOM = 3  # times the exact p95 without an injection


@dataclass(frozen=True)
class Run:
    """A case that has been played into the database."""

    description: str
    trace: str
    start: datetime
    end: datetime
    before: ExactLatency
    during: ExactLatency
    control: ExactLatency  # in the same span, without the cause
    incidents: list[str]

    @property
    def has_enough_requests(self) -> bool:
        return min(self.before.requests, self.during.requests) >= MIN_REQUESTS

    @property
    def is_slower(self) -> bool:
        return self.during.is_slower_than(self.before)

    @property
    def is_slowed_by_injection(self) -> bool:
        return self.is_slower and self.during.is_slower_than(self.control)

    def explain(self) -> Explanation:
        return explain_span(self._endpoint(), self.start, self.end, self.end)

    def percentiles(self) -> Iterator[tuple[str, float, Percentile | None]]:
        """Yield each latency's name, with each exact percentile and the one that gpulse has."""
        served = TrafficHistory([replica.row.pk for replica in self._endpoint().replicas], self.start, self.end).total()
        for name, exact in self.during.percentiles.items():
            for percent, value in zip(PERCENTS, exact, strict=True):
                yield name, value, served.distribution(name).percentile(percent)

    def _endpoint(self) -> EndpointView:
        return load_snapshot(self.end).endpoints[0]


def play(case: Case, control: Case, seed: int) -> Run:
    """Play the case into an empty database. The rules run throughout only if nothing is injected."""
    rig, healthy = ProbingRig(), control.without_gpulse()
    rig.now = rig._reported_at = _EPOCH + timedelta(seconds=7919 * seed)
    usual = ExactLatency.of(healthy, 0, case.end)
    objectives = {name: f"{round(1000 * _OBJECTIVE_HEADROOM * usual.p95(name))}ms" for name in ("ttft", "itl")}
    replay = Replay(
        rig,
        replicas=case.replicas,
        trace=case.requests,
        engine=case.engine,
        agent=case.has_agent,
        seed=seed,
        objectives=objectives | {"error_percent": 1},
    )
    for server in replay.servers:
        server.gpu_fields = (
            {"throttle_reasons": ["software-power-cap"], "sm_clock_mhz": 1785} if case.is_power_capped else {}
        )
        server.other_processes = [process(1, name="python jupyter-lab", pid=77)] * case.has_idle_neighbour
    run_for = rig.run if case is control else rig.run_without_rules
    run_for(case.injected_at)
    if case.fault:
        apply_fault(case.fault, replay)
    run_for(case.end - case.injected_at)
    store.pack(rig.now)
    for server in replay.servers:
        server.engine.run_until(case.end + DRAIN_SECONDS)
    timings = [server.timings for server in replay.servers]
    return Run(
        description=f"{case.replicas} x {case.deployment}, {'an' if case.has_agent else 'no'} agent, {case.trace} at"
        f" {case.load:.0%}, a span of {case.end - case.start} s after {case.start} s. Injected: {case.injected}",
        trace=case.trace,
        start=replay.began + timedelta(seconds=case.start),
        end=rig.now,
        before=ExactLatency.of(timings, 0, case.injected_at),
        during=ExactLatency.of(timings, case.start, case.end),
        control=ExactLatency.of(healthy, case.start, case.end),
        incidents=[rule for rule, _ in rig.ever()],
    )


def apply_fault(fault: Fault, replay: Replay) -> None:
    for server in (replay.servers[number] for number in fault.replicas):
        if fault.restart is None:
            server.change(**fault.settings)
        else:
            server.restart(**fault.restart, **fault.settings)
        server.gpu_fields = server.gpu_fields | fault.gpu_fields
        if fault.neighbour:
            server.other_processes = [*server.other_processes, process(5, name=fault.neighbour, pid=4242)]
