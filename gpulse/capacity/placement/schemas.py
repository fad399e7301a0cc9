"""What a placement answers."""

from pydantic import BaseModel, Field

from gpulse.diagnosis.memory.fit import FitVerdict


class ReplicaPlacement(BaseModel):
    """Room for one replica."""

    node: str
    gpu_type: str
    gpus: list[str] = Field(description="UUIDs, of slices where a card has MIG on.")
    labels: list[str]
    verdict: FitVerdict
    reason: str
    kv_tokens: int | None
    shares_with: list[str]


class NodePlacement(BaseModel):
    node: str
    gpus: int
    starts: int
    uncertain: int
    if_released: int = Field(description="How many more would start if its idle holders let go.")
    idle_holders: list[str]
    why_not: list[str] = Field(description="For its cards that are in no place.")


class Placement(BaseModel):
    subject: str
    gpus_per_replica: int | None = Field(description="Null where it is not known what a replica needs.")
    starts: int | None = Field(description="Replicas that would start now. Null where that cannot be told.")
    uncertain: int | None = Field(description="Those that might, on other cards.")
    if_released: int | None
    places: list[ReplicaPlacement]
    nodes: list[NodePlacement]
    assumptions: list[str]

    @classmethod
    def unknown(cls, subject: str, why: str) -> "Placement":
        counts = dict.fromkeys(("gpus_per_replica", "starts", "uncertain", "if_released"))
        return cls(subject=subject, places=[], nodes=[], assumptions=[why], **counts)
