"""The messages between the server and a run's child process, sent as JSON lines over stdin and stdout."""

from pydantic import BaseModel, ConfigDict, Field

from gpulse.bench.plan import Plan
from gpulse.bench.progress import RunProgress
from gpulse.bench.result import Result, Sweep
from gpulse.clients.access import Access


class RunOrder(BaseModel):
    """The single line that the child reads from stdin. Closing stdin tells the child to stop."""

    model_config = ConfigDict(hide_input_in_errors=True)

    plan: Plan
    url: str
    access: Access = Field(repr=False)
    longest_seconds: float


class RunUpdate(BaseModel):
    """A line from the child: progress, a result, or why the run ended early."""

    progress: RunProgress | None = None
    measured: Result | Sweep | None = None  # a sweep also sends its partial result after each step
    problem: str = ""
    is_last: bool = False
