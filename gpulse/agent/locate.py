"""Finds this machine's agent and how it was started, so that nobody has to repeat its flags."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import Field

from gpulse.agent.errors import AgentError
from gpulse.agent.procfs import HostPaths, ProcFs, list_directory
from gpulse.agent.state import SavedRecord, default_state_dir, is_locked
from gpulse.protocol.report import Record

_SERVICE_STATE_DIR = Path("/var/lib/gpulse-agent")
_SETUP_FILE = "setup.json"


class AgentSetup(Record):
    """What the agent notes in its state folder as it starts. The token is left out."""

    name: str
    server: str | None = None
    broker: str | None = Field(None, repr=False)
    log_globs: list[str] = []
    docker_host: str | None = None
    journal_units: list[str] = []


def setup_file(folder: Path) -> SavedRecord[AgentSetup]:
    return SavedRecord(folder / _SETUP_FILE, AgentSetup)


def find_state_dir(name: str | None, also: Sequence[Path] = ()) -> Path | None:
    """A running agent's in a usual place, else any running agent's, else that of one that has stopped."""
    usual = [folder for folder in (*_default_state_dirs(), *also) if _is_state_dir_of(folder, name)]
    found = [folder for folder in usual if is_locked(folder)]
    found = (
        found
        or [folder for folder in _running_agents_state_dirs(ProcFs(HostPaths().proc)) if _is_state_dir_of(folder, name)]
        or usual
    )
    if len(found := list(dict.fromkeys(found))) > 1:
        raise AgentError(f"several agents were found; choose one with --state-dir: {', '.join(map(str, found))}")
    return found[0] if found else None


def is_state_dir(folder: Path) -> bool:
    return os.access(folder / "lock", os.F_OK) and os.access(folder / "credentials.json", os.F_OK)


def _is_state_dir_of(folder: Path, name: str | None) -> bool:
    if not is_state_dir(folder):
        return False
    return name is None or ((setup := setup_file(folder).load()) is not None and setup.name == name)


def _default_state_dirs() -> Iterator[Path]:
    yield _SERVICE_STATE_DIR
    with contextlib.suppress(AgentError):  # a user with no home
        parent = default_state_dir("any").parent
        yield from (parent / name for name in sorted(list_directory(parent)))


def _running_agents_state_dirs(proc: ProcFs) -> Iterator[Path]:
    """An agent keeps its folder's lock open. Only its own user and root can see that."""
    for pid in sorted(proc.pids()):
        words = proc.text(pid, "cmdline").split("\0")
        if "agent" not in words or not any(word.rpartition("/")[2] == "gpulse" for word in words):
            continue
        for descriptor in list_directory(proc.path(pid, "fd")):
            if (target := proc.link(pid, f"fd/{descriptor}") or "").endswith("/lock"):
                folder, from_inside = Path(target).parent, proc.path(pid, f"root{target}").parent
                try:
                    is_same = folder.samefile(from_inside)
                except OSError:
                    is_same = False
                yield folder if is_same else from_inside  # which is the way into a container
