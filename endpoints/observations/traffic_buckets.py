"""Sums users' traffic in one-minute buckets, over the window that the latency, error and KV cache rules look at."""

from datetime import datetime, timedelta

from pydantic import BaseModel

from endpoints.observations.traffic import ProbeTraffic
from gpulse.clients.metrics import Metrics

WINDOW = timedelta(minutes=5)
LATENCIES = ("ttft", "itl")


class TrafficBucket(BaseModel):
    """One minute of traffic, without gpulse's own probes. Counters that the engine lacks are left out."""

    minute: datetime
    seconds: float = 0
    sums: dict[str, float] = {}
    peak_kv_usage: float | None = None


def with_reading(
    buckets: list[TrafficBucket],
    earlier: Metrics,
    later: Metrics,
    probe_traffic: ProbeTraffic,
    seconds: float,
    at: datetime,
) -> list[TrafficBucket]:
    """Return the buckets with the traffic between two readings added, and with expired buckets dropped."""
    minute = at.replace(second=0, microsecond=0)
    current = next((bucket for bucket in buckets if bucket.minute == minute), TrafficBucket(minute=minute))
    increases = _increases(earlier, later, probe_traffic)
    updated = TrafficBucket(
        minute=minute,
        seconds=current.seconds + seconds,
        sums=current.sums
        | {name: round(current.sums.get(name, 0) + increase, 2) for name, increase in increases.items()},
        peak_kv_usage=max(
            (usage for usage in (current.peak_kv_usage, later.kv_usage) if usage is not None), default=None
        ),
    )
    return [*(bucket for bucket in buckets if minute - WINDOW < bucket.minute < minute), updated]


def _increases(earlier: Metrics, later: Metrics, probe_traffic: ProbeTraffic) -> dict[str, float]:
    counters = ("completed", "preemptions", "prompt_tokens", "generation_tokens")
    increases = {name: probe_traffic.served(earlier, later, name) for name in counters}
    # One failure may show in either counter, or in both.
    failures = (probe_traffic.served(earlier, later, name) for name in ("failed", "server_errors"))
    increases["failed"] = max((increase for increase in failures if increase is not None), default=None)
    for name in LATENCIES:
        mean_ms = probe_traffic.served_ms(earlier, later, name)
        count = probe_traffic.served(earlier, later, f"{name}_count")
        if mean_ms is not None and count:
            increases |= {f"{name}_ms": mean_ms * count, f"{name}_count": count}
    return {name: increase for name, increase in increases.items() if increase is not None}
