"""Measures an endpoint's recent latency: from users' requests if the engine counts them, and else from probes."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from statistics import fmean, median, median_low

from endpoints.models import State
from endpoints.observations.traffic_buckets import WINDOW, TrafficBucket
from endpoints.snapshot import EndpointView, ReplicaView
from gpulse.clients.generation_probe import ProbeOutcome

MIN_SECONDS = WINDOW.total_seconds() / 2
LATENCY_NAMES = {"ttft": "time to first token (TTFT)", "itl": "inter-token latency (ITL)"}
SERVED = "served"
PROBES = "probes"
_SOURCES = {SERVED: "its users' requests", PROBES: "generation probes"}
_SERVING_STATES = (State.SERVING, State.SATURATED, State.DEGRADED)
_MIN_TIMED = 20
_MIN_PROBES = 5


@dataclass(frozen=True)
class LatencyReading:
    ms: float
    source: str
    samples: float
    latest_ms: float  # the higher of the last two measurements

    @property
    def basis(self) -> str:
        return f"It is measured on {_SOURCES[self.source]}, from {self.samples:.0f} timings."


def serving_replicas(endpoint: EndpointView) -> list[ReplicaView]:
    return [
        replica
        for replica in endpoint.probed
        if replica.row.state in _SERVING_STATES and replica.observation.is_answering
    ]


def is_idle_on_purpose(endpoint: EndpointView) -> bool:
    """Return whether the endpoint is asleep or scaled to zero, which clears any alert about its load."""
    return endpoint.row.state in (State.SCALED_TO_ZERO, State.SLEEPING)


def buckets_of(replicas: Iterable[ReplicaView]) -> list[TrafficBucket]:
    return [
        bucket for replica in replicas if replica.observation.current_metrics for bucket in replica.observation.tallies
    ]


def total(buckets: Iterable[TrafficBucket], name: str) -> float:
    return sum(bucket.sums.get(name, 0) for bucket in buckets)


def by_minute(buckets: Iterable[TrafficBucket], having: str) -> list[list[TrafficBucket]]:
    minutes: dict[datetime, list[TrafficBucket]] = defaultdict(list)
    for bucket in buckets:
        minutes[bucket.minute].append(bucket)
    return [minute for _, minute in sorted(minutes.items()) if total(minute, having)]


def is_lasting(minutes: Iterable[list[TrafficBucket]]) -> bool:
    return sum(max(bucket.seconds for bucket in minute) for minute in minutes) >= MIN_SECONDS


def goes_on(troubled: Iterable[TrafficBucket], buckets: Iterable[TrafficBucket]) -> bool:
    """Return whether any of the `troubled` buckets is among the two latest minutes.

    This tells a current problem from a burst that has ended but is still in the rule's window.
    """
    latest = sorted({bucket.minute for bucket in buckets})[-2:]
    return any(bucket.minute in latest for bucket in troubled)


def served_timing(replicas: list[ReplicaView], latency: str) -> LatencyReading | None:
    """Return the median of the per-minute mean latencies, so that a few long prompts do not skew the result."""
    count = f"{latency}_count"
    minutes = by_minute(buckets_of(replicas), count)
    samples = sum(total(minute, count) for minute in minutes)
    if samples < _MIN_TIMED or not is_lasting(minutes):
        return None
    means = [total(minute, f"{latency}_ms") / total(minute, count) for minute in minutes]
    return LatencyReading(median_low(means), SERVED, samples, max(means[-2:]))


def probed_timing(replicas: list[ReplicaView], latency: str) -> LatencyReading | None:
    medians, latest = [], []
    for replica in replicas:
        results = [probe.result for probe in replica.observation.probes[-_MIN_PROBES:]]
        values = [getattr(result, f"{latency}_ms") for result in results if result.outcome == ProbeOutcome.ANSWERED]
        if len(values) == _MIN_PROBES and None not in values:
            medians.append(median(values))
            latest.append(max(values[-2:]))
    return LatencyReading(fmean(medians), PROBES, _MIN_PROBES * len(medians), fmean(latest)) if medians else None


def describe_ms(ms: float) -> str:
    return f"{ms:.0f} ms" if ms < 1000 else f"{ms / 1000:.1f} s"


def latency_fix(replicas: list[ReplicaView], latency: str) -> str:
    if any(replica.row.state == State.SATURATED for replica in replicas):
        return "Requests are queueing: add replicas, or limit what its clients send."
    if latency == "ttft":
        return (
            "Look for longer prompts, a colder prefix cache or a throttled GPU. If the load is here to stay, add"
            " replicas or raise --max-num-batched-tokens."
        )
    return (
        "Look for a throttled or shared GPU. If the batches have grown, add replicas, or lower --max-num-seqs or"
        " --max-num-batched-tokens."
    )
