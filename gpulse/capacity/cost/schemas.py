"""What a question about cost answers."""

from datetime import datetime

from pydantic import BaseModel, Field


class CostLine(BaseModel):
    """Money is null where none of the hours has a price, and leaves out those that have none."""

    name: str
    hours: float = Field(description="GPU-hours; for RunPod, worker-hours.")
    idle_hours: float
    unknown_hours: float = Field(description="Neither idle nor busy, as far as could be told.")
    unpriced_hours: float
    estimated_hours: float = Field(description="From before gpulse noted who held which card.")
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
    hours: dict[str, float] = Field(description="By class. Empty where nothing was watched.")
    spend: dict[str, float]


class CostReport(BaseModel):
    start: datetime
    end: datetime
    currency: str
    has_prices: bool
    watched_hours: float = Field(description="Of the clock, in which holders were noted.")
    total: CostLine
    classes: list[CostLine]
    endpoints: list[EndpointCostLine]
    owners: list[CostLine]
    unpriced_types: list[str]
    period_seconds: int
    periods: list[CostPeriod]
    assumptions: list[str]
