"""Opens log files, and records positions in them that reveal when a file has been truncated or replaced."""

import glob
import os
import stat
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

FileId = tuple[int, int]

_FINGERPRINT_BYTES = 256
_MAX_FILES = 1000


class LogPosition(NamedTuple):
    path: str
    file: FileId
    offset: int
    # A CRC of the bytes before the offset. It reveals a file that was truncated and regrew between two polls.
    fingerprint: int


class LogFile:
    """An open file, which stays readable after it is renamed or deleted. Raises OSError if it cannot be opened."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.id = file_id(self.status())

    def status(self) -> os.stat_result:
        return os.fstat(self._descriptor)

    def read(self, offset: int, size: int) -> bytes:
        try:
            return os.pread(self._descriptor, size, offset)
        except OSError:
            return b""

    def mark(self, offset: int) -> LogPosition:
        """Return the position at `offset`, with a fingerprint of the bytes before it."""
        size = min(offset, _FINGERPRINT_BYTES)
        return LogPosition(self.path, self.id, offset, zlib.crc32(self.read(offset - size, size)))

    def holds(self, mark: LogPosition) -> bool:
        """Return whether the position is still valid: the same file, with the same bytes before the offset."""
        return self.mark(mark.offset)[1:] == mark[1:]

    def close(self) -> None:
        os.close(self._descriptor)


def file_id(status: os.stat_result) -> FileId:
    return status.st_dev, status.st_ino


def stat_regular_file(path: str | Path) -> os.stat_result | None:
    """Return the file's status, or None unless it is a regular file.

    Reading a pipe would take lines away from its real reader.
    """
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def matching_files(patterns: Sequence[str]) -> dict[str, os.stat_result]:
    """Return the status of each file that matches a glob, by path, most recently written first."""
    # Path.glob takes no absolute pattern.
    paths = {path for pattern in patterns for path in glob.glob(os.path.expanduser(pattern), recursive=True)}  # noqa: PTH111, PTH207
    found = {file_id(status): (path, status) for path in sorted(paths) if (status := stat_regular_file(path))}
    return dict(sorted(found.values(), key=lambda entry: -entry[1].st_mtime)[:_MAX_FILES])
