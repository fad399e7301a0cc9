"""The API's schemas for changes and their verdicts, which `gpulse verdict` reads too."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

from gpulse.common.names import TextLine, check_printable

_MAX_SUMMARY_LENGTH = 500
FigureName = Literal["ttft", "itl", "errors", "kv_capacity"]
FIGURE_TITLES: dict[FigureName, str] = {"ttft": "TTFT", "itl": "ITL", "errors": "Errors", "kv_capacity": "KV capacity"}


class Verdict(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    UNCHANGED = "unchanged"
    UNDECIDED = "undecided"


class Figure(BaseModel):
    """One quantity before and after a change, with the size of the difference and its interval."""

    verdict: Verdict = Verdict.UNDECIDED
    unit: Literal["ms", "%", "tokens"] = Field(description="Of `before` and `after`")
    before: float | None = Field(None, description="A latency is the mean that was expected at the later load")
    after: float | None = None
    change_percent: float | None = Field(None, description="For errors, in percentage points")
    low_percent: float | None = None
    high_percent: float | None = None
    reason: str | None = Field(None, description="Why it could not be compared")


class Figures(BaseModel):
    ttft: Figure = Figure(unit="ms")
    itl: Figure = Figure(unit="ms")
    errors: Figure = Figure(unit="%")
    kv_capacity: Figure = Figure(unit="tokens")

    def by_name(self) -> dict[FigureName, Figure]:
        return {name: getattr(self, name) for name in FIGURE_TITLES}


class LoadPoint(BaseModel):
    """The mean latencies of one replica in one step of time."""

    concurrency: float = Field(description="Requests running on the replica")
    requests: float
    ttft_ms: float | None
    itl_ms: float | None


class LoadChart(BaseModel):
    """Latency against load, with the old setup and with the new one."""

    before: list[LoadPoint] = []
    after: list[LoadPoint] = []


class MarkerIn(BaseModel):
    model_config = ConfigDict(extra="forbid")

    endpoint: TextLine
    summary: Annotated[
        str,
        StringConstraints(strip_whitespace=True, min_length=1, max_length=_MAX_SUMMARY_LENGTH),
        AfterValidator(check_printable),
    ]


class ChangeOut(BaseModel):
    at: datetime
    endpoint: str
    kind: str
    summary: str
    id: int
    verdict: Verdict
    is_final: bool = Field(description="No more waiting will change the verdict")
    is_serving: bool = Field(description="False if the endpoint or a changed replica did not serve when last judged")
    reason: str
    way_back: list[str] = Field(description="What to restore, if the verdict is `worse`")
    figures: Figures


class RelatedChange(BaseModel):
    id: int
    at: datetime
    kind: str
    summary: str


class ChangeDetail(ChangeOut):
    deploy: list[RelatedChange] = Field(description="The changes that share this verdict, oldest first")
    chart: LoadChart
