"""Latency percentiles as the API gives them. It imports no Django, so that `gpulse status --server` can read them."""

from typing import Literal

from pydantic import BaseModel, Field

from gpulse.common.durations import describe_ms

LatencyName = Literal["ttft", "itl", "e2e"]
PercentileName = Literal["p50", "p95", "p99"]
LatencySource = Literal["served", "probes"]

LATENCY_TITLES: dict[LatencyName, str] = {"ttft": "TTFT", "itl": "ITL", "e2e": "End-to-end"}
PERCENTS: dict[PercentileName, int] = {"p50": 50, "p95": 95, "p99": 99}


class Percentiles(BaseModel):
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None


class LatencyBasis(BaseModel):
    """Where one latency's percentiles come from, and how coarse they are."""

    source: LatencySource | None = Field(None, description="`probes` only if the engine publishes no such histogram")
    count: int | None = Field(None, description="How many values the percentiles are of. ITL may count tokens")
    mean_ms: float | None = None
    is_estimate: bool = Field(False, description="The histograms of prefill and decode replicas were combined")
    bounds_ms: dict[PercentileName, tuple[float, float | None]] = Field(
        {}, description="The bucket that holds each served percentile. The last bucket has no upper bound"
    )


class Latency(BaseModel):
    """Percentiles of users' requests or, where the engine publishes no histogram, of gpulse's probes."""

    ttft_ms: Percentiles = Percentiles()
    itl_ms: Percentiles = Percentiles()
    e2e_ms: Percentiles = Percentiles()
    source: LatencySource | Literal["mixed"] | None = Field(None, description="`basis` has each latency's own source")
    requests: int | None = Field(None, description="How many of users' requests ended")
    basis: dict[LatencyName, LatencyBasis] = {}
    notes: list[str] = Field([], description="What the percentiles leave out and why, such as a dropped histogram")

    def value_ms(self, name: LatencyName, percentile: PercentileName) -> float | None:
        value: float | None = getattr(getattr(self, f"{name}_ms"), percentile)
        return value

    def basis_of(self, name: LatencyName) -> LatencyBasis:
        return self.basis.get(name) or LatencyBasis()

    def describe(self, name: LatencyName, percentile: PercentileName) -> str | None:
        """Return the percentile as text. One that is above the histogram's last bound reads `> 80.0 s`."""
        if (value := self.value_ms(name, percentile)) is None:
            return None
        bounds = self.basis_of(name).bounds_ms.get(percentile)
        return f"> {describe_ms(bounds[0])}" if bounds and bounds[1] is None else describe_ms(value)
