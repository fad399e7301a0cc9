"""The API route that groups GPUs by model and driver, and says which groups can run a given build."""

from typing import Literal

from django.http import HttpRequest
from ninja import Query, Router
from pydantic import BaseModel

from endpoints.spec import BuildSpec
from fleet.cached_rows import current_nodes
from fleet.hardware import kinds_of_hardware
from fleet.models import Gpu
from gpulse.common.names import TextLine
from gpulse.core.api.pagination import Page, Pagination
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.compatibility import GpuHardware, ModelRequirements, find_incompatibilities

router = Router(tags=["fleet"])


class CompatibilityQuery(BuildSpec):
    dtype: TextLine | None = None
    quantization: TextLine | None = None
    architecture: TextLine | None = None


class IncompatibilityOut(BaseModel):
    cause: str
    summary: str
    fix: str


class HardwareGroupOut(BaseModel):
    """GPUs of one model under one driver."""

    gpu_name: str | None
    compute_capability: str | None
    driver_version: str | None
    cuda_version: str | None
    gpus: int
    nodes: list[str]
    verdict: Literal["runs", "may-fail", "fails", "unknown"] | None  # None where no build was asked about
    problems: list[IncompatibilityOut]


def _describe(hardware: GpuHardware, gpus: list[Gpu], question: CompatibilityQuery) -> HardwareGroupOut:
    found = find_incompatibilities(
        question.build(), ModelRequirements(question.dtype, question.quantization, question.architecture), hardware
    )
    verdict: Literal["runs", "may-fail", "fails", "unknown"] | None = None
    if found:
        verdict = "fails" if found[0].is_fatal else "may-fail"
    elif question.model_dump(exclude_none=True):
        verdict = "runs" if hardware.capability and hardware.highest_cuda else "unknown"
    return HardwareGroupOut(
        gpu_name=hardware.name,
        compute_capability=hardware.capability,
        driver_version=hardware.driver,
        cuda_version=hardware.highest_cuda,
        gpus=len(gpus),
        nodes=list(dict.fromkeys(gpu.node.name for gpu in gpus)),
        verdict=verdict,
        problems=[
            IncompatibilityOut(cause=p.cause, summary=p.summary, fix=p.advice.fix(ConfigFormat.FLAGS)) for p in found
        ],
    )


def hardware_groups(question: CompatibilityQuery) -> list[HardwareGroupOut]:
    return [_describe(hardware, gpus, question) for hardware, gpus in kinds_of_hardware(current_nodes()).items()]


@router.get("/compatibility", response=Page[HardwareGroupOut])
def list_kinds(
    request: HttpRequest, window: Query[Pagination], question: Query[CompatibilityQuery]
) -> Page[HardwareGroupOut]:
    return window.of(hardware_groups(question), lambda kind: kind)
