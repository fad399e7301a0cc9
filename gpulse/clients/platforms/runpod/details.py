"""What is kept of the management API's answers. They hold secrets, so only the fields named here are taken."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel

from gpulse.clients.platforms.base import Text
from gpulse.clients.platforms.runpod.health import count
from gpulse.diagnosis.launch import LaunchError, format_command
from gpulse.diagnosis.launch_files.documents import as_variables
from gpulse.diagnosis.launch_files.runpod import read_variables
from gpulse.diagnosis.redact import safe_launch

_MOST_WORKERS = 50


class Setup(BaseModel):
    min_workers: int | None = None
    max_workers: int | None = None
    idle_timeout_seconds: int | None = None
    execution_timeout_seconds: float | None = None
    has_volume: bool | None = None
    image: Text | None = None
    model: Text | None = None
    launch: str | None = None


class Worker(BaseModel):
    id: Text
    status: Text | None = None
    gpu: Text | None = None
    gpu_count: int | None = None
    data_center: Text | None = None
    is_stale: bool = False  # it still runs the release before the last


class Crash(BaseModel):
    at: datetime | None = None
    status: int | None = None
    is_oom_kill: bool = False


class WorkerLog(BaseModel):
    """Its lines are masked when they are read."""

    worker: str
    at: datetime
    lines: list[str] = []
    system_lines: list[str] = []
    starts: list[datetime] = []
    crashes: list[Crash] = []  # since RunPod last stopped it on purpose


class Pause(BaseModel):
    until: datetime
    note: str


class Details(BaseModel):
    setup: Setup = Setup()
    workers: list[Worker] = []
    workers_at: datetime | None = None
    logs: list[WorkerLog] = []  # newest first
    looked_at: datetime | None = None
    logs_sought_at: datetime | None = None
    wrong_since: datetime | None = None
    pauses: dict[str, Pause] = {}  # by what was asked for
    asker: str = ""  # a digest of the address and the key, since the pauses hold only for those

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(pause.note for pause in self.pauses.values()))


def _text(holder: dict[str, Any], *names: str) -> str | None:
    return next((value for name in names if isinstance(value := holder.get(name), str) and value), None)


def _either(first: int | None, second: int | None) -> int | None:
    return second if first is None else first


def setup_of(body: dict[str, Any]) -> Setup:
    """The flat names are those of the API's first version."""
    workers = body.get("workers")
    timeout_ms = count(body, "timeout", "executionTimeoutMs")
    idle_timeouts = (count(holder, "idleTimeout") for holder in (workers, body.get("scaling"), body))
    volumes = [body[name] for name in ("networkVolumes", "networkVolumeIds", "networkVolumeId") if name in body]
    model, launch = _launch(as_variables(body.get("env")))
    return Setup(
        min_workers=_either(count(workers, "min"), count(body, "workersMin")),
        max_workers=_either(count(workers, "max"), count(body, "workersMax")),
        idle_timeout_seconds=next((seconds for seconds in idle_timeouts if seconds is not None), None),
        execution_timeout_seconds=timeout_ms / 1000 if timeout_ms else None,
        has_volume=any(volumes) if volumes else None,
        image=_text(body, "image", "imageName"),
        model=model,
        launch=launch,
    )


def _launch(variables: dict[str, str]) -> tuple[str | None, str | None]:
    if "MODEL_NAME" not in variables:
        return None, None
    try:
        launch = safe_launch(read_variables(variables).launch)
    except LaunchError:
        return None, None
    return launch.model, format_command(launch)


def workers_of(listed: list[Any]) -> list[Worker]:
    return [
        Worker(
            id=name,
            status=(_text(one, "status") or "").lower() or None,
            gpu=_text(one, "gpuTypeId"),
            gpu_count=count(one, "gpuCount"),
            data_center=_text(one, "dataCenterId"),
            is_stale=one.get("isStale") is True,
        )
        for one in listed[:_MOST_WORKERS]
        if isinstance(one, dict) and (name := _text(one, "id"))
    ]
