"""An explanation, as the API, the pages and the command line show it."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

CauseCode = Literal[
    "queueing",
    "concurrency-limit",
    "longer-prompts",
    "longer-outputs",
    "prefix-cache-misses",
    "kv-pressure",
    "speculation-decay",
    "kv-transfer",
    "slow-replica",
    "gpu-throttled",
    "gpu-shared",
    "config-change",
    "unknown",
]
PhaseName = Literal["queue", "prefill", "decode", "kv_transfer"]


class SlownessCause(BaseModel):
    cause: CauseCode
    summary: str
    evidence: list[str]
    fix: str
    share_percent: float = Field(description="An estimate of its share of the added latency")


class PhaseChange(BaseModel):
    """The mean time that a request spent in one phase."""

    phase: PhaseName
    before_ms: float | None
    during_ms: float


class Explanation(BaseModel):
    verdict: Literal["slower", "not-slower", "cannot-tell"]
    summary: str
    causes: list[SlownessCause] = Field([], description="The largest first. Empty unless the verdict is `slower`")
    phases: list[PhaseChange] = []
    start: datetime | None = None
    end: datetime | None = None
    baseline_start: datetime | None = Field(None, description="The start of the time that the span is compared with")
    baseline_end: datetime | None = None
