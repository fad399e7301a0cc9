"""What is kept of the management API's answers. They hold secrets, so only the fields named here are taken."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel

from gpulse.clients.platforms.base import Text
from gpulse.clients.platforms.runpod.health import count_field
from gpulse.diagnosis.launch import LaunchError, format_command
from gpulse.diagnosis.launch_files.documents import as_variables
from gpulse.diagnosis.launch_files.runpod import read_variables
from gpulse.diagnosis.launch_redaction import safe_launch

_MAX_WORKERS = 50


class RunPodConfig(BaseModel):
    min_workers: int | None = None
    max_workers: int | None = None
    idle_timeout_seconds: int | None = None
    execution_timeout_seconds: float | None = None
    has_volume: bool | None = None
    image: Text | None = None
    model: Text | None = None
    launch: str | None = None


class RunPodWorker(BaseModel):
    id: Text
    status: Text | None = None
    gpu: Text | None = None
    gpu_count: int | None = None
    data_center: Text | None = None
    is_stale: bool = False  # it still runs the release before the last


class WorkerCrash(BaseModel):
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
    crashes: list[WorkerCrash] = []  # since RunPod last stopped it on purpose


class RequestPause(BaseModel):
    until: datetime
    note: str


class RunPodDetails(BaseModel):
    setup: RunPodConfig = RunPodConfig()
    workers: list[RunPodWorker] = []
    workers_at: datetime | None = None
    logs: list[WorkerLog] = []  # newest first
    looked_at: datetime | None = None
    logs_sought_at: datetime | None = None
    wrong_since: datetime | None = None
    pauses: dict[str, RequestPause] = {}  # by what was asked for
    asker: str = ""  # a digest of the address and the key, since the pauses hold only for those

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(pause.note for pause in self.pauses.values()))


def _text(holder: dict[str, Any], *names: str) -> str | None:
    return next((value for name in names if isinstance(value := holder.get(name), str) and value), None)


def _either(first: int | None, second: int | None) -> int | None:
    return second if first is None else first


def parse_config(body: dict[str, Any]) -> RunPodConfig:
    """The flat names are those of the API's first version."""
    workers = body.get("workers")
    timeout_ms = count_field(body, "timeout", "executionTimeoutMs")
    idle_timeouts = (count_field(holder, "idleTimeout") for holder in (workers, body.get("scaling"), body))
    volumes = [body[name] for name in ("networkVolumes", "networkVolumeIds", "networkVolumeId") if name in body]
    model, launch = _launch(as_variables(body.get("env")))
    return RunPodConfig(
        min_workers=_either(count_field(workers, "min"), count_field(body, "workersMin")),
        max_workers=_either(count_field(workers, "max"), count_field(body, "workersMax")),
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


def parse_workers(listed: list[Any]) -> list[RunPodWorker]:
    return [
        RunPodWorker(
            id=name,
            status=(_text(one, "status") or "").lower() or None,
            gpu=_text(one, "gpuTypeId"),
            gpu_count=count_field(one, "gpuCount"),
            data_center=_text(one, "dataCenterId"),
            is_stale=one.get("isStale") is True,
        )
        for one in listed[:_MAX_WORKERS]
        if isinstance(one, dict) and (name := _text(one, "id"))
    ]
