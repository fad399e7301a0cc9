"""What benchmarks have measured of an endpoint, for those who plan with it."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Exists, OuterRef, Q, Subquery

from endpoints.models import Change, Endpoint
from gpulse.capacity.benchmarks.schemas import RunSetup
from gpulse.capacity.models import LARGE_FIELDS, Run, RunState

CAPACITY_TRAITS = ("flags", "image", "version")  # the traits, and kinds of change, that bear on capacity


@dataclass(frozen=True)
class MeasuredSweep:
    """All figures are of the whole target, which `replicas` stood behind."""

    run_id: int
    at: datetime
    is_upload: bool
    objective: str  # in words
    best_rate: float | None  # requests a second. None when even the lowest rate missed the objective
    found_limit: bool  # False when every rate met it, so that `best_rate` is only a floor
    output_tokens_per_second: float | None  # this and the lengths are at the best rate
    mean_prompt_tokens: float | None
    mean_output_tokens: float | None
    replicas: int | None  # None for an upload that did not say, or a gateway whose replicas we do not see
    gpus: list[str]  # each card's model; empty when not known
    settings_changed: bool | None  # None when we cannot tell


def last_sweep(endpoint: Endpoint) -> MeasuredSweep | None:
    return last_sweeps([endpoint]).get(endpoint.pk)


def last_sweeps(endpoints: Iterable[Endpoint]) -> dict[int, MeasuredSweep]:
    """By endpoint id, in one query. A sweep that was cut short, or in which no request succeeded, does not count."""
    by_id = {endpoint.pk: endpoint for endpoint in endpoints}
    whole = Run.objects.filter(is_sweep=True, state=RunState.FINISHED)
    newest = whole.filter(endpoint=OuterRef("endpoint")).values("pk")[:1]
    changes = Change.objects.filter(
        endpoint=OuterRef("endpoint"), kind__in=CAPACITY_TRAITS, at__gt=OuterRef("dated_at")
    )
    runs = (
        whole.filter(endpoint__in=by_id, pk=Subquery(newest)).defer(*LARGE_FIELDS).annotate(saw_change=Exists(changes))
    )
    return {run.endpoint_id: _sweep_of(run, by_id[run.endpoint_id], run.saw_change) for run in runs if run.endpoint_id}


def _sweep_of(run: Run, endpoint: Endpoint, saw_change: bool) -> MeasuredSweep:
    summary, setup = run.summary, run.setup or RunSetup()
    then, now = setup.traits, endpoint.traits
    # The settings themselves come first, since a change may have been rolled back.
    differences = [then[kind] != now[kind] for kind in CAPACITY_TRAITS if then.get(kind) and now.get(kind)]
    return MeasuredSweep(
        run_id=run.pk,
        at=run.dated_at,
        is_upload=run.is_upload,
        objective=summary.objective or "",
        best_rate=summary.best_rate,
        found_limit=bool(summary.found_limit),
        output_tokens_per_second=summary.output_tokens_per_second,
        mean_prompt_tokens=summary.mean_prompt_tokens,
        mean_output_tokens=summary.mean_output_tokens,
        replicas=run.replicas,
        gpus=[card.name for card in setup.gpus] if len(setup.replica_keys) == run.replicas else [],
        settings_changed=any(differences) if differences else saw_change or None,
    )


def benchmark_periods(endpoint: Endpoint, start: datetime, end: datetime) -> list[tuple[datetime, datetime]]:
    """When benchmarks loaded it, oldest first and cut to the range. That load was not demand."""
    runs = Run.objects.filter(Q(ended_at=None) | Q(ended_at__gte=start), endpoint=endpoint, started_at__lte=end)
    spans = runs.order_by("started_at").values_list("started_at", "ended_at")
    return [(max(began, start), min(ended or end, end)) for began, ended in spans if began]
