"""Reads files as another process sees them. A process in a container has a different file system from the agent's."""

import os
import posixpath
from pathlib import Path

from gpulse.agent.procfs import ProcFs, read_text
from gpulse.common.text import decode_text

_MAX_LINKS = 40
# A process's start time is inexact, because it is counted from a boot time that is rounded to a second.
_CLOCK_SLACK_SECONDS = 2


class ProcessFiles:
    def __init__(self, proc: ProcFs, pid: int, started_at: float) -> None:
        self._started_at = started_at
        self._cwd = proc.link(pid, "cwd")
        self._root: Path | None = proc.path(pid, "root")
        # `effective_ids` makes the check count capabilities that a systemd unit grants to a non-root user.
        if not os.access(self._root, os.X_OK, effective_ids=True):
            # The process belongs to another user, so its root is closed to the agent. The agent can use its own root
            # instead only if both have the same mounts.
            mounts = proc.text(pid, "mountinfo")
            self._root = Path("/") if mounts and mounts == read_text(proc.root / "self/mountinfo") else None

    def absolute(self, path: str) -> str | None:
        if path.startswith("/"):
            return path
        return posixpath.join(self._cwd, path) if self._cwd else None

    def locate(self, path: str) -> Path | None:
        """Translate one of the process's paths to a path that the agent can open.

        Symlinks are resolved here, because the kernel would resolve a container's absolute links against the host.
        """
        absolute = self.absolute(path)
        if self._root is None or absolute is None or "\0" in absolute:
            return None
        resolved: list[str] = []
        remaining, links = absolute.split("/"), 0
        while remaining and links <= _MAX_LINKS:
            part = remaining.pop(0)
            if part == "..":
                resolved = resolved[:-1]
            elif part not in ("", "."):
                try:
                    target = str(self._root.joinpath(*resolved, part).readlink())
                except OSError:
                    resolved.append(part)
                    continue
                links += 1
                resolved = [] if target.startswith("/") else resolved
                remaining = target.split("/") + remaining
        return None if remaining else self._root.joinpath(*resolved)

    def read(self, name: str, limit_bytes: int = 256 * 1024) -> str | None:
        """Return a regular file's text, or None if it is unreadable, too large, or was modified after the launch."""
        path = self.locate(name)
        try:
            if path is None or not path.is_file() or not self.predates_launch(path):
                return None
            with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                content = file.read(limit_bytes + 1)
        except OSError:
            return None
        return decode_text(content) if len(content) <= limit_bytes else None

    def size(self, name: str) -> int | None:
        path = self.locate(name)
        try:
            return path.stat().st_size if path and path.is_file() and self.predates_launch(path) else None
        except OSError:
            return None

    def predates_launch(self, path: Path) -> bool:
        """Return whether the file is unchanged since the launch. A newer file is not what the process loaded."""
        try:
            return path.stat().st_mtime <= self._started_at + _CLOCK_SLACK_SECONDS
        except OSError:
            return False
