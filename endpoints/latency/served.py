"""What one or more replicas served in a span of time, without gpulse's own probes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpulse.clients.metrics import HistogramName
from gpulse.common.histogram import Distribution


@dataclass(frozen=True, slots=True)
class ServedTraffic:
    """Users' traffic in a span. Whatever the engine does not publish is left out of the dictionaries."""

    seconds: float = 0  # how much of the span was observed; of several replicas, the longest
    distributions: dict[HistogramName, Distribution] = field(default_factory=dict)
    # The increases of `completed`, `failed`, `preemptions`, `prompt_tokens`, `generation_tokens` and each CounterName.
    counters: dict[str, float] = field(default_factory=dict)
    # The mean and the peak of `running`, `waiting` and `kv_usage` (0 to 1). Only a single replica's traffic has them.
    means: dict[str, float] = field(default_factory=dict)
    peaks: dict[str, float] = field(default_factory=dict)
    adds_prefill: bool = False  # its TTFT and end-to-end latency are estimated from two roles' histograms

    def distribution(self, name: HistogramName) -> Distribution:
        return self.distributions.get(name) or Distribution()

    def rate(self, counter: str) -> float | None:
        """Return the counter's increase per second."""
        return self.counters[counter] / self.seconds if self.seconds and counter in self.counters else None

    @classmethod
    def across_replicas(cls, parts: Sequence["ServedTraffic"]) -> "ServedTraffic":
        """Merge the traffic that several replicas served in the same span."""
        return cls(max((part.seconds for part in parts), default=0), _distributions(parts), _counters(parts))

    @classmethod
    def across_time(cls, parts: Sequence["ServedTraffic"]) -> "ServedTraffic":
        """Merge the traffic of consecutive spans."""
        means, peaks = {}, {}
        for gauge in {gauge for part in parts for gauge in part.means}:
            known = [part for part in parts if gauge in part.means]
            if seconds := sum(part.seconds for part in known):
                means[gauge] = sum(part.means[gauge] * part.seconds for part in known) / seconds
                peaks[gauge] = max(part.peaks[gauge] for part in known)
        return cls(sum(part.seconds for part in parts), _distributions(parts), _counters(parts), means, peaks)


def _distributions(parts: Sequence[ServedTraffic]) -> dict[HistogramName, Distribution]:
    names = {name for part in parts for name in part.distributions}
    return {name: Distribution.merged(part.distribution(name) for part in parts) for name in names}


def _counters(parts: Sequence[ServedTraffic]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for part in parts:
        for name, increase in part.counters.items():
            sums[name] += increase
    return dict(sums)
