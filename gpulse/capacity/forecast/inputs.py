"""Loads the inputs of each endpoint's forecast from the database."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial

from django.db.models import Max

from endpoints.history_import.store import ImportVersions
from endpoints.models import Change, Endpoint, State
from endpoints.snapshot import EndpointView, ReplicaView
from endpoints.spec import Objectives
from gpulse.capacity.benchmarks.queries import (
    CAPACITY_TRAITS,
    BenchmarkPeriod,
    benchmark_periods,
    recent_sweeps,
)
from gpulse.capacity.forecast.endpoint import ForecastInputs
from gpulse.capacity.forecast.sweep_choice import SweepChoice, choose_sweep
from gpulse.capacity.load import STEP_SECONDS, iter_loads
from gpulse.capacity.right_sizing.busiest_span import load_limit_of
from gpulse.core.db.bulk import AnyOf

LOOKBACK = timedelta(weeks=8)


def serving_replicas(view: EndpointView) -> list[ReplicaView]:
    """Return the replicas that count as capacity.

    A replica that is down counts, since it should come back. A router or a prefill replica does not count.
    """
    replicas = [replica for replica in view.counted(view.replicas) if replica.row.state != State.DRAINING]
    return [replica for replica in replicas if replica.runs_engine] or replicas


def has_several_parts(replicas: Sequence[ReplicaView]) -> bool:
    """Return whether some of the replicas cannot do the others' work, as with prefill and decode."""
    return len({replica.instance.part for replica in replicas if replica.instance}) > 1


@dataclass(frozen=True)
class ForecastSubject:
    """An endpoint, with everything that its forecast depends on except the load that was measured.

    A precomputed forecast is used only while the `repr` of its subject stays the same.
    """

    view: EndpointView = field(repr=False)
    name: str
    replicas: int | None
    is_serverless: bool
    is_split: bool
    sweep_choice: SweepChoice
    changed_at: datetime | None
    benchmarks: list[BenchmarkPeriod]
    import_version: int | None
    objectives: Objectives | None

    @property
    def endpoint(self) -> Endpoint:
        return self.view.row


def load_subjects(views: Sequence[EndpointView], now: datetime) -> list[ForecastSubject]:
    """Return the subject of each endpoint's forecast, in order, without reading history."""
    rows, start = [view.row for view in views], _window_start(now) - LOOKBACK
    sweeps, benchmarks, imports = recent_sweeps(rows), benchmark_periods(rows, start), ImportVersions.load()
    changes = Change.objects.filter(
        AnyOf("endpoint_id", [row.pk for row in rows]), kind__in=CAPACITY_TRAITS, at__gte=start
    ).order_by()
    changed_at = dict(changes.values_list("endpoint_id").annotate(Max("at")))
    subjects = []
    for view, row in zip(views, rows, strict=True):
        queue = row.platform.snapshot.queue if row.platform.snapshot else None
        subjects.append(
            ForecastSubject(
                view=view,
                name=row.name,
                replicas=queue.max_workers if queue else len(serving_replicas(view)),
                is_serverless=queue is not None,
                is_split=view.is_split,
                sweep_choice=choose_sweep(view, sweeps[row.pk]),
                changed_at=changed_at.get(row.pk),
                benchmarks=benchmarks[row.pk],
                import_version=imports.of_endpoint(row),
                objectives=row.spec.objectives,
            )
        )
    return subjects


def load_inputs(subjects: Sequence[ForecastSubject], now: datetime) -> Iterator[ForecastInputs]:
    """Yield the inputs of each subject's forecast, in order.

    The current window is left out, since its few samples could make a false peak.
    """
    end = _window_start(now)
    loads = iter_loads([subject.endpoint for subject in subjects], end - LOOKBACK, end)
    for subject, (row, load) in zip(subjects, loads, strict=True):
        yield ForecastInputs(
            name=subject.name,
            load=load,
            replicas=subject.replicas,
            min_ready=row.spec.min_ready,
            is_serverless=subject.is_serverless,
            is_split=subject.is_split,
            sweep=subject.sweep_choice.sweep,
            sweep_warning=subject.sweep_choice.warning,
            changed_at=subject.changed_at,
            find_limit=partial(load_limit_of, subject.view, changed_at=subject.changed_at, now=end),
        )


def _window_start(now: datetime) -> datetime:
    return datetime.fromtimestamp(now.timestamp() // STEP_SECONDS * STEP_SECONDS, UTC)
