"""Gives the forecasts of the whole fleet. A large fleet's are precomputed, since each reads eight weeks of history."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from endpoints.snapshot import FleetSnapshot
from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity import precomputed
from gpulse.capacity.forecast.endpoint import BaseForecast, base_forecast
from gpulse.capacity.forecast.inputs import ForecastSubject, load_inputs, load_subjects
from gpulse.capacity.forecast.schemas import EndpointForecast, ExhaustionStatus, ForecastQuery
from gpulse.capacity.load import STEP_SECONDS
from gpulse.capacity.models import PrecomputedResult
from gpulse.capacity.right_sizing.schemas import LimitResult

REFRESH_EVERY = timedelta(hours=1)
_MAX_AGE = 2 * REFRESH_EVERY  # an older forecast means that the job has stopped
_KEY_PREFIX = "forecast:"
_ENDPOINTS_PER_BATCH = 10
_MAX_LIMITS_PER_REQUEST = precomputed.SMALL_FLEET_ENDPOINTS  # modelling more endpoints' latency is left to the job
_LIMIT_PENDING = LimitResult(problem="Its latency has not been modelled yet, which takes a few minutes.")
_CACHING_SECONDS = 90  # the job runs at least once in this time
_URGENCY = {status: rank for rank, status in enumerate(ExhaustionStatus)}


def fleet_forecasts(snapshot: FleetSnapshot, headroom_percent: float) -> list[EndpointForecast]:
    """Return every endpoint's forecast, the most urgent first."""
    query = ForecastQuery(headroom_percent=headroom_percent)
    forecasts = [
        base.for_query(query, view.row.spec.min_ready)
        for view, base in zip(snapshot.endpoints, base_forecasts(snapshot), strict=True)
    ]
    return sorted(forecasts, key=lambda forecast: (_URGENCY[forecast.run_out.status], str(forecast.run_out.earliest)))


def base_forecasts(snapshot: FleetSnapshot) -> list[BaseForecast]:
    """Return the base forecast of each endpoint, in order. Those that are not stored are computed at once."""
    subjects, now = load_subjects(snapshot.endpoints, snapshot.now), snapshot.now
    results = precomputed.load(_input_hashes(subjects), now)
    forecasts = {key: _parsed(result) for key, result in results.items() if now - result.computed_at <= _MAX_AGE}
    missing = [subject for subject in subjects if _key(subject) not in forecasts]
    for batch in _batches(missing):
        forecasts |= _computed(batch, now, with_limits=len(missing) <= _MAX_LIMITS_PER_REQUEST)
    return [forecasts[_key(subject)] for subject in subjects]


def refresh_steps(snapshot: FleetSnapshot) -> Iterator[None]:
    """Compute the forecasts that are missing or due, yielding after each batch so that the caller can pause or stop."""
    subjects, now = load_subjects(snapshot.endpoints, snapshot.now), snapshot.now
    input_hashes = _input_hashes(subjects)
    precomputed.delete_others(_KEY_PREFIX, input_hashes)
    results = precomputed.load(input_hashes, now)
    missing = [subject for subject in subjects if _key(subject) not in results]
    due = [subject for subject in subjects if (result := results.get(_key(subject))) and _is_due(subject, result, now)]
    due.sort(key=lambda subject: results[_key(subject)].computed_at)
    for batch in _batches([*missing, *due]):
        precomputed.save(
            PrecomputedResult(key, input_hashes[key], now, forecast.model_dump_json().encode())
            for key, forecast in _computed(batch, now).items()
        )
        yield


def cache_load_limits(now: datetime) -> None:
    """At the start of a window, model a small fleet's latency, so that this process's next request need not."""
    if now.timestamp() % STEP_SECONDS < _CACHING_SECONDS:
        snapshot = load_snapshot(now)
        base_forecasts(snapshot)
        snapshot.release_references()


def _is_due(subject: ForecastSubject, result: PrecomputedResult, now: datetime) -> bool:
    """Return whether the endpoint's turn has come since the result was computed.

    Each endpoint has its own minute of the hour, which spreads the work. An endpoint whose present settings have been
    measured for under an hour has a turn in every window, so that its first figures show soon.
    """
    period = REFRESH_EVERY.total_seconds()
    if _parsed(result).measured_seconds < period:
        period = STEP_SECONDS
    offset = 60 * subject.endpoint.pk
    return (result.computed_at.timestamp() + offset) // period != (now.timestamp() + offset) // period


def _computed(subjects: Sequence[ForecastSubject], now: datetime, with_limits: bool = True) -> dict[str, BaseForecast]:
    inputs = load_inputs(subjects, now)
    if not with_limits:
        inputs = (replace(each, find_limit=lambda _: _LIMIT_PENDING) for each in inputs)
    return dict(zip(map(_key, subjects), map(base_forecast, inputs), strict=True))


def _parsed(result: PrecomputedResult) -> BaseForecast:
    return BaseForecast.model_validate_json(bytes(result.data))


def _key(subject: ForecastSubject) -> str:
    return f"{_KEY_PREFIX}{subject.endpoint.pk}"


def _input_hashes(subjects: Sequence[ForecastSubject]) -> dict[str, str]:
    return {_key(subject): precomputed.hash_inputs(subject) for subject in subjects}


def _batches(subjects: Sequence[ForecastSubject]) -> Iterator[Sequence[ForecastSubject]]:
    return (subjects[at : at + _ENDPOINTS_PER_BATCH] for at in range(0, len(subjects), _ENDPOINTS_PER_BATCH))
