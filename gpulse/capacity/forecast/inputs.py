"""Gathers from the database what the assessment of each endpoint needs."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from django.db.models import Max

from endpoints.models import Change, State
from endpoints.snapshot import EndpointView, FleetSnapshot, ReplicaView
from gpulse.capacity.benchmarks.queries import CAPACITY_TRAITS, last_sweeps
from gpulse.capacity.forecast.endpoint import ForecastInputs, forecast_endpoint
from gpulse.capacity.forecast.schemas import EndpointForecast, ExhaustionStatus, ForecastQuery
from gpulse.capacity.load import STEP_SECONDS, iter_loads

LOOKBACK = timedelta(weeks=8)


def serving_replicas(view: EndpointView) -> list[ReplicaView]:
    """One that is down counts, since it is meant to come back. A router does not."""
    replicas = [one for one in view.replicas if one.row.state != State.DRAINING]
    return [one for one in replicas if one.runs_engine] or replicas


def load_inputs(views: Sequence[EndpointView], now: datetime) -> Iterator[ForecastInputs]:
    """In the order of `views`. The window that is under way is left out, since a few readings make a false peak."""
    rows, end = (
        [view.row for view in views],
        datetime.fromtimestamp(now.timestamp() // STEP_SECONDS * STEP_SECONDS, UTC),
    )
    sweeps = last_sweeps(rows)
    changes = Change.objects.filter(endpoint__in=rows, kind__in=CAPACITY_TRAITS, at__gte=end - LOOKBACK).order_by()
    changed_at = dict(changes.values_list("endpoint_id").annotate(Max("at")))
    for view, (row, load) in zip(views, iter_loads(rows, end - LOOKBACK, end), strict=True):
        queue = row.platform.snapshot.queue if row.platform.snapshot else None
        yield ForecastInputs(
            name=row.name,
            load=load,
            replicas=queue.max_workers if queue else len(serving_replicas(view)),
            min_ready=row.spec.min_ready,
            is_serverless=queue is not None,
            sweep=sweeps.get(row.pk),
            changed_at=changed_at.get(row.pk),
        )


def fleet_forecasts(picture: FleetSnapshot, headroom_percent: float) -> list[EndpointForecast]:
    """The most pressing first."""
    question = ForecastQuery(headroom_percent=headroom_percent)
    found = [forecast_endpoint(subject, question) for subject in load_inputs(picture.endpoints, picture.now)]
    return sorted(found, key=lambda one: ([*ExhaustionStatus].index(one.run_out.status), str(one.run_out.earliest)))
