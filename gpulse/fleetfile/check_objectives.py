"""Decides whether an endpoint misses its objectives, in the few seconds for which `gpulse check` watches it.

The best evidence is users' requests during the check. Next come the engine's totals since it started, and then the
generation probes.
"""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from endpoints.latency.prefill import with_prefill
from endpoints.latency.served import ServedTraffic
from endpoints.latency.slo.objectives import BEYOND_CHANCE, EventCount, Objective, Source, objectives_of, summed
from endpoints.snapshot import EndpointView, ReplicaView
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.error_rate import ERRORS_FIX
from gpulse.alerts.rules.objective_windows import RecentCounts, RecentTraffic, describe_objective
from gpulse.alerts.rules.service_level import MIN_BAD_EVENTS, MIN_REQUESTS, SLOWDOWN_FIX
from gpulse.common.histogram import Distribution
from gpulse.fleetfile.check_report import CheckFinding

_SHORTEST_WATCH = timedelta(seconds=10)
_LONGEST_WATCH = timedelta(seconds=30)
_SLOW_PROBES = 3  # the first probe may be slow only because the engine is cold


@dataclass
class ObjectiveVerdicts:
    missed: dict[str, CheckFinding] = field(default_factory=dict)  # by the objective's name
    is_final: bool = True
    to_probe_again: list[ReplicaView] = field(default_factory=list)


def judge_objectives(view: EndpointView, now: datetime, watched: timedelta, *, is_late: bool) -> ObjectiveVerdicts:
    """Judge each objective. Unless `is_late`, a verdict that more watching could change is not final."""
    traffic, verdicts = RecentTraffic(view, now), ObjectiveVerdicts()
    decode, prefill = ([_since_start(replica) for replica in role] for role in (traffic.replicas, traffic.prefill))
    totals = with_prefill(ServedTraffic.across_replicas(decode), ServedTraffic.across_replicas(prefill))
    watched = _LONGEST_WATCH if is_late else watched
    for objective in objectives_of(view.row.spec.objectives):
        recent, since_start = traffic.served(objective), objective.cautious_count(totals)
        is_counted = (objective.latency in totals.distributions) if objective.latency else "failed" in totals.counters
        if is_counted and _is_undecided(recent, since_start, watched):
            verdicts.is_final = False
        has_enough = recent.has_enough(recent.count, MIN_REQUESTS)
        if _is_missed(recent, recent.count):
            evidence = f"During the check, {recent.describe(recent.count)}."
            verdicts.missed[objective.name] = _finding(view, objective, recent.count, evidence)
        elif _is_missed(recent, since_start) and not _has_improved(recent, since_start):
            evidence = f"Since the engine started, {recent.describe(since_start)}."
            verdicts.missed[objective.name] = _finding(view, objective, since_start, evidence)
        elif objective.latency and not has_enough:
            _judge_probes(view, traffic, objective, verdicts, is_late=is_late)
    return verdicts


def _since_start(replica: ReplicaView) -> ServedTraffic:
    if (metrics := replica.observation.current_metrics) is None:
        return ServedTraffic()
    counters = {"completed": metrics.total("completed") or 0}
    if failures := [total for name in ("failed", "server_errors") if (total := metrics.total(name)) is not None]:
        counters["failed"] = max(failures)
    return ServedTraffic(0, {name: Distribution([found]) for name, found in metrics.histograms.items()}, counters)


def _is_missed(recent: RecentCounts, count: EventCount) -> bool:
    return count.is_over(recent.objective.allowed_share) and recent.as_requests(count).bad >= MIN_BAD_EVENTS


def _is_clearly_better(recent: RecentCounts, since_start: EventCount) -> bool:
    is_met = not recent.count.is_over(recent.objective.allowed_share)
    return is_met and recent.as_requests(recent.count).surprise(since_start.bad_share) >= BEYOND_CHANCE


def _has_improved(recent: RecentCounts, since_start: EventCount) -> bool:
    is_flawless = recent.has_enough(recent.count, MIN_REQUESTS) and not recent.count.bad
    return is_flawless or _is_clearly_better(recent, since_start)


def _is_undecided(recent: RecentCounts, since_start: EventCount, watched: timedelta) -> bool:
    count, allowed = recent.count, recent.objective.allowed_share
    if _is_missed(recent, count) and recent.as_requests(count).surprise(allowed) >= BEYOND_CHANCE:
        return False
    if not _SHORTEST_WATCH <= watched < _LONGEST_WATCH:
        return watched < _SHORTEST_WATCH
    was_missed = _is_missed(recent, since_start) and not _is_clearly_better(recent, since_start)
    return count.total > 0 and (was_missed or count.is_over(allowed))


def _judge_probes(
    view: EndpointView, traffic: RecentTraffic, objective: Objective, verdicts: ObjectiveVerdicts, *, is_late: bool
) -> None:
    """Count the objective as missed if every one of a replica's first few probes is slow."""
    for replica in traffic.replicas:
        probes = replica.observation.probes
        count = summed(objective.probe_count(probe.result) for probe in probes)
        if not count.total or count.bad < count.total:
            continue
        if len(probes) < _SLOW_PROBES and not is_late:
            verdicts.is_final = False
            verdicts.to_probe_again.append(replica)
        else:
            evidence = f"At {replica.name}, {RecentCounts(objective, Source.PROBES, {}).describe(count)}."
            verdicts.missed[objective.name] = _finding(view, objective, count, evidence)


def _finding(view: EndpointView, objective: Objective, count: EventCount, evidence: str) -> CheckFinding:
    return CheckFinding(
        rule="latency" if objective.latency else "error-rate",
        cause=f"slow-{objective.latency}" if objective.latency else "requests-fail",
        severity=Severity.WARNING,
        summary=f"{view.row.name} misses its SLO: {describe_objective(objective)}",
        evidence=[evidence],
        fix=SLOWDOWN_FIX if objective.latency else ERRORS_FIX,
        snippet="",
        figures={"good_percent": round(100 * (1 - count.bad_share), 1), "target_percent": objective.target_percent},
    )
