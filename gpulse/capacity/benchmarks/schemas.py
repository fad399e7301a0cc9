"""The JSON that a run's row stores beside the result. These are stored formats, so old rows must stay readable."""

from pydantic import BaseModel

from gpulse.bench.plan import Plan


class RunSpec(BaseModel):
    """The run that an admin requested."""

    plan: Plan
    replica: str | None = None


class RunGpu(BaseModel):
    uuid: str
    node: str
    name: str


class RunSetup(BaseModel):
    """The endpoint's settings during a run. Anything that gpulse could not see is None or empty."""

    engine: str | None = None
    models: list[str] = []
    versions: list[str] = []  # more than one if the replicas differ
    images: list[str] = []
    drivers: list[str] = []
    flags: dict[str, str] = {}  # launch flags and variables
    replica_keys: list[str] = []  # the replicas that could receive the load
    gpus: list[RunGpu] = []
    traits: dict[str, list[str]] = {}  # a copy of `Endpoint.traits`, kept to detect a later change


class RunSummary(BaseModel):
    """A run's main figures. For a sweep, they are those of its best step."""

    model: str | None = None
    completed: int | None = None
    failed: int | None = None
    requests_per_second: float | None = None
    output_tokens_per_second: float | None = None
    mean_prompt_tokens: float | None = None
    mean_output_tokens: float | None = None
    median_ttft_ms: float | None = None
    p99_ttft_ms: float | None = None
    median_tpot_ms: float | None = None
    # Set only for a sweep:
    best_rate: float | None = None  # None if no rate met the SLO
    found_limit: bool | None = None  # whether some rate missed the SLO
    objective: str | None = None
    warnings: list[str] = []
