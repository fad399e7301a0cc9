"""What a run or a sweep measured. `model_dump(mode="json")` and `model_validate` store and load either.

`files.py` reads and writes result files, ours and vLLM's, and `compare.py` sets two side by side.
"""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field

from gpulse.bench.plan import Metric, Objective, Plan


def _tidy(text: str) -> str:
    return "".join(character for character in text[:500] if character.isprintable())


def _of_our_times(moment: datetime) -> datetime:
    if not 2000 <= moment.year < 3000:
        raise ValueError("must be a date of this millennium")
    return moment


Text = Annotated[str, AfterValidator(_tidy)]
Count = Annotated[int, Field(ge=0, le=10**15)]
Figure = Annotated[float, Field(ge=0, le=1e15)]
Moment = Annotated[AwareDatetime, AfterValidator(_of_our_times)]
PercentileName = Annotated[str, Field(pattern=r"^(100|[0-9]{1,2}(\.[0-9]{1,12})?)$")]
SweepOutcome = Literal[
    "limit-found",  # `best` passed, and a higher rate failed
    "no-limit",  # every rate passed, so the capacity is at least `best`
    "client-limited",  # this machine could send no faster, so the capacity is at least `best`, if there is one
    "none-passed",
    "stopped",  # before any rate had failed
]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Spread(_Record):
    mean_ms: Figure | None = None
    median_ms: Figure | None = None
    std_ms: Figure | None = None
    percentiles_ms: dict[PercentileName, Figure] = Field(default_factory=dict)  # {"99": ..., "99.9": ...}
    samples: Count | None = None


class Second(_Record):
    """Item n of a series is the second that begins n seconds after `started_at`."""

    output_tokens: Figure
    in_flight: Count  # the most at one moment
    ttft_ms: Figure | None = None  # the median of the requests whose first text came in it
    failed: Count = 0


class Failure(_Record):
    message: Text
    count: Count


class Result(_Record):
    """Names and definitions are those of vLLM's result keys. What a file does not say is None or empty."""

    kind: Literal["run"] = "run"
    tool: Literal["gpulse", "vllm"] = "gpulse"
    started_at: Moment | None = None  # vLLM writes no time zone, so its files have neither time
    ended_at: Moment | None = None
    date: Text | None = None  # the end, on the measuring machine's clock: 20261225-090745
    partial: bool = False
    plan: Plan | None = None
    backend: Text | None = None
    label: Text | None = None
    model_id: Text | None = None
    dataset: Text | None = None
    seed: Count | None = None
    num_prompts: Count | None = None
    request_rate: Figure | None = None  # None where all were sent at once
    burstiness: Figure | None = None
    max_concurrency: Count | None = None

    duration_seconds: Figure
    completed: Count
    failed: Count | None = None
    unfinished: Count = 0  # in flight when the run was stopped
    total_input_tokens: Count | None = None
    total_output_tokens: Count | None = None
    token_basis: Literal["usage", "chunks"] | None = None  # "chunks" if any answer came without the server's count
    request_throughput: Figure
    request_goodput: Figure | None = None
    output_throughput: Figure | None = None
    total_token_throughput: Figure | None = None
    max_output_tokens_per_s: Figure | None = None
    max_concurrent_requests: Count | None = None  # vLLM's: all that were active in any part of one second
    peak_in_flight: Count | None = None
    latencies: dict[Metric, Spread] = Field(default_factory=dict)

    client_wait: Spread | None = None  # from when a request was due until it was sent
    client_lag: Spread | None = None  # how late this process's event loop ran
    client_cpu_percent: Figure | None = None
    client_limited: bool = False
    errors: list[Failure] = Field(default_factory=list, max_length=20)  # the commonest first
    warnings: list[Text] = Field(default_factory=list, max_length=50)
    series: list[Second] = Field(default_factory=list)

    @property
    def mean_input_tokens(self) -> float | None:
        return self.total_input_tokens / self.completed if self.total_input_tokens and self.completed else None

    @property
    def mean_output_tokens(self) -> float | None:
        return self.total_output_tokens / self.completed if self.total_output_tokens and self.completed else None


class Step(_Record):
    rate: Annotated[float, Field(gt=0, le=1e9)]
    passed: bool
    reason: Text  # why it failed, or by how much it passed
    attainment_percent: Figure
    result: Result


class Sweep(_Record):
    kind: Literal["sweep"] = "sweep"
    plan: Plan
    objective: Objective
    started_at: Moment
    ended_at: Moment
    partial: bool = False
    outcome: SweepOutcome
    summary: Text  # one sentence
    steps: list[Step] = Field(max_length=50)  # in the order they ran

    @property
    def best(self) -> Step | None:
        return max((step for step in self.steps if step.passed), key=lambda step: step.rate, default=None)

    @property
    def found_limit(self) -> bool:
        return self.outcome == "limit-found"
