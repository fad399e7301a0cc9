"""Response schemas of the cost report."""

from datetime import datetime

from pydantic import BaseModel, Field


class CostLine(BaseModel):
    """Hours and spend of one group. Spend leaves out unpriced hours, and is null if no hour has a price."""

    name: str
    hours: float = Field(description="GPU-hours; for RunPod, worker-hours.")
    idle_hours: float
    unknown_hours: float = Field(description="Hours that could not be classified as idle or in use.")
    unpriced_hours: float
    estimated_hours: float = Field(description="Hours estimated for times with no record of GPU holders.")
    spend: float | None
    idle_spend: float | None


class EndpointCostLine(CostLine):
    owner: str | None
    currency: str
    is_in_total: bool
    prompt_tokens: float | None
    output_tokens: float | None
    per_million_output_tokens: float | None
    per_million_tokens: float | None = Field(description="Prompt and output together.")
    hours_per_million_output_tokens: float | None


class CostPeriod(BaseModel):
    start: datetime
    hours: dict[str, float] = Field(description="By usage class. Empty if nothing was monitored.")
    spend: dict[str, float]


class CostReport(BaseModel):
    start: datetime
    end: datetime
    currency: str
    has_prices: bool
    watched_hours: float = Field(description="Wall-clock hours in which GPU holders were recorded.")
    total: CostLine
    classes: list[CostLine]
    endpoints: list[EndpointCostLine]
    owners: list[CostLine]
    unpriced_types: list[str]
    period_seconds: int
    periods: list[CostPeriod]
    assumptions: list[str]
