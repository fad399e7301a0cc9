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
    LONGEST_PAUSE_SECONDS,
    REQUEST_FILE,
    Answer,
    Pause,
    answer_file,
    clock,
    current_pause,
)
from gpulse.agent.state import is_locked

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Outcome:
    is_done: bool
    message: str


def pause(folder: Path, seconds: float, wait_seconds: float) -> Outcome:
    if not 1 <= seconds <= LONGEST_PAUSE_SECONDS:
        raise AgentError("--for must be from 1s to 24h; pause again to make a pause longer")
    request = Pause(id=uuid.uuid4().hex, until=time.time() + seconds)
    _write_for_owner(folder / REQUEST_FILE, request.model_dump_json().encode())
    until = clock(request.until)
    answer = _wait(folder, request.id, min(wait_seconds, seconds))
    if not is_locked(folder):
        return Outcome(True, f"No agent is running in {folder}. One that starts there stays paused until {until}.")
    stands = f"The pause stands until {until}."
    if answer is None:
        return Outcome(False, f"The agent has not answered, and may still hold the driver; read its log. {stands}")
    if answer.readers:
        pids = ", ".join(map(str, answer.readers))
        stuck = f"The agent's NVML reader (pid {pids}) was killed, but is blocked in the driver and still holds it"
        return Outcome(False, f"{stuck}. If that lasts, only a reboot frees it. {stands}")
    return Outcome(True, f"The agent has let go of the driver until {until}. `gpulse agent resume` ends that early.")


def resume(folder: Path, wait_seconds: float) -> Outcome:
    was_paused = current_pause(folder) is not None
    try:
        (folder / REQUEST_FILE).unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None
    if not was_paused:
        return Outcome(True, "The agent was not paused.")
    answer = _wait(folder, None, wait_seconds)
    if not is_locked(folder):
        return Outcome(True, f"The pause is over. No agent is running in {folder}.")
    if answer is None or answer.driver is None:
        return Outcome(False, "The pause is over, but the agent has not answered; read its log.")
    if answer.driver.status != "ok":
        why = answer.driver.status_detail or answer.driver.status
        return Outcome(False, f"The pause is over, but the agent cannot read the driver: {why}. Run `gpulse doctor`.")
    return Outcome(
        True, f"The agent reads the GPUs again, with driver {answer.driver.version or 'of unknown version'}."
    )


def _wait(folder: Path, pause_id: str | None, seconds: float) -> Answer | None:
    deadline = time.monotonic() + seconds
    while True:
        answer = answer_file(folder).load()
        if answer and answer.pause_id != pause_id:
            answer = None
        if (answer and not answer.readers) or time.monotonic() >= deadline or not is_locked(folder):
            return answer
        time.sleep(_POLL_SECONDS)


def _write_for_owner(path: Path, content: bytes) -> None:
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
