"""Reads the half hour in which an endpoint's replicas were busiest, and finds their load limit from it."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np
from django.conf import settings

from endpoints.latency.explain.advice import common_version
from endpoints.latency.explain.inputs import Comparison, ReplicaHistory
from endpoints.latency.history import TrafficHistory, serving_replicas
from endpoints.latency.model.samples import STEP, WARM_UP
from endpoints.snapshot import EndpointView, ReplicaView
from gpulse.capacity.forecast.schemas import LoadUnit
from gpulse.capacity.forecast.usage import MIN_WINDOWS, EndpointUsage
from gpulse.capacity.precomputed import hash_inputs
from gpulse.capacity.right_sizing.load_limit import SpanLoad, find_load_limit
from gpulse.capacity.right_sizing.observed_replica import NoLoadLimit
from gpulse.capacity.right_sizing.schemas import LimitResult
from gpulse.clients.metrics import HistogramName
from gpulse.core.timeseries.store import to_ms
from gpulse.core.timeseries.units import WINDOW_MS
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import Launch

_LOOKBACK = timedelta(days=7)
_WINDOW = timedelta(milliseconds=WINDOW_MS)
_MAX_REPLICAS = 2  # of each GPU type, whose traffic is read
_MAX_BATCHES = 6  # of replicas to read in search of some that served
_MAX_CACHED = 2000
_HISTOGRAMS: tuple[HistogramName, ...] = ("ttft", "itl", "queue", "prefill", "prompt_length", "output_length")


class _Span(NamedTuple):
    start: datetime
    end: datetime
    load: SpanLoad


# A past span's traffic does not change, and the busiest span seldom does, so most requests and jobs read nothing.
_results: dict[str, LimitResult] = {}


def load_limit_of(
    view: EndpointView, usage: EndpointUsage | None, changed_at: datetime | None, now: datetime
) -> LimitResult:
    """Return what a replica can carry with its present settings, which date from `changed_at`."""
    if usage is None or usage.unit is not LoadUnit.REQUESTS or view.row.spec.runpod:
        return LimitResult(problem="Its engine does not count and time requests.")
    earliest = now - min(_LOOKBACK, settings.RAW_RETENTION)
    earliest = max(earliest, changed_at + WARM_UP) if changed_at else earliest
    if (windows := _busiest_windows(usage, earliest)) is None:
        since = "since its settings changed" if changed_at else "yet"
        return LimitResult(problem=f"gpulse has not measured ten minutes of its traffic {since}.")
    first = datetime.fromtimestamp(usage.load.times_ms[windows.start] / 1000, UTC)
    span = _Span(max(first, earliest), first + (windows.stop - windows.start) * _WINDOW, SpanLoad.of(usage, windows))
    gpu_types = {replica.row.pk: _gpu_type(replica) for replica in view.replicas}
    row = view.row
    key = hash_inputs(row.pk, span, gpu_types, row.spec, row.traits.get("flags"), view.engine)
    if (result := _results.get(key)) is None:
        if len(_results) >= _MAX_CACHED:
            _results.clear()
        result = _results[key] = _weakest_limit(view, gpu_types, span)
    return result


def _busiest_windows(usage: EndpointUsage, earliest: datetime) -> slice | None:
    """Return the consecutive windows with the most requests for each replica, of those that gpulse measured itself."""
    load = usage.load
    is_usable = np.isfinite(usage.values) & ~load.is_imported & (load.times_ms + WINDOW_MS // 2 >= to_ms(earliest))
    rates = np.where(is_usable & (usage.per_replica > 0), usage.per_replica, 0)
    if not rates.any():
        return None
    stop = int(np.argmax(np.convolve(rates, np.ones(MIN_WINDOWS))[: len(rates)])) + 1
    start = max(stop - MIN_WINDOWS, 0)
    first = last = start + int(np.argmax(rates[start:stop]))
    while first > start and is_usable[first - 1]:
        first -= 1
    while last + 1 < stop and is_usable[last + 1]:
        last += 1
    return slice(first, last + 1)


def _weakest_limit(view: EndpointView, gpu_types: dict[int, str], span: _Span) -> LimitResult:
    """Return the limit of the weakest type of GPU, since each replica gets an even share of the load."""
    start, end, load = span
    ids_by_type, only_type = defaultdict(list), next(iter(gpu_types.values()), "")
    is_mixed = len(set(filter(None, gpu_types.values()))) > 1
    for row in sorted(serving_replicas([view.row.pk], start), key=lambda row: row.pk):
        ids_by_type[gpu_types.get(row.pk, "") if is_mixed else only_type].append(row.pk)
    limits = {}
    for gpu_type, ids in ids_by_type.items():
        if gpu_type or not is_mixed:
            try:
                limits[gpu_type] = find_load_limit(_traffic(view, ids, start, end), view.row.spec.objectives, load)
            except NoLoadLimit as problem:
                return LimitResult(problem=str(problem))
    if not limits:
        return LimitResult(problem="gpulse sees none of its replicas.")
    weakest, limit = min(limits.items(), key=lambda pair: pair[1].rate or 0)
    limit.assumptions.append(f"Latency and bursts are those of {start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M} UTC.")
    if is_mixed:
        limit.weakest_replica_id = ids_by_type[weakest][0]
        limit.warnings.append(f"Its replicas have different GPUs. Each is sized as one on {weakest}, the weakest.")
    return LimitResult(limit)


def _traffic(view: EndpointView, ids: Sequence[int], start: datetime, end: datetime) -> Comparison:
    """Return the traffic of the first few of the replicas that served in the span."""
    interval, launches = view.timing.interval, {replica.row.pk: _launch(replica) for replica in view.replicas}
    step, any_launch = interval * -(-STEP // interval), next(filter(None, launches.values()), None)
    replicas: list[ReplicaHistory] = []
    for first in range(0, len(ids), _MAX_REPLICAS)[:_MAX_BATCHES]:
        batch = ids[first : first + _MAX_REPLICAS]
        history = TrafficHistory(batch, start, end, only=_HISTOGRAMS)
        for pk in batch:
            steps = history.steps(step, pk)
            if any(served.distributions or served.counters.get("completed") for served in steps):
                replicas.append(ReplicaHistory(str(pk), (), steps, launches.get(pk) or any_launch))
        if replicas:
            config_format, version = view.config_format or ConfigFormat.FLAGS, common_version(view.servers)
            return Comparison(replicas, view.engine, config_format=config_format, version=version)
    raise NoLoadLimit("No latency is stored for its busiest half hour.")


def _launch(replica: ReplicaView) -> Launch | None:
    return next((engine.launch for engine in replica.engines), None) or replica.declared_launch


def _gpu_type(replica: ReplicaView) -> str:
    gpus = replica.gpus
    names = " and ".join(sorted({gpu.name for gpu in gpus}))
    return f"{len(gpus)} \N{MULTIPLICATION SIGN} {names}" if len(gpus) > 1 else names
