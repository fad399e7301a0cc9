"""The other end of `gpulse.agent.pause_file`: asks an agent on this machine to pause or resume, and waits for its answer."""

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


def pause(folder: Path, seconds: float, wait_seconds: float) -> PauseResult:
    if not 1 <= seconds <= MAX_PAUSE_SECONDS:
        raise AgentError("--for must be from 1s to 24h; pause again to make a pause longer")
    request = PauseRequest(id=uuid.uuid4().hex, until=time.time() + seconds)
    _write_as_directory_owner(folder / REQUEST_FILE, request.model_dump_json().encode())
    until = format_utc(request.until)
    answer = _wait_for_status(folder, request.id, min(wait_seconds, seconds))
    if not is_locked(folder):
        return PauseResult(True, f"No agent is running in {folder}. One that starts there stays paused until {until}.")
    stands = f"The pause stands until {until}."
    if answer is None:
        return PauseResult(False, f"The agent has not answered, and may still hold the driver; read its log. {stands}")
    if answer.readers:
        pids = ", ".join(map(str, answer.readers))
        stuck = f"The agent's NVML reader (pid {pids}) was killed, but is blocked in the driver and still holds it"
        return PauseResult(False, f"{stuck}. If that lasts, only a reboot frees it. {stands}")
    return PauseResult(
        True, f"The agent has let go of the driver until {until}. `gpulse agent resume` ends that early."
    )


def resume(folder: Path, wait_seconds: float) -> PauseResult:
    was_paused = current_pause(folder) is not None
    try:
        (folder / REQUEST_FILE).unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None
    if not was_paused:
        return PauseResult(True, "The agent was not paused.")
    answer = _wait_for_status(folder, None, wait_seconds)
    if not is_locked(folder):
        return PauseResult(True, f"The pause is over. No agent is running in {folder}.")
    if answer is None or answer.driver is None:
        return PauseResult(False, "The pause is over, but the agent has not answered; read its log.")
    if answer.driver.status != "ok":
        why = answer.driver.status_detail or answer.driver.status
        return PauseResult(
            False, f"The pause is over, but the agent cannot read the driver: {why}. Run `gpulse doctor`."
        )
    return PauseResult(
        True, f"The agent reads the GPUs again, with driver {answer.driver.version or 'of unknown version'}."
    )


def _wait_for_status(folder: Path, pause_id: str | None, seconds: float) -> PauseStatus | None:
    deadline = time.monotonic() + seconds
    while True:
        answer = status_file(folder).load()
        if answer and answer.pause_id != pause_id:
            answer = None
        if (answer and not answer.readers) or time.monotonic() >= deadline or not is_locked(folder):
            return answer
        time.sleep(_POLL_SECONDS)


def _write_as_directory_owner(path: Path, content: bytes) -> None:
    """Root may be writing into the agent's folder: the agent must be able to read it, and no link may be followed."""
    try:
        descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
        try:
            with os.fdopen(descriptor, "wb") as file:
                if os.geteuid() == 0:
                    owner = path.parent.stat()
                    os.fchown(descriptor, owner.st_uid, owner.st_gid)
                file.write(content)
                file.flush()
                os.fsync(descriptor)  # a driver upgrade often ends in a reboot
            Path(draft).replace(path)
        finally:
            with contextlib.suppress(OSError):
                Path(draft).unlink()
    except OSError as error:
        raise _unwritable(path.parent, error) from None


def _unwritable(folder: Path, error: OSError) -> AgentError:
    advice = "; run this as the agent's user, or with sudo" if isinstance(error, PermissionError) else ""
    return AgentError(f"cannot write to the state folder {folder}: {error.strerror}{advice}")
