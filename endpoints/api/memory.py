"""The API routes about GPU memory: launch predictions, memory breakdowns, restart checks and orphaned workers."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Annotated, Any

from asgiref.sync import async_to_sync
from django.http import HttpRequest
from django.utils import timezone
from ninja import Query, Router
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from endpoints.memory.available_gpus import devices_for
from endpoints.memory.breakdowns import EngineMemory, FleetMemory
from endpoints.memory.restart_checks import check_restarts
from endpoints.snapshot import FleetSnapshot
from endpoints.snapshot_loader import load_snapshot
from gpulse.clients.hub import HubError, fetch_model
from gpulse.common.errors import InputError
from gpulse.core.api.pagination import Page, Pagination
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import Launch, LaunchError
from gpulse.diagnosis.launch_files import ParsedLaunch, read_settings
from gpulse.diagnosis.logs.decoding import LogError
from gpulse.diagnosis.memory.breakdown_request import break_down_log, read_memory_figures
from gpulse.diagnosis.memory.config import parse_config, read_shape
from gpulse.diagnosis.memory.fit_request import checked_version, predict_fit
from gpulse.diagnosis.memory.gpus import GpuDevice, GpuSpecError, given_devices
from gpulse.diagnosis.memory.restart_check import RestartCheckOut
from gpulse.diagnosis.memory.results import FitOut, MemoryOut, memory_out
from gpulse.diagnosis.memory.shape import ModelShape, ShapeError

router = Router(tags=["memory"])
FIT_ERRORS = (LaunchError, GpuSpecError, ShapeError, HubError)


class LaunchDetailsIn(BaseModel):
    """The model, GPUs and settings of a launch."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    model: str | dict[str, Any] | None = Field(None, description="A Hugging Face id, or the config.json itself.")
    weight_bytes: Annotated[int, Field(gt=0, lt=2**50)] | None = None
    gpus: Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)] = []
    cuda_total: str | None = None
    engine_version: str | None = None
    launch: str = Field(
        "", description="Flags, a command, a manifest, a Ray Serve or vLLM config, or RunPod variables."
    )
    fixes_as: ConfigFormat | None = None


class FitRequestIn(LaunchDetailsIn):
    node: str | None = None


class MemoryRequestIn(LaunchDetailsIn):
    log: str = Field(description="The engine's start-up log.")


def _read_launch(details: LaunchDetailsIn) -> ParsedLaunch:
    parsed = read_settings(details.launch) if details.launch.strip() else ParsedLaunch(Launch())
    version = checked_version(details.engine_version) if details.engine_version else parsed.version
    return replace(parsed, version=version, form=details.fixes_as or parsed.form)


def answer_fit_request(fit_in: FitRequestIn) -> FitOut:
    """Predict a launch on the named GPUs, or beside the processes that run on a node now."""
    try:
        parsed = _read_launch(fit_in)
        devices, notes = _devices(fit_in, parsed.launch)
        shape = shape_of(fit_in.model, fit_in.weight_bytes, parsed.launch)
        return predict_fit(shape, parsed.launch, parsed.version, devices, parsed.form, [*parsed.notes, *notes])
    except FIT_ERRORS as error:
        raise InputError(str(error)) from None


def _devices(fit_in: FitRequestIn, launch: Launch) -> tuple[list[GpuDevice], list[str]]:
    if sum(map(bool, (fit_in.gpus, fit_in.cuda_total, fit_in.node))) != 1:
        raise InputError("give either the GPUs or a node")
    if fit_in.node:
        return devices_for(load_snapshot(timezone.now()), fit_in.node, launch)
    return given_devices(fit_in.gpus, fit_in.cuda_total), []


