"""Summarizes latency as p50, p95 and p99, for the API, pages and `gpulse status`."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from statistics import fmean

from endpoints.latency.prefill import DELAYED_BY_PREFILL, with_prefill
from endpoints.latency.recent import WINDOW
from endpoints.latency.served import ServedTraffic
from endpoints.observations.observation import Observation
from endpoints.snapshot import EndpointView, ReplicaView
from gpulse.clients.generation_probe import ProbeOutcome
from gpulse.clients.serving_roles import ServingRole
from gpulse.common.durations import describe_ms
from gpulse.common.histogram import Distribution
from gpulse.protocol.latency import LATENCY_TITLES, PERCENTS, Latency, LatencyBasis, LatencyName, Percentiles

_PROBE_FIELDS: dict[LatencyName, str] = {"ttft": "ttft_ms", "itl": "itl_ms", "e2e": "total_ms"}
_MAX_CACHED_ENDPOINTS = 20_000
_UNKNOWN = Latency()

Measured = tuple[Percentiles, LatencyBasis]
# Endpoint id -> the minute and the row versions that its summaries hold for, and the summaries by their replicas' ids.
_cache: dict[int, tuple[tuple[int, ...], dict[tuple[int, ...], Latency]]] = {}


def endpoint_latency(endpoint: EndpointView, now: datetime) -> Latency:
    """Return the latency of the last five minutes, over all of the endpoint's replicas. Do not change the result."""
    return _cached(endpoint, [*endpoint.probed, *endpoint.counted(endpoint.retired)], now, endpoint.added_prefill)


def replica_latency(replica: ReplicaView, now: datetime) -> Latency:
    """Return the replica's latency in the last five minutes. Do not change the result."""
    return _cached(replica.endpoint, [replica], now)


def served_latency(traffic: ServedTraffic) -> Latency:
    """Return the latency of users' requests in any span."""
    distributions = {name: _with_buckets(traffic.distribution(name)) for name in LATENCY_TITLES}
    return _joined({name: _served(values) for name, values in distributions.items() if values.count}, traffic, [])


