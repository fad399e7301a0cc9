"""Loads the inputs of each endpoint's forecast from the database."""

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
    """Return the replicas that count as capacity.

    A replica that is down counts, since it should come back. A router does not count.
    """
    replicas = [replica for replica in view.replicas if replica.row.state != State.DRAINING]
    return [replica for replica in replicas if replica.runs_engine] or replicas


def load_inputs(views: Sequence[EndpointView], now: datetime) -> Iterator[ForecastInputs]:
    """Yield the inputs of each endpoint, in order.

    The current window is left out, since its few samples could make a false peak.
    """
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


def fleet_forecasts(snapshot: FleetSnapshot, headroom_percent: float) -> list[EndpointForecast]:
    """Return every endpoint's forecast, the most urgent first."""
    query = ForecastQuery(headroom_percent=headroom_percent)
    forecasts = [forecast_endpoint(inputs, query) for inputs in load_inputs(snapshot.endpoints, snapshot.now)]
    return sorted(
        forecasts,
        key=lambda forecast: ([*ExhaustionStatus].index(forecast.run_out.status), str(forecast.run_out.earliest)),
    )
