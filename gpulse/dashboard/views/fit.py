"""The page and the API route that predict a launch, on named cards or beside a live node's present tenants."""

from typing import Annotated, Any

from asgiref.sync import async_to_sync
from django import forms
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.views.decorators.cache import never_cache
from ninja import Router
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from endpoints.memory.available_gpus import devices_for
from endpoints.snapshot import load_snapshot
from fleet.cached_rows import current_nodes
from gpulse.clients.hub import HubError, fetch_model
from gpulse.common.errors import InputError
from gpulse.dashboard.forms.base import CONFIG_FORMAT_NAMES, SpecForm, text_field
from gpulse.dashboard.memory_bar import rank_bars
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import Launch, LaunchError
from gpulse.diagnosis.launch_files import ParsedLaunch, read_settings
from gpulse.diagnosis.memory.config import parse_config, read_shape
from gpulse.diagnosis.memory.fit_request import checked_version, predict_fit
from gpulse.diagnosis.memory.gpus import KNOWN_GPUS, GpuDevice, GpuSpecError, named_devices, parse_size, sized_device
from gpulse.diagnosis.memory.results import FitOut
from gpulse.diagnosis.memory.settings import NEWEST_VLLM
from gpulse.diagnosis.memory.shape import ModelShape, ShapeError

router = Router(tags=["memory"])
FIT_ERRORS = (LaunchError, GpuSpecError, ShapeError, HubError)


class FitRequestIn(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    model: str | dict[str, Any] | None = Field(None, description="A Hugging Face id, or the config.json itself.")
    weight_bytes: Annotated[int, Field(gt=0, lt=2**50)] | None = None
    gpus: Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)] = []
    cuda_total: str | None = None
    node: str | None = None
    engine_version: str | None = None
    launch: str = Field(
        "", description="Flags, a command, a manifest, a Ray Serve or vLLM config, or RunPod variables."
    )
    fixes_as: ConfigFormat | None = None


class FitForm(SpecForm):
    model = text_field("Model", "A Hugging Face id, or paste its config.json.", "Qwen/Qwen3-8B", rows=2)
    gpus = text_field("GPUs", "By name or size, in rank order.", "2x H100")
    node = forms.ChoiceField(label="Or a node", help_text="Beside what runs there now.", required=False)
    engine_version = text_field("Engine version", f"Default: the image's, or {NEWEST_VLLM}.", NEWEST_VLLM)
    fixes_as = forms.ChoiceField(
        label="Write changes as", choices=[("", "the settings are"), *CONFIG_FORMAT_NAMES.items()], required=False
    )
    launch = text_field(
        "Launch settings",
        "Flags or a command, a Kubernetes or compose manifest, a Ray Serve or vLLM config, a ModelEndpoint or RunPod"
        " variables. Nothing here is stored.",
        "--max-model-len 32k --tensor-parallel-size 2",
        rows=4,
    )

    def __init__(self, data: Any = None, initial: dict[str, str] | None = None) -> None:
        super().__init__(data, initial=initial, label_suffix="")
        node = self.fields["node"]
        assert isinstance(node, forms.ChoiceField)
        node.choices = [("", "none"), *((one.name, one.name) for one in current_nodes())]
        self.fields["gpus"].widget.attrs["list"] = "cards"


def answer_fit_request(question: FitRequestIn) -> FitOut:
    try:
        written = read_settings(question.launch) if question.launch.strip() else ParsedLaunch(Launch())
        version = checked_version(question.engine_version) if question.engine_version else written.version
        devices, notes = _devices(question, written.launch)
        shape = shape_of(question.model, question.weight_bytes, written.launch)
        form = question.fixes_as or written.form
        return predict_fit(shape, written.launch, version, devices, form, [*written.notes, *notes])
    except FIT_ERRORS as error:
        raise InputError(str(error)) from None


def _devices(question: FitRequestIn, launch: Launch) -> tuple[list[GpuDevice], list[str]]:
    if sum(map(bool, (question.gpus, question.cuda_total, question.node))) != 1:
        raise InputError("give either the GPUs or a node")
    if question.node:
        return devices_for(load_snapshot(timezone.now()), question.node, launch)
    return [sized_device(parse_size(question.cuda_total))] if question.cuda_total else named_devices(question.gpus), []


def shape_of(given: str | dict[str, Any] | None, weight_bytes: int | None, launch: Launch) -> ModelShape:
    """The server opens no file that a request names, and lends nobody a token of its own."""
    model = given or launch.model
    if isinstance(model, dict):
        return read_shape(model, weight_bytes)
    if not model:
        raise InputError("give the model: a Hugging Face id, or its config.json")
    if "{" in model:
        return read_shape(parse_config(model), weight_bytes)
    found = async_to_sync(fetch_model)(model.strip(), launch.value("revision"))
    return read_shape(parse_config(found.config), weight_bytes or found.file_bytes)


@router.post("/fit", response=FitOut)
def predict_launch(request: HttpRequest, question: FitRequestIn) -> FitOut:
    return answer_fit_request(question)


@never_cache
def page(request: HttpRequest) -> HttpResponse:
    form = FitForm(request.POST) if request.method == "POST" else FitForm(initial=request.GET.dict())
    context: dict[str, Any] = {"title": "Fit", "form": form, "cards": KNOWN_GPUS}
    if form.is_valid() and (
        question := form.validated(FitRequestIn, {k: v for k, v in form.cleaned_data.items() if v})
    ):
        try:
            found = answer_fit_request(question)
            context |= {"answer": found, "ranks": rank_bars(found.ranks, found.limiting_rank)}
        except InputError as error:
            context["error"] = error
    return render(request, "fit.html", context, status=400 if form.is_bound and "answer" not in context else 200)
