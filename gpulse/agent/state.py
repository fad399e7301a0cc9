"""Locks the agent's state directory, and saves small records in it that survive a restart."""

import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel

from gpulse.agent.errors import AgentError

logger = logging.getLogger(__name__)
R = TypeVar("R", bound=BaseModel)


def default_state_dir(node: str) -> Path:
    base = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not base.is_absolute():
        try:
            base = Path.home() / ".local" / "state"
        except RuntimeError:
            raise AgentError("this user has no home directory, so --state-dir is needed") from None
    return base / "gpulse-agent" / node


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(directory / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise AgentError(f"cannot write to the state directory {directory}: {error.strerror}") from None
    try:
        try:
            _acquire_lock(lock)
        except BlockingIOError:
            raise AgentError(f"another agent is using the state directory {directory}") from None
        except OSError as error:
            raise AgentError(f"cannot lock the state directory {directory}: {error.strerror}") from None
        yield
    finally:
        os.close(lock)


def _acquire_lock(lock: int) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:  # retry once, because `is_locked` takes the lock for an instant
        time.sleep(0.07)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def is_locked(directory: Path) -> bool:
    """Return whether an agent is running in the state directory."""
    try:
        with (directory / "lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    except OSError as error:
        raise AgentError(f"cannot tell whether an agent is running in {directory}: {error.strerror}") from None
    return False


def write_private(path: Path, content: bytes, durable: bool = False) -> None:
    """Replace a file atomically, making it readable only by its owner."""
    draft = path.with_suffix(".draft")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


class SavedRecord(Generic[R]):
    """A pydantic model saved as a JSON file, on a best-effort basis.

    A missing, corrupt or unwritable file never stops the agent.
    """

    def __init__(self, path: Path | None, kind: type[R]) -> None:
        self._path = path
        self._kind = kind
        self._on_disk: R | None = None
        self._failing = False

    def load(self) -> R | None:
        if self._path:
            with contextlib.suppress(OSError, ValueError):
                self._on_disk = self._kind.model_validate_json(self._path.read_bytes())
        return self._on_disk

    def save(self, record: R) -> None:
        if not self._path or record == self._on_disk:
            return
        try:
            write_private(self._path, record.model_dump_json().encode())
            self._on_disk, self._failing = record, False
        except (OSError, ValueError) as error:  # ValueError: a path that is not UTF-8
            if not self._failing:
                logger.warning("Cannot save %s: %s", self._path, error)
            self._failing = True
