"""How well an endpoint has served lately: by its users' requests where the engine counts them, else by our probes."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from statistics import fmean, median, median_low

from endpoints.models import State
from endpoints.observations.traffic_buckets import WINDOW, Tally
from endpoints.snapshot import EndpointView, ReplicaView
from gpulse.clients.generation_probe import Outcome

LEAST_SECONDS = WINDOW.total_seconds() / 2
NAMES = {"ttft": "time to first token", "itl": "time between tokens"}
SERVED, PROBES = "served", "probes"
_SOURCES = {SERVED: "its users' requests", PROBES: "our probes"}
_AT_WORK = (State.SERVING, State.SATURATED, State.DEGRADED)
_LEAST_TIMED, _LEAST_PROBES = 20, 5


@dataclass(frozen=True)
class Timing:
    ms: float
    source: str
    samples: float
    latest_ms: float  # the higher of the last two

    @property
    def basis(self) -> str:
        return f"It is measured on {_SOURCES[self.source]}, from {self.samples:.0f} timings."


def at_work(endpoint: EndpointView) -> list[ReplicaView]:
    return [one for one in endpoint.probed if one.row.state in _AT_WORK and one.observation.is_answering]


def is_resting(endpoint: EndpointView) -> bool:
    """It is meant to serve nobody now, which ends any trouble with its load."""
    return endpoint.row.state in (State.SCALED_TO_ZERO, State.SLEEPING)


def tallies_of(replicas: Iterable[ReplicaView]) -> list[Tally]:
    return [tally for one in replicas if one.observation.current_metrics for tally in one.observation.tallies]


def total(tallies: Iterable[Tally], name: str) -> float:
    return sum(tally.sums.get(name, 0) for tally in tallies)


def by_minute(tallies: Iterable[Tally], having: str) -> list[list[Tally]]:
    minutes: dict[datetime, list[Tally]] = defaultdict(list)
    for tally in tallies:
        minutes[tally.minute].append(tally)
    return [minute for _, minute in sorted(minutes.items()) if total(minute, having)]


def is_lasting(minutes: Iterable[list[Tally]]) -> bool:
    return sum(max(tally.seconds for tally in minute) for minute in minutes) >= LEAST_SECONDS


def goes_on(troubled: Iterable[Tally], tallies: Iterable[Tally]) -> bool:
    """A burst stays in the window after it has ended, and must not seem to last for that long."""
    latest = sorted({tally.minute for tally in tallies})[-2:]
    return any(tally.minute in latest for tally in troubled)


def served_timing(replicas: list[ReplicaView], latency: str) -> Timing | None:
    """The mean of the middle minute, which a few long prompts do not move."""
    count = f"{latency}_count"
    minutes = by_minute(tallies_of(replicas), count)
    samples = sum(total(minute, count) for minute in minutes)
    if samples < _LEAST_TIMED or not is_lasting(minutes):
        return None
    means = [total(one, f"{latency}_ms") / total(one, count) for one in minutes]
    return Timing(median_low(means), SERVED, samples, max(means[-2:]))


def probed_timing(replicas: list[ReplicaView], latency: str) -> Timing | None:
    medians, latest = [], []
    for replica in replicas:
        results = [probe.result for probe in replica.observation.probes[-_LEAST_PROBES:]]
        values = [getattr(one, f"{latency}_ms") for one in results if one.outcome == Outcome.ANSWERED]
        if len(values) == _LEAST_PROBES and None not in values:
            medians.append(median(values))
            latest.append(max(values[-2:]))
    return Timing(fmean(medians), PROBES, _LEAST_PROBES * len(medians), fmean(latest)) if medians else None


def describe_ms(ms: float) -> str:
    return f"{ms:.0f} ms" if ms < 1000 else f"{ms / 1000:.1f} s"


def latency_fix(replicas: list[ReplicaView], latency: str) -> str:
    if any(one.row.state == State.SATURATED for one in replicas):
        return "Requests are queueing: add replicas, or limit what its clients send."
    if latency == "ttft":
        return (
            "Look for longer prompts, a colder prefix cache or a throttled card. If the load is here to stay, add"
            " replicas or raise --max-num-batched-tokens."
        )
    return (
        "Look for a throttled or shared card. If the batches have grown, add replicas, or lower --max-num-seqs or"
        " --max-num-batched-tokens."
    )
