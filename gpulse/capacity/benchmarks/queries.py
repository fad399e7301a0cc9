"""Queries over stored runs for capacity planning: each endpoint's latest sweep, and when benchmarks loaded it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from django.db.models import Exists, OuterRef, Subquery

from endpoints.models import Change, Endpoint
from gpulse.capacity.benchmarks.schemas import RunSetup
from gpulse.capacity.models import Run, RunState
from gpulse.core.db.bulk import AnyOf

# The keys of `Endpoint.traits`, which are also kinds of recorded change, that affect an endpoint's capacity.
CAPACITY_TRAITS = ("flags", "image", "version")


class BenchmarkPeriod(NamedTuple):
    began: datetime
    ended: datetime | None  # None while the benchmark runs


@dataclass(frozen=True)
class MeasuredSweep:
    """The outcome of a sweep. Every figure is a total over all `replicas` behind the target URL."""

    run_id: int
    at: datetime
    objective: str  # the SLO, as text
    best_rate: float | None  # requests/s; None if even the lowest rate missed the SLO
    found_limit: bool  # False if every rate met the SLO, so that `best_rate` is only a lower bound
    output_tokens_per_second: float | None  # this and the mean lengths are measured at the best rate
    mean_prompt_tokens: float | None
    mean_output_tokens: float | None
    replicas: int | None  # None for an upload that gave no count, or a gateway whose replicas are unknown
    settings_changed: bool | None  # whether the flags, image or version changed since; None if unknown


def last_sweeps(endpoints: Iterable[Endpoint]) -> dict[int, MeasuredSweep]:
    """Return each endpoint's latest finished sweep, by endpoint id, in one query.

    A sweep that was stopped early, or in which no request succeeded, does not count.
    """
    by_id = {endpoint.pk: endpoint for endpoint in endpoints}
    finished = Run.objects.filter(is_sweep=True, state=RunState.FINISHED)
    newest = finished.filter(endpoint=OuterRef("endpoint")).values("pk")[:1]
    changes = Change.objects.filter(
        endpoint=OuterRef("endpoint"), kind__in=CAPACITY_TRAITS, at__gt=OuterRef("dated_at")
    )
    runs = (
        finished.filter(AnyOf("endpoint_id", by_id), pk=Subquery(newest))
        .only("endpoint_id", "dated_at", "replicas", "summary_json", "setup_json")
        .annotate(saw_change=Exists(changes))
    )
    return {run.endpoint_id: _sweep_of(run, by_id[run.endpoint_id], run.saw_change) for run in runs if run.endpoint_id}


def _sweep_of(run: Run, endpoint: Endpoint, saw_change: bool) -> MeasuredSweep:
    summary, setup = run.summary, run.setup or RunSetup()
    then, now = setup.traits, endpoint.traits
    # Prefer comparing the settings to counting changes, since a change may have been rolled back.
    differences = [then[kind] != now[kind] for kind in CAPACITY_TRAITS if then.get(kind) and now.get(kind)]
    return MeasuredSweep(
        run_id=run.pk,
        at=run.dated_at,
        objective=summary.objective or "",
        best_rate=summary.best_rate,
        found_limit=bool(summary.found_limit),
        output_tokens_per_second=summary.output_tokens_per_second,
        mean_prompt_tokens=summary.mean_prompt_tokens,
        mean_output_tokens=summary.mean_output_tokens,
        replicas=run.replicas,
        settings_changed=any(differences) if differences else saw_change or None,
    )


def benchmark_periods(endpoints: Iterable[Endpoint], since: datetime) -> dict[int, list[BenchmarkPeriod]]:
    """Return the periods in which benchmarks have loaded each endpoint since that time, by endpoint id."""
    runs = (
        Run.objects.filter(AnyOf("endpoint_id", [endpoint.pk for endpoint in endpoints]))
        .exclude(started_at=None)
        .exclude(ended_at__lt=since)
    )
    periods = defaultdict(list)
    for endpoint_id, began, ended in runs.order_by("pk").values_list("endpoint_id", "started_at", "ended_at"):
        if began:
            periods[endpoint_id].append(BenchmarkPeriod(began, ended))
    return periods
