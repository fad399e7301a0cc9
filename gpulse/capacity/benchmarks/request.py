"""Validates a request to start a run. Unlike the command line, it allows only random prompts, and limits their size."""

from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, model_validator

from endpoints.snapshot import EndpointView
from gpulse.bench.plan import Objective, Plan, SweepSettings
from gpulse.clients.generation_probe import CHAT_PATH
from gpulse.common.errors import InputError, describe_validation_error
from gpulse.common.names import Name, TextLine
from gpulse.core.stored_settings import StrictModel

MAX_RUN_DURATION = timedelta(hours=1)
# Both limits are per run, or per step of a sweep.
MAX_REQUESTS = 20_000
MAX_PROMPT_TOKENS = 100_000_000
SINGLE_RUN_FIELDS = ("num_prompts", "request_rate")
SWEEP_FIELDS = ("start_rate", "max_rate", "step_seconds")
_CONCURRENCY_WITH_NO_RATE = 32
_REQUEST_TIMEOUT_SECONDS = 600

RequestRate = Annotated[float, Field(ge=0.05, le=1000)]
LatencyLimit = Annotated[float, Field(gt=0, le=3_600_000)]


class RunRequest(StrictModel):
    endpoint: Name
    replica: Annotated[str, Field(max_length=1000)] | None = Field(None, description="Default: the endpoint's own URL.")
    label: TextLine = ""
    sweep: bool = False
    backend: Literal["openai-chat", "openai"] | None = Field(None, description="Default: the route that probes use.")
    model: TextLine | None = None
    input_len: Annotated[int, Field(ge=1, le=1_000_000)] = 1024
    output_len: Annotated[int, Field(ge=1, le=32_768)] = 128
    num_prompts: Annotated[int, Field(ge=1, le=MAX_REQUESTS)] = 200
    request_rate: RequestRate | None = None
    burstiness: Annotated[float, Field(ge=0.01, le=100)] = 1
    max_concurrency: Annotated[int, Field(ge=1, le=4096)] | None = None
    num_warmups: Annotated[int, Field(ge=0, le=100)] = 2
    start_rate: RequestRate = 1
    max_rate: RequestRate = 64
    step_seconds: Annotated[float, Field(ge=1, le=300)] = 30
    ttft_ms: LatencyLimit | None = None
    tpot_ms: LatencyLimit | None = None
    e2el_ms: LatencyLimit | None = None

    @model_validator(mode="after")
    def _is_within_bounds(self) -> Self:
        for name in SINGLE_RUN_FIELDS if self.sweep else SWEEP_FIELDS:
            if name in self.model_fields_set:
                raise ValueError(f"has {name}, which is only for {'a single run' if self.sweep else 'a sweep'}")
        if self.start_rate > self.max_rate:
            raise ValueError("has a start_rate above its max_rate")
        requests = self.max_rate * self.step_seconds if self.sweep else self.num_prompts
        if requests > MAX_REQUESTS:
            raise ValueError(f"could send over {MAX_REQUESTS:,} requests in one step: lower max_rate")
        if requests * self.input_len > MAX_PROMPT_TOKENS:
            raise ValueError(f"could send over {MAX_PROMPT_TOKENS:,} prompt tokens: ask for fewer, or shorter ones")
        if self.request_rate and self.num_prompts / self.request_rate > MAX_RUN_DURATION.total_seconds():
            raise ValueError("would take over an hour: send fewer requests, or send them faster")
        return self

    def plan(self, endpoint: EndpointView) -> Plan:
        """Return the benchmark plan, with omitted settings taken from the endpoint."""
        objective = self._objective(endpoint)
        if self.sweep and objective is None:
            raise InputError("a sweep needs a latency objective (SLO): give one, or set the endpoint's `objectives`")
        takes_chat = all(replica.observation.probe_path == CHAT_PATH for replica in endpoint.probed)
        is_paced = self.sweep or self.request_rate is not None
        try:
            return Plan(
                backend=self.backend or ("openai-chat" if takes_chat else "openai"),
                model=self.model or endpoint.row.spec.model or next(iter(endpoint.models), None),
                label=self.label or None,
                max_concurrency=self.max_concurrency or (None if is_paced else _CONCURRENCY_WITH_NO_RATE),
                sweep=SweepSettings(**self.model_dump(include=set(SWEEP_FIELDS))) if self.sweep else None,
                request_timeout_seconds=_REQUEST_TIMEOUT_SECONDS,
                percentiles=(95, 99),
                goodput=objective,
                **self.model_dump(include={"input_len", "output_len", "burstiness", "num_warmups"}),
                **self.model_dump(include=set() if self.sweep else set(SINGLE_RUN_FIELDS)),
            )
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{next(iter(problem['loc']), 'the run')} {describe_validation_error(problem)}") from None

    def _objective(self, endpoint: EndpointView) -> Objective | None:
        limits = self.model_dump(include=set(Objective.model_fields), exclude_none=True) or slo_limits(endpoint)
        return Objective(**limits) if limits else None


def slo_limits(endpoint: EndpointView) -> dict[str, float]:
    """Return the endpoint's SLO as goodput limits in milliseconds.

    The SLO's ITL limit applies to the mean, so it becomes the TPOT limit.
    """
    slo = endpoint.row.spec.objectives
    limits = {"ttft_ms": slo.ttft, "tpot_ms": slo.itl} if slo else {}
    return {name: min(1000 * limit.total_seconds(), 3_600_000) for name, limit in limits.items() if limit}
