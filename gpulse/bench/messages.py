"""What a run's process and its parent tell each other, as lines of JSON on its standard input and output."""

from pydantic import BaseModel, ConfigDict, Field

from gpulse.bench.plan import Plan
from gpulse.bench.progress import RunProgress
from gpulse.bench.result import Result, Sweep
from gpulse.clients.access import Access


class RunOrder(BaseModel):
    """The one line that the process reads. The end of its input tells it to stop."""

    model_config = ConfigDict(hide_input_in_errors=True)

    plan: Plan
    url: str
    access: Access = Field(repr=False)
    longest_seconds: float


class RunUpdate(BaseModel):
    progress: RunProgress | None = None
    measured: Result | Sweep | None = None  # a sweep also sends itself after each step
    problem: str = ""
    is_last: bool = False
