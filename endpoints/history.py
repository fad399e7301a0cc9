"""Defines which of a replica's readings are stored as time series. The column names are a stored format."""

from datetime import datetime

from django.db.models import Q

from endpoints.models import Endpoint, Replica
from endpoints.observations.observation import Observation
from endpoints.observations.traffic import ProbeTraffic
from endpoints.serverless.queue_record import billed_workers
from endpoints.spec import Timing
from gpulse.clients.generation_probe import Generation, ProbeOutcome
from gpulse.clients.health_check import Health
from gpulse.clients.metrics import Metrics
from gpulse.core.models import Sample
from gpulse.core.timeseries import query, store

# Column name -> the unit in which its value is stored as an integer.
CHECK_FIELDS = {
    "up": 0.001,
    "waiting": 0.1,
    "running": 0.1,
    "kv_usage_percent": 0.1,
    "tokens_per_second": 0.1,
    "prompt_tokens_per_second": 0.1,
    "requests_per_second": 0.001,
    "preemptions_per_second": 0.001,
    "served_ttft_ms": 0.1,
    "served_itl_ms": 0.01,
    "served_request_ms": 0.1,
}
GENERATION_FIELDS = {"answered": 0.001, "ttft_ms": 0.1, "itl_ms": 0.01, "total_ms": 0.1}
QUEUE_FIELDS = {"waiting": 0.1, "running": 0.1, "billed_workers": 0.1}
REPLICAS = "replicas"
IMPORTED_FIELDS = {REPLICAS: 0.001} | {
    name: CHECK_FIELDS[name]
    for name in ("requests_per_second", "prompt_tokens_per_second", "tokens_per_second", "running", "waiting")
}
_RATES = {
    "prompt_tokens_per_second": "prompt_tokens",
    "requests_per_second": "completed",
    "preemptions_per_second": "preemptions",
}


def queue_series(endpoint: Endpoint) -> str:
    return f"queue:{endpoint.pk}"


def imported_series(endpoint: Endpoint) -> str:
    """Return the name of the series that holds imported totals over all replicas. It has rollups only."""
    return f"imported:{endpoint.pk}"


def check_sample(replica: Replica, earlier: Observation, current: Observation, at: datetime) -> Sample:
    """Return the sample for one health check, given the replica's observation before and after the check."""
    is_unknown = not current.is_answering and (current.health == Health.OFFLINE or current.silent_since is not None)
    values: dict[str, float | None] = {"up": None if is_unknown else current.is_answering}
    if metrics := current.current_metrics:
        kv_percent = None if metrics.kv_usage is None else 100 * metrics.kv_usage
        values |= {"waiting": metrics.total("waiting"), "running": metrics.total("running")}
        values |= {"kv_usage_percent": kv_percent, "tokens_per_second": current.tokens_per_second}
        has_restarted = current.restarts and current.restarts[-1].at == at
        if earlier.metrics and not has_restarted and (seconds := earlier.seconds_since_reading(at)):
            values |= _served_between(earlier.metrics, metrics, seconds, earlier.own)
    return _sample(replica.check_series, at, values, CHECK_FIELDS)


def _served_between(
    earlier: Metrics, later: Metrics, seconds: float, probe_traffic: ProbeTraffic
) -> dict[str, float | None]:
    """Return the rates and mean latencies of users' requests between two readings of the metrics."""
    increases = {name: probe_traffic.served(earlier, later, counter) for name, counter in _RATES.items()}
    rates = {name: None if increase is None else increase / seconds for name, increase in increases.items()}
    return rates | {
        f"served_{name}_ms": probe_traffic.served_ms(earlier, later, name) for name in ("ttft", "itl", "request")
    }


def generation_sample(replica: Replica, result: Generation, at: datetime) -> Sample:
    values = {"answered": result.outcome == ProbeOutcome.ANSWERED, **result.model_dump(include=set(GENERATION_FIELDS))}
    return _sample(replica.generation_series, at, values, GENERATION_FIELDS)


def queue_samples(endpoint: Endpoint, at: datetime) -> list[Sample]:
    record, snapshot = endpoint.platform.queue, endpoint.platform.snapshot
    if not (record and snapshot and snapshot.queue):
        return []
    counts = (record.waiting, record.running, billed_workers(snapshot.queue))
    return [_sample(queue_series(endpoint), at, dict(zip(QUEUE_FIELDS, counts, strict=True)), QUEUE_FIELDS)]


def _sample(series: str, at: datetime, values: dict[str, float | None], units: dict[str, float]) -> Sample:
    return store.sample(series, at, {name: value / units[name] for name, value in values.items() if value is not None})


def history_of(endpoint: Endpoint, start: datetime, end: datetime) -> query.History:
    """Return the chart lines of the endpoint's replicas, and of its serverless queue if it has one."""
    timing, lines = endpoint.timing(Timing.load()), []
    for replica in endpoint.replicas.filter(Q(retired_at=None) | Q(retired_at__gt=start)):
        for series, interval, fields in (
            (replica.check_series, timing.interval, CHECK_FIELDS),
            (replica.generation_series, timing.probe_interval, GENERATION_FIELDS),
        ):
            reader = query.SeriesReader(series, start, end, interval)
            lines += [reader.line(name, metric=name, subject=replica.key, scale=unit) for name, unit in fields.items()]
    if endpoint.platform.queue:
        reader = query.SeriesReader(queue_series(endpoint), start, end, timing.interval)
        lines += [reader.line(name, metric=name, subject="queue", scale=unit) for name, unit in QUEUE_FIELDS.items()]
    return query.History(start_ms=store.to_ms(start), end_ms=store.to_ms(end), lines=lines)
