"""What a run's row keeps as JSON, apart from the result itself. These are stored formats."""

from pydantic import BaseModel

from gpulse.bench.plan import Plan


class RunSpec(BaseModel):
    """What an admin asked for."""

    plan: Plan
    replica: str | None = None


class RunGpu(BaseModel):
    uuid: str
    node: str
    name: str


class RunSetup(BaseModel):
    """The endpoint as it was during a run. What gpulse could not see is None, or empty."""

    engine: str | None = None
    models: list[str] = []
    versions: list[str] = []  # several, where its replicas differ
    images: list[str] = []
    drivers: list[str] = []
    flags: dict[str, str] = {}  # launch flags and variables
    replica_keys: list[str] = []  # those that could take the load
    gpus: list[RunGpu] = []
    traits: dict[str, list[str]] = {}  # the endpoint's, to tell later whether they have changed


class RunSummary(BaseModel):
    """A run's main figures. A sweep's are those of its best step."""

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
    # Only of a sweep:
    best_rate: float | None = None  # None when no rate met the objective
    found_limit: bool | None = None  # whether some rate missed it
    objective: str | None = None
    warnings: list[str] = []