def _cached(
    endpoint: EndpointView, replicas: Sequence[ReplicaView], now: datetime, prefill: Sequence[ReplicaView] = ()
) -> Latency:
    """Return the summary, which is computed again only after a new reading or in a new minute."""
    if endpoint.is_stale:
        return _UNKNOWN
    version = (int(now.timestamp() // 60), *(server.row.row_version for server in endpoint.servers))
    entry = _cache.get(endpoint.row.pk)
    if entry is None or entry[0] != version:
        if len(_cache) >= _MAX_CACHED_ENDPOINTS:
            _cache.clear()
        entry = _cache[endpoint.row.pk] = (version, {})
    summaries, ids = entry[1], tuple(replica.row.pk for replica in (*replicas, *prefill))
    if ids not in summaries:
        summaries[ids] = _recent_latency(replicas, prefill, now)
    return summaries[ids]


def _recent_latency(replicas: Sequence[ReplicaView], prefill: Sequence[ReplicaView], now: datetime) -> Latency:
    observations = [replica.observation for replica in replicas]
    totals = [observation.recent.total_of(LATENCY_TITLES, now) for observation in observations]
    traffic = ServedTraffic.across_replicas(totals)
    if prefill:
        waits = [replica.observation.recent.total_of(["ttft"], now) for replica in prefill]
        traffic = with_prefill(traffic, ServedTraffic.across_replicas(waits))
    measured: dict[LatencyName, Measured] = {}
    notes, means = _dropped_histograms([*replicas, *prefill]), []
    for name, title in LATENCY_TITLES.items():
        everything = traffic.distribution(name)
        served = _with_buckets(everything)
        if served.count or any(_publishes(observation, name) for observation in observations):
            was_read = served.count or traffic.seconds
            measured[name] = _served(served) if was_read else (Percentiles(), LatencyBasis(source="served"))
            if left_out := everything.count - served.count:
                notes.append(f"{title} percentiles leave out {left_out:,} values that were read without a histogram.")
            continue
        if timings := _probe_timings(observations, name, now):
            measured[name] = _probed(timings)
        if (mean := everything.mean) is not None:
            means.append(f"{title} {describe_ms(1000 * mean)}")
    if probed := [LATENCY_TITLES[name] for name, (_, basis) in measured.items() if basis.source == "probes"]:
        notes.append(
            f"The engine gives no histogram of {_either(probed)} latency, so those percentiles are of gpulse's probes, "
            "not of users' requests."
        )
    is_decode = any(replica.role == ServingRole.DECODE for replica in replicas)
    if (
        is_decode
        and not traffic.adds_prefill
        and traffic.distribution("ttft").count
        and replicas[0].endpoint.added_prefill
    ):
        notes.append("TTFT and end-to-end latency exclude prefill, since they are measured at the decode replicas.")
    if means:
        notes.append(f"Users' requests have only a mean: {', '.join(means)}.")
    return _joined(measured, traffic, notes)


def _joined(measured: Mapping[LatencyName, Measured], traffic: ServedTraffic, notes: list[str]) -> Latency:
    sources = {basis.source for _, basis in measured.values()}
    ended = traffic.counters.get("completed")
    if traffic.adds_prefill:
        notes = [*notes, "TTFT and end-to-end latency are estimates: prefill's TTFT is added to decode's figures."]
        for name, (_, basis) in measured.items():
            basis.is_estimate = name in DELAYED_BY_PREFILL and basis.source == "served"
    return Latency(
        **{f"{name}_ms": percentiles for name, (percentiles, _) in measured.items()},
        source="mixed" if len(sources) > 1 else next(iter(sources), None),
        requests=None if ended is None else round(ended),
        basis={name: basis for name, (_, basis) in measured.items()},
        notes=notes,
    )


def _with_buckets(distribution: Distribution) -> Distribution:
    """Leave out the values that are known only by their sum and count."""
    if all(histogram.bounds for histogram in distribution.histograms):
        return distribution
    return Distribution(histogram for histogram in distribution.histograms if histogram.bounds)


def _publishes(observation: Observation, name: LatencyName) -> bool:
    histogram = observation.metrics.histograms.get(name) if observation.metrics else None
    return bool(histogram and histogram.bounds)


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 2)


def _served(distribution: Distribution) -> Measured:
    found = {name: estimate for name, percent in PERCENTS.items() if (estimate := distribution.percentile(percent))}
    mean = distribution.mean
    basis = LatencyBasis(
        source="served",
        count=distribution.count,
        mean_ms=None if mean is None else _ms(mean),
        bounds_ms={
            name: (_ms(estimate.low), None if math.isinf(estimate.high) else _ms(estimate.high))
            for name, estimate in found.items()
        },
    )
    return Percentiles(**{name: _ms(estimate.value) for name, estimate in found.items()}), basis


def _probe_timings(observations: Sequence[Observation], name: LatencyName, now: datetime) -> list[float]:
    """Return the sorted timings of the answered probes in the window, in milliseconds."""
    since = now - WINDOW
    timings = (
        getattr(probe.result, _PROBE_FIELDS[name])
        for observation in observations
        for probe in observation.probes
        if probe.at > since and probe.result.outcome == ProbeOutcome.ANSWERED
    )
    return sorted(timing for timing in timings if timing is not None)


def _probed(timings: Sequence[float]) -> Measured:
    """Return the nearest-rank percentiles of the sorted timings."""
    count = len(timings)
    values = {name: round(timings[math.ceil(count * percent / 100) - 1], 2) for name, percent in PERCENTS.items()}
    return Percentiles(**values), LatencyBasis(source="probes", count=count, mean_ms=round(fmean(timings), 2))


def _dropped_histograms(replicas: Sequence[ReplicaView]) -> list[str]:
    return [
        f"The `{name}` histogram{f' of {replica.row.key}' if len(replicas) > 1 else ''} was dropped: {reason}."
        for replica in replicas
        if replica.observation.metrics and not replica.row.retired_at
        for name, reason in replica.observation.metrics.dropped_histograms.items()
    ]


def _either(titles: Sequence[str]) -> str:
    *others, last = (title if title.isupper() else title.lower() for title in titles)
    return f"{', '.join(others)} or {last}" if others else last
