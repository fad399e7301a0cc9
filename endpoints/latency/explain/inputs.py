"""What an explanation is computed from: each replica's traffic and GPU readings, in a span and before it."""

from collections.abc import Sequence
from dataclasses import dataclass

from endpoints.latency.served import ServedTraffic
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import Launch


@dataclass(frozen=True)
class GpuReadings:
    """A GPU's mean readings in a span, while it had work."""

    sm_clock_mhz: float | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None
    memory_used_bytes: float | None = None
    throttled_share: float = 0  # of the readings: slowed by heat or the power brake
    other_processes: float = 0  # the mean number of programs on it, besides one


@dataclass(frozen=True)
class GpuHistory:
    label: str  # such as "GPU 0 of gpu-1"
    before: GpuReadings
    during: GpuReadings
    throttle_reasons: Sequence[str] = ()  # in its newest report
    neighbours: Sequence[str] = ()  # the other processes in its newest report
    lists_processes: bool = False  # whether its node can tell which processes use it


@dataclass(frozen=True)
class ReplicaHistory:
    """A replica's traffic in steps of equal length, which are the same for every replica. Oldest first."""

    name: str
    before: Sequence[ServedTraffic]
    during: Sequence[ServedTraffic]
    launch: Launch | None = None  # its settings in the span
    gpus: Sequence[GpuHistory] = ()


@dataclass(frozen=True)
class Comparison:
    replicas: Sequence[ReplicaHistory]
    engine: str | None = None
    changes: Sequence[str] = ()  # changes of flags, image, version or driver between the baseline and the span's end
    restarts: Sequence[str] = ()  # restarts in that time
    config_format: ConfigFormat = ConfigFormat.FLAGS
    is_probed: bool = False  # the latencies are those of generation probes, as the engine publishes none
    version: str | None = None  # of the engine that the replicas run now, which decides how advice spells settings
