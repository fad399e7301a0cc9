"""Which running engines would not come back from a restart or an upgrade, and which dead ones still hold a card."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from ninja import Query, Router
from pydantic import BaseModel

from endpoints.memory.breakdowns import EngineMemory, FleetMemory
from endpoints.snapshot import FleetSnapshot, load_snapshot
from gpulse.common.errors import InputError
from gpulse.core.api.pagination import Page, Pagination
from gpulse.diagnosis.launch import UTILIZATION, LaunchError
from gpulse.diagnosis.memory.fit import FitVerdict
from gpulse.diagnosis.memory.fit_request import checked_version
from gpulse.diagnosis.memory.restart_check import check_restart
from gpulse.diagnosis.memory.settings import NEWEST_VLLM

router = Router(tags=["memory"])
_WORST_FIRST = [FitVerdict.WILL_NOT_START, FitVerdict.UNCERTAIN, FitVerdict.STARTS]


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


def _judge(engine: EngineMemory, version: str | None) -> RestartCheckOut:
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


def _comebacks(picture: FleetSnapshot, version_text: str) -> list[tuple[RestartCheckOut, EngineMemory]]:
    try:
        version = checked_version(version_text) or (NEWEST_VLLM if version_text.strip() else None)
    except LaunchError as error:
        raise InputError(str(error)) from None
    judged = [(_judge(engine, version), engine) for engine in FleetMemory(picture).engines]
    return sorted(judged, key=lambda pair: (_WORST_FIRST.index(pair[0].verdict), pair[0].name))


def _orphans(picture: FleetSnapshot) -> list[OrphanOut]:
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
    return window.of(_comebacks(load_snapshot(timezone.now()), version), lambda pair: pair[0])


@router.get("/orphans", response=Page[OrphanOut])
def list_orphans(request: HttpRequest, window: Query[Pagination]) -> Page[OrphanOut]:
    return window.of(_orphans(load_snapshot(timezone.now())), lambda orphan: orphan)


def page(request: HttpRequest) -> HttpResponse:
    picture, version = load_snapshot(timezone.now()), request.GET.get("version", "").strip()
    context: dict[str, object] = {
        "title": "Would it come back?",
        "version": version,
        "newest": NEWEST_VLLM,
        "orphans": _orphans(picture),
        "silent": [node for node in picture.nodes if not node.is_live(picture.now)],
    }
    try:
        rows = _comebacks(picture, version)
    except InputError as error:
        return render(request, "comeback.html", context | {"error": error}, status=400)
    context["count"] = len(rows)
    context["troubled"] = [row for row in rows if row[0].verdict is not FitVerdict.STARTS]
    context["fine"] = [row for row in rows if row[0].verdict is FitVerdict.STARTS]
    return render(request, "comeback.html", context)
