"""What a server did for its users in each of the last few minutes, which is what lasting trouble is judged by."""

from datetime import datetime, timedelta

from pydantic import BaseModel

from endpoints.observations.traffic import ProbeTraffic
from gpulse.clients.metrics import Metrics

WINDOW = timedelta(minutes=5)
LATENCIES = ("ttft", "itl")


class TrafficBucket(BaseModel):
    """Of the readings that fell in one minute, without our own probes. What the engine does not count is left out."""

    minute: datetime
    seconds: float = 0
    sums: dict[str, float] = {}
    peak_kv_usage: float | None = None


def with_reading(
    tallies: list[TrafficBucket], earlier: Metrics, later: Metrics, own: ProbeTraffic, seconds: float, at: datetime
) -> list[TrafficBucket]:
    minute = at.replace(second=0, microsecond=0)
    so_far = next((one for one in tallies if one.minute == minute), TrafficBucket(minute=minute))
    rises = _increases(earlier, later, own)
    tally = TrafficBucket(
        minute=minute,
        seconds=so_far.seconds + seconds,
        sums=so_far.sums | {name: round(so_far.sums.get(name, 0) + rise, 2) for name, rise in rises.items()},
        peak_kv_usage=max((one for one in (so_far.peak_kv_usage, later.kv_usage) if one is not None), default=None),
    )
    return [*(one for one in tallies if minute - WINDOW < one.minute < minute), tally]


def _increases(earlier: Metrics, later: Metrics, own: ProbeTraffic) -> dict[str, float]:
    counters = ("completed", "preemptions", "prompt_tokens", "generation_tokens")
    rises = {name: own.served(earlier, later, name) for name in counters}
    # One failure may show in either counter, or in both.
    failures = (own.served(earlier, later, name) for name in ("failed", "server_errors"))
    rises["failed"] = max((rise for rise in failures if rise is not None), default=None)
    for name in LATENCIES:
        mean_ms, count = own.served_ms(earlier, later, name), own.served(earlier, later, f"{name}_count")
        if mean_ms is not None and count:
            rises |= {f"{name}_ms": mean_ms * count, f"{name}_count": count}
    return {name: rise for name, rise in rises.items() if rise is not None}
