"""Asks the agent on this machine to pause or resume, and waits for it to confirm.

`pause_file` defines the files that carry the request and the confirmation.
"""

import contextlib
import os
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from gpulse.agent.errors import AgentError
from gpulse.agent.pause_file import (
    MAX_PAUSE_SECONDS,
    REQUEST_FILE,
    PauseRequest,
    PauseStatus,
    current_pause,
    format_utc,
    status_file,
)
from gpulse.agent.state import is_locked

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class PauseResult:
    is_done: bool
    message: str


def pause(directory: Path, seconds: float, wait_seconds: float) -> PauseResult:
    if not 1 <= seconds <= MAX_PAUSE_SECONDS:
        raise AgentError("--for must be from 1s to 24h; pause again to make a pause longer")
    request = PauseRequest(id=uuid.uuid4().hex, until=time.time() + seconds)
    _write_as_directory_owner(directory / REQUEST_FILE, request.model_dump_json().encode())
    until = format_utc(request.until)
    status = _wait_for_status(directory, request.id, min(wait_seconds, seconds))
    if not is_locked(directory):
        return PauseResult(
            True, f"No agent is running in {directory}. One that starts there stays paused until {until}."
        )
    remains = f"The pause remains until {until}."
    if status is None:
        return PauseResult(
            False, f"The agent has not responded, and may still hold the driver; read its log. {remains}"
        )
    if status.readers:
        pids = ", ".join(map(str, status.readers))
        stuck = f"The agent's NVML reader (pid {pids}) was killed, but is blocked in the driver and still holds it"
        return PauseResult(False, f"{stuck}. If that lasts, only a reboot frees it. {remains}")
    return PauseResult(True, f"The agent has released the driver until {until}. `gpulse agent resume` ends that early.")


def resume(directory: Path, wait_seconds: float) -> PauseResult:
    was_paused = current_pause(directory) is not None
    try:
        (directory / REQUEST_FILE).unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(directory, error) from None
    if not was_paused:
        return PauseResult(True, "The agent was not paused.")
    status = _wait_for_status(directory, None, wait_seconds)
    if not is_locked(directory):
        return PauseResult(True, f"The pause is over. No agent is running in {directory}.")
    if status is None or status.driver is None:
        return PauseResult(False, "The pause is over, but the agent has not responded; read its log.")
    if status.driver.status != "ok":
        why = status.driver.status_detail or status.driver.status
        return PauseResult(
            False, f"The pause is over, but the agent cannot read the driver: {why}. Run `gpulse doctor`."
        )
    return PauseResult(
        True, f"The agent reads the GPUs again, with driver {status.driver.version or 'of unknown version'}."
    )


def _wait_for_status(directory: Path, pause_id: str | None, seconds: float) -> PauseStatus | None:
    deadline = time.monotonic() + seconds
    while True:
        status = status_file(directory).load()
        if status and status.pause_id != pause_id:
            status = None
        if (status and not status.readers) or time.monotonic() >= deadline or not is_locked(directory):
            return status
        time.sleep(_POLL_SECONDS)


def _write_as_directory_owner(path: Path, content: bytes) -> None:
    """Write a file atomically, owned by the directory's owner.

    The caller may be root, so the file must stay readable by the agent and no symlink may be followed.
    """
    try:
        descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
        try:
            with os.fdopen(descriptor, "wb") as file:
                if os.geteuid() == 0:
                    owner = path.parent.stat()
                    os.fchown(descriptor, owner.st_uid, owner.st_gid)
                file.write(content)
                file.flush()
                os.fsync(descriptor)  # the pause must survive the reboot that often ends a driver upgrade
            Path(draft).replace(path)
        finally:
            with contextlib.suppress(OSError):
                Path(draft).unlink()
    except OSError as error:
        raise _unwritable(path.parent, error) from None


def _unwritable(directory: Path, error: OSError) -> AgentError:
    advice = "; run this as the agent's user, or with sudo" if isinstance(error, PermissionError) else ""
    return AgentError(f"cannot write to the state directory {directory}: {error.strerror}{advice}")
