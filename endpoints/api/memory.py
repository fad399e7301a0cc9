"""The API routes about GPU memory: launch predictions, memory breakdowns, restart checks and orphaned workers."""

from typing import Annotated, Any

from asgiref.sync import async_to_sync
from django.http import HttpRequest
from django.utils import timezone
from ninja import Query, Router
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from endpoints.memory.available_gpus import devices_for
from endpoints.memory.breakdowns import EngineMemory, FleetMemory
from endpoints.snapshot import FleetSnapshot, load_snapshot
from gpulse.clients.hub import HubError, fetch_model
from gpulse.common.errors import InputError
from gpulse.core.api.pagination import Page, Pagination
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import UTILIZATION, Launch, LaunchError
from gpulse.diagnosis.launch_files import ParsedLaunch, read_settings
from gpulse.diagnosis.memory.config import parse_config, read_shape
from gpulse.diagnosis.memory.fit import FitVerdict
from gpulse.diagnosis.memory.fit_request import checked_version, predict_fit
from gpulse.diagnosis.memory.gpus import GpuDevice, GpuSpecError, named_devices, parse_size, sized_device
from gpulse.diagnosis.memory.restart_check import check_restart
from gpulse.diagnosis.memory.results import FitOut, MemoryOut, memory_out
from gpulse.diagnosis.memory.settings import NEWEST_VLLM
from gpulse.diagnosis.memory.shape import ModelShape, ShapeError

router = Router(tags=["memory"])
FIT_ERRORS = (LaunchError, GpuSpecError, ShapeError, HubError)
_WORST_FIRST = [FitVerdict.WILL_NOT_START, FitVerdict.UNCERTAIN, FitVerdict.STARTS]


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
        **dict(memory_out(engine.ledger, engine.form)),
    )


@router.get("/ledgers", response=Page[EngineBreakdownOut])
def list_ledgers(
    request: HttpRequest, window: Query[Pagination], endpoint: str | None = None, node: str | None = None
) -> Page[EngineBreakdownOut]:
    engines = FleetMemory(load_snapshot(timezone.now())).engines
    wanted = [one for one in engines if endpoint in (None, one.endpoint_name) and node in (None, one.node.name)]
    return window.of(wanted, describe_breakdown)


class RestartCheckOut(BaseModel):
    name: str
    endpoint: str | None
    node: str
    engine: str
    version: str | None
    verdict: FitVerdict
    cause: str | None
    reason: str
    fix: str | None
    change: str | None
    safe_utilization: float | None
    kv_tokens: int | None  # now
    kv_tokens_after: int | None


class OrphanOut(BaseModel):
    node: str
    gpu: str
    gpu_index: int | None
    pid: int
    name: str | None
    user: str | None
    container_id: str | None
    memory_used_bytes: int | None


def _check_engine(engine: EngineMemory, version: str | None) -> RestartCheckOut:
    tenant, past = engine.occupant.tenant, engine.ledger.reconstruction
    knows_settings = tenant.settings_known or past.record.launch.utilization is not None
    found = check_restart(past, version, knows_settings=knows_settings)
    safe = found.advice.flags.get(UTILIZATION) if found.advice else None
    return RestartCheckOut(
        name=tenant.name,
        endpoint=engine.endpoint_name,
        node=engine.node.name,
        engine=tenant.engine,
        version=tenant.version,
        verdict=found.verdict,
        cause=found.cause,
        reason=found.reason,
        fix=found.advice.text if found.advice else None,
        change=(found.advice.change(engine.form, tenant.engine) if found.advice else None) or None,
        safe_utilization=safe if isinstance(safe, float) else None,
        kv_tokens=past.reported_tokens,
        kv_tokens_after=found.kv_tokens,
    )


def check_restarts(picture: FleetSnapshot, version_text: str) -> list[tuple[RestartCheckOut, EngineMemory]]:
    try:
        version = checked_version(version_text) or (NEWEST_VLLM if version_text.strip() else None)
    except LaunchError as error:
        raise InputError(str(error)) from None
    judged = [(_check_engine(engine, version), engine) for engine in FleetMemory(picture).engines]
    return sorted(judged, key=lambda pair: (_WORST_FIRST.index(pair[0].verdict), pair[0].name))


def find_orphans(picture: FleetSnapshot) -> list[OrphanOut]:
    return [
        OrphanOut(node=node.name, gpu=gpu.uuid, gpu_index=gpu.index, **dict(process))
        for node in picture.nodes
        if node.is_live(picture.now)
        for gpu in node.listed_gpus
        for process in gpu.processes or []
        if process.orphaned
    ]


@router.get("/restart-check", response=Page[RestartCheckOut])
def list_comebacks(request: HttpRequest, window: Query[Pagination], version: str = "") -> Page[RestartCheckOut]:
    """Those that would not start come first. `version` is a vLLM release to upgrade to."""
    return window.of(check_restarts(load_snapshot(timezone.now()), version), lambda pair: pair[0])


@router.get("/orphans", response=Page[OrphanOut])
def list_orphans(request: HttpRequest, window: Query[Pagination]) -> Page[OrphanOut]:
    return window.of(find_orphans(load_snapshot(timezone.now())), lambda orphan: orphan)
