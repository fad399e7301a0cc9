"""The file system as another process sees it, which in a container is not the agent's."""

import os
import posixpath
from pathlib import Path

from gpulse.agent.procfs import ProcFs, read_text

_MAX_LINKS = 40
# Start times are counted from a boot time that is rounded to a second.
_CLOCK_SLACK_SECONDS = 2


class ProcessFiles:
    def __init__(self, proc: ProcFs, pid: int, started_at: float) -> None:
        self._started_at = started_at
        self._cwd = proc.link(pid, "cwd")
        self._root: Path | None = proc.path(pid, "root")
        # Without effective_ids, the capabilities that a unit gives to a user other than root are not counted.
        if not os.access(self._root, os.X_OK, effective_ids=True):
            # Another user's process. Its paths are ours only if its mounts are.
            mounts = proc.text(pid, "mountinfo")
            self._root = Path("/") if mounts and mounts == read_text(proc.root / "self/mountinfo") else None

    def absolute(self, path: str) -> str | None:
        if path.startswith("/"):
            return path
        return posixpath.join(self._cwd, path) if self._cwd else None

    def locate(self, path: str) -> Path | None:
        """Where the agent can open a path. The kernel would resolve a container's absolute links on the host."""
        absolute = self.absolute(path)
        if self._root is None or absolute is None or "\0" in absolute:
            return None
        done: list[str] = []
        waiting, links = absolute.split("/"), 0
        while waiting and links <= _MAX_LINKS:
            part = waiting.pop(0)
            if part == "..":
                done = done[:-1]
            elif part not in ("", "."):
                try:
                    target = str(self._root.joinpath(*done, part).readlink())
                except OSError:
                    done.append(part)
                    continue
                links += 1
                done = [] if target.startswith("/") else done
                waiting = target.split("/") + waiting
        return None if waiting else self._root.joinpath(*done)

    def read(self, name: str, limit_bytes: int = 256 * 1024) -> str | None:
        """A small regular file, as it was at the launch."""
        path = self.locate(name)
        try:
            if path is None or not path.is_file() or not self.predates_launch(path):
                return None
            with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                content = file.read(limit_bytes + 1)
        except OSError:
            return None
        return content.decode("utf-8-sig", "replace") if len(content) <= limit_bytes else None

    def size(self, name: str) -> int | None:
        path = self.locate(name)
        try:
            return path.stat().st_size if path and path.is_file() and self.predates_launch(path) else None
        except OSError:
            return None

    def predates_launch(self, path: Path) -> bool:
        """A file changed since then does not say what the running process has loaded."""
        try:
            return path.stat().st_mtime <= self._started_at + _CLOCK_SLACK_SECONDS
        except OSError:
            return False