def shape_of(given: str | dict[str, Any] | None, weight_bytes: int | None, launch: Launch) -> ModelShape:
    """Return the model's shape from a config.json, given as an object or as text, or from a Hugging Face id.

    The server never opens a file that a request names, and never uses its own Hugging Face token for a request.
    """
    model = given or launch.model
    if isinstance(model, dict):
        return read_shape(model, weight_bytes)
    if not model:
        raise InputError("give the model: a Hugging Face id, or its config.json")
    if "{" in model:
        return read_shape(parse_config(model), weight_bytes)
    hub_model = async_to_sync(fetch_model)(model.strip(), launch.value("revision"))
    return read_shape(parse_config(hub_model.config), weight_bytes or hub_model.file_bytes)


@router.post("/fit", response=FitOut)
def predict_launch(request: HttpRequest, fit_in: FitRequestIn) -> FitOut:
    """Predict whether a launch fits, and where its GPU memory would go."""
    return answer_fit_request(fit_in)


def answer_memory_request(log_chunks: Iterable[bytes], details: LaunchDetailsIn) -> MemoryOut:
    try:
        log, parsed = read_memory_figures(log_chunks), _read_launch(details)
        devices = given_devices(details.gpus, details.cuda_total)
        shape = shape_of(details.model, details.weight_bytes, parsed.launch) if details.model else None
        return break_down_log(log, parsed, shape, devices)
    except (*FIT_ERRORS, LogError) as error:
        raise InputError(str(error)) from None


@router.post("/memory", response=MemoryOut)
def break_down_memory(request: HttpRequest, memory_in: MemoryRequestIn) -> MemoryOut:
    """Break down each GPU's memory from a start-up log, with the settings that would free some. Nothing is stored."""
    return answer_memory_request([memory_in.log.encode(errors="replace")], memory_in)


class EngineBreakdownOut(MemoryOut):
    name: str
    endpoint: str | None
    node: str
    gpus: list[str]


def describe_breakdown(engine: EngineMemory) -> EngineBreakdownOut:
    return EngineBreakdownOut(
        name=engine.occupant.tenant.name,
        endpoint=engine.endpoint_name,
        node=engine.node.name,
        gpus=list(dict.fromkeys(pool.gpu.uuid for pool in engine.pools)),
        **dict(memory_out(engine.breakdown, engine.config_format)),
    )


@router.get("/ledgers", response=Page[EngineBreakdownOut])
def list_ledgers(
    request: HttpRequest, pagination: Query[Pagination], endpoint: str | None = None, node: str | None = None
) -> Page[EngineBreakdownOut]:
    """List each running engine's memory breakdown, with the settings that would free memory."""
    engines = FleetMemory(load_snapshot(timezone.now())).engines
    matching = [
        engine for engine in engines if endpoint in (None, engine.endpoint_name) and node in (None, engine.node.name)
    ]
    return pagination.of(matching, describe_breakdown)


class OrphanOut(BaseModel):
    node: str
    gpu: str
    gpu_index: int | None
    pid: int
    name: str | None
    user: str | None
    container_id: str | None
    memory_used_bytes: int | None


def find_orphans(snapshot: FleetSnapshot) -> list[OrphanOut]:
    return [
        OrphanOut(node=node.name, gpu=gpu.uuid, gpu_index=gpu.index, **asdict(process))
        for node in snapshot.nodes
        if node.is_live(snapshot.now) and b"orphaned" in node.stored_report_json()  # which saves parsing most reports
        for gpu in node.listed_gpus
        for process in gpu.processes or []
        if process.orphaned
    ]


@router.get("/restart-check", response=Page[RestartCheckOut])
def list_comebacks(request: HttpRequest, pagination: Query[Pagination], version: str = "") -> Page[RestartCheckOut]:
    """List each engine's and endpoint's restart check, failures first. `version` is a vLLM release to upgrade to."""
    return pagination.of(check_restarts(load_snapshot(timezone.now()), version), lambda row: row.describe())


@router.get("/orphans", response=Page[OrphanOut])
def list_orphans(request: HttpRequest, pagination: Query[Pagination]) -> Page[OrphanOut]:
    """List the workers that still hold a GPU after their server has exited."""
    return pagination.of(find_orphans(load_snapshot(timezone.now())), lambda orphan: orphan)
