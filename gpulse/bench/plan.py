"""The settings of one run or sweep. They contain no URL, key or file path, so a web form may supply them."""

import json
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, field_validator, model_validator

MAX_PROMPTS = 1_000_000
MAX_TOKENS = 10_000_000
_ROUTES = {"openai-chat": "/v1/chat/completions", "openai-embeddings": "/v1/embeddings"}

Backend = Literal["openai", "vllm", "openai-chat", "openai-embeddings"]
Metric = Literal["ttft", "tpot", "itl", "e2el"]
METRICS: tuple[Metric, ...] = ("ttft", "tpot", "itl", "e2el")


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be one line of text")
    return text


def _one_word(text: str) -> str:
    if not (text.isascii() and text.isprintable()) or " " in text:
        raise ValueError("must be plain ASCII with no spaces")
    return text


def _path(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError("must start with /")
    return text


Word = Annotated[str, Field(max_length=500), AfterValidator(_one_word)]
Name = Annotated[str, Field(min_length=1, max_length=500), AfterValidator(_printable)]
Rate = Annotated[float, Field(ge=0.001, le=100_000)]  # requests a second
Milliseconds = Annotated[float, Field(ge=0, le=1e9)]
Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Ratio = Annotated[float, Field(ge=0, lt=1)]


class _PlanModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Objective(_PlanModel):
    """A latency SLO that each request meets or misses, as given by `--goodput`."""

    ttft_ms: Milliseconds | None = None
    tpot_ms: Milliseconds | None = None
    e2el_ms: Milliseconds | None = None

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if not self.limits:
            raise ValueError("needs a limit on TTFT, TPOT or end-to-end latency")
        return self

    @property
    def limits(self) -> dict[str, float]:
        given = {"ttft": self.ttft_ms, "tpot": self.tpot_ms, "e2el": self.e2el_ms}
        return {name: limit for name, limit in given.items() if limit is not None}

    def __str__(self) -> str:
        return " and ".join(f"{name.upper()} <= {limit:g} ms" for name, limit in self.limits.items())


class RampUp(_PlanModel):
    strategy: Literal["linear", "exponential"]
    start_rps: Rate
    end_rps: Rate

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if self.start_rps > self.end_rps:
            raise ValueError("must not start above where it ends")
        return self


class SweepSettings(_PlanModel):
    """The settings of a sweep, which doubles the rate until a step fails and then bisects.

    Each step sends rate x `step_seconds` requests.
    """

    start_rate: Rate = 1
    max_rate: Rate = 256
    step_seconds: Annotated[float, Field(ge=0.1, le=3600)] = 30
    # The minimum number of requests in a step, at any rate.
    least_prompts: Annotated[int, Field(ge=8, le=MAX_PROMPTS)] = 20
    max_steps: Annotated[int, Field(ge=1, le=50)] = 14
    attainment_percent: Annotated[float, Field(gt=0, le=100)] = 95  # the share of requests that must meet the SLO
    precision_percent: Annotated[float, Field(ge=1, le=100)] = 10

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if self.start_rate > self.max_rate:
            raise ValueError("must not start above its highest rate")
        if self.max_rate * self.step_seconds > MAX_PROMPTS:
            raise ValueError(f"would send over {MAX_PROMPTS:,} requests in one step")
        return self


class Plan(_PlanModel):
    """The settings of a benchmark. Defaults match `vllm bench serve`, except for `seed`, `endpoint` and the timeout."""

    backend: Backend = "openai"
    endpoint: Annotated[Word, AfterValidator(_path)] | None = None  # None uses the backend's default route
    model: Name | None = None  # None uses the first model in /v1/models
    served_model_name: Name | None = None
    lora_modules: tuple[Name, ...] = ()
    lora_assignment: Literal["random", "round-robin"] = "random"
    label: Name | None = None

    # Settings for random prompts, unused when the caller supplies a dataset.
    input_len: Tokens = 1024
    output_len: Tokens = 128
    input_range_ratio: Ratio = 0
    output_range_ratio: Ratio = 0
    prefix_len: Annotated[int, Field(ge=0, le=MAX_TOKENS)] = 0
    num_prefixes: Annotated[int, Field(ge=1, le=10_000)] = 1
    seed: Annotated[int, Field(ge=0, lt=2**53)] | None = None  # None gives new prompts every run

    num_prompts: Annotated[int, Field(ge=1, le=MAX_PROMPTS)] = 1000
    request_rate: Rate | None = None  # None sends all at once
    burstiness: Annotated[float, Field(ge=0.001, le=1e9)] | None = 1  # None spaces requests evenly
    max_concurrency: Annotated[int, Field(ge=1, le=MAX_PROMPTS)] | None = None
    ramp_up: RampUp | None = None
    sweep: SweepSettings | None = None  # needs `goodput`, and chooses `request_rate` and `num_prompts` itself

    num_warmups: Annotated[int, Field(ge=0, le=100_000)] = 0
    ready_timeout_seconds: Annotated[float, Field(ge=0, le=86_400)] = 0
    request_timeout_seconds: Annotated[float, Field(gt=0, le=86_400)] = 1800
    ignore_eos: bool = True
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)  # includes the sampling settings
    request_id_prefix: Word | None = None

    percentiles: Annotated[tuple[Annotated[float, Field(ge=0, le=100)], ...], Field(max_length=20)] = (99,)
    goodput: Objective | None = None

    @field_validator("extra_body")
    @classmethod
    def _check_extra_body(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        try:
            json.dumps(body, allow_nan=False)
        except ValueError:
            raise ValueError("must not hold NaN or infinity") from None
        return body

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.ramp_up and self.request_rate:
            raise ValueError("a ramp-up sets the request rate itself, so give only one of them")
        if self.sweep and (self.ramp_up or self.request_rate):
            raise ValueError("a sweep chooses the request rate itself, so it takes no rate or ramp-up")
        if self.sweep and not self.goodput:
            raise ValueError("a sweep needs a latency SLO, such as --goodput ttft:500 tpot:50")
        if self.is_embedding and self.goodput and set(self.goodput.limits) != {"e2el"}:
            raise ValueError("an embedding has no TTFT or TPOT, so its SLO can only be e2el")
        return self

    @property
    def route(self) -> str:
        return self.endpoint or _ROUTES.get(self.backend, "/v1/completions")

    @property
    def is_embedding(self) -> bool:
        return self.backend == "openai-embeddings"

    def without_secrets(self) -> Self:
        """Return a copy that is safe to store in a result.

        A gateway may take its API key in the query string or the body, so the query string is dropped, and `extra_body`
        keeps only its numbers.
        """
        body = {name: value for name, value in self.extra_body.items() if isinstance(value, int | float)}
        return self.model_copy(update={"extra_body": body, "endpoint": self.endpoint and self.endpoint.split("?")[0]})
