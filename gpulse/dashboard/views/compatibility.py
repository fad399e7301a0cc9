"""The page and the API route for driver drift, and for which nodes can run a build."""

from collections import Counter
from typing import Literal

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from ninja import Query, Router
from pydantic import BaseModel

from endpoints.spec import BuildSpec
from fleet.cached_rows import current_nodes
from fleet.hardware import kinds_of_hardware
from fleet.models import Gpu
from gpulse.common.names import TextLine
from gpulse.core.api.pagination import Page, Pagination
from gpulse.dashboard.forms.base import SpecForm, text_field
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.compatibility import GpuHardware, ModelRequirements, find_incompatibilities
from gpulse.diagnosis.cuda import version_tuple

router = Router(tags=["fleet"])


class CompatibilityQuery(BuildSpec):
    dtype: TextLine | None = None
    quantization: TextLine | None = None
    architecture: TextLine | None = None


class CompatibilityForm(SpecForm):
    vllm = text_field("vLLM", placeholder="0.32.0")
    torch = text_field("PyTorch", placeholder="2.8.0+cu128")
    cuda = text_field("CUDA", placeholder="12.8")
    targets = text_field("Compiled for", placeholder="sm_80 sm_90")
    dtype = text_field("dtype", placeholder="bfloat16")
    quantization = text_field("Quantization", placeholder="mxfp4")
    architecture = text_field("Architecture", placeholder="Qwen3ForCausalLM")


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


def _kinds(question: CompatibilityQuery) -> list[HardwareGroupOut]:
    return [_describe(hardware, gpus, question) for hardware, gpus in kinds_of_hardware(current_nodes()).items()]


@router.get("/compatibility", response=Page[HardwareGroupOut])
def list_kinds(
    request: HttpRequest, window: Query[Pagination], question: Query[CompatibilityQuery]
) -> Page[HardwareGroupOut]:
    return window.of(_kinds(question), lambda kind: kind)


def page(request: HttpRequest) -> HttpResponse:
    form = CompatibilityForm(request.GET, label_suffix="")
    asked = {name: value for name, value in form.cleaned_data.items() if value} if form.is_valid() else {}
    question = form.validated(CompatibilityQuery, asked) or CompatibilityQuery()
    kinds = _kinds(question)
    drivers = Counter(pair[1:] for pair in {(n, k.driver_version, k.cuda_version) for k in kinds for n in k.nodes})
    context = {
        "title": "Compatibility",
        "form": form,
        "kinds": kinds,
        "is_asked": any(kind.verdict for kind in kinds),
        "lacks_cuda": not (question.build().cuda or question.targets),
        "drivers": sorted(drivers.items(), key=lambda item: version_tuple(item[0][0]) or (), reverse=True),
    }
    return render(request, "compatibility.html", context, status=400 if form.errors else 200)
