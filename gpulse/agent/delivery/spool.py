"""Reports that wait on disk for the server, one to a file. They are unsigned, because the key may change meanwhile."""

import contextlib
import logging
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

from gpulse.agent.procfs import list_directory
from gpulse.agent.state import write_private
from gpulse.protocol.report import Report

logger = logging.getLogger(__name__)

MAX_SPOOL_BYTES = 64 * 1024 * 1024
MAX_IN_MEMORY_BYTES = 2 * 1024 * 1024
UNCONFIRMED_DIR = "unconfirmed"  # inside the spool: a second one, of the reports that the broker has taken
_BLOCK_BYTES = 4096


class Spool:
    """What the disk will not take is held in memory, compressed."""

    def __init__(self, folder: Path, max_bytes: int = MAX_SPOOL_BYTES) -> None:
        self.folder = folder
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._sizes: dict[int, int] = {}  # by number, oldest first
        self._held: dict[int, bytes] = {}
        self._held_bytes = 0
        self._warned: set[str] = set()
        for name in sorted(list_directory(folder)):
            number, _, suffix = name.partition(".")
            with contextlib.suppress(OSError):
                if suffix == "draft":
                    (folder / name).unlink()
                elif number.isdecimal() and self._path(int(number)).name == name:
                    self._sizes[int(number)] = _size_on_disk((folder / name).stat().st_size)
        self._bytes = sum(self._sizes.values())
        self._next = max(self._sizes, default=0) + 1

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, report: str) -> int | None:
        """Return the report's number, or None if it is larger than the whole spool."""
        content = report.encode()
        size = _size_on_disk(len(content))
        with self._lock:
            while self._sizes and self._bytes + size > self._max_bytes:
                self._warn("The spool is full, so the oldest reports are being dropped")
                self._remove(next(iter(self._sizes)))
            if size > self._max_bytes:
                return None
            number, self._next = self._next, self._next + 1
            self._sizes[number] = size
            self._bytes += size
            if self._write(number, content):
                self._write_held()
            else:
                self._hold(number, content)
            return number

    def close(self) -> None:
        with self._lock:
            self._write_held()

    def oldest(self) -> tuple[int, str] | None:
        """A number to `remove` it by, and its JSON."""
        with self._lock:
            while self._sizes:
                number = next(iter(self._sizes))
                if report := self._read(number):
                    return number, report
            self._warned.clear()
            return None

    def entries(self) -> Iterator[tuple[int, str]]:
        """Each report's number and JSON, oldest first."""
        with self._lock:
            numbers = list(self._sizes)
        return ((number, report) for number in numbers if (report := self.read(number)))

    def read(self, number: int) -> str | None:
        with self._lock:
            return self._read(number) if number in self._sizes else None

    def remove(self, number: int) -> None:
        with self._lock:
            self._remove(number)

    def _read(self, number: int) -> str | None:
        try:
            held = self._held.get(number)
            report = (zlib.decompress(held) if held else self._path(number).read_bytes()).decode()
            Report.model_validate_json(report)
        except (OSError, ValueError):
            logger.warning("Dropped %s, which is not a readable report", self._path(number))
            self._remove(number)
            return None
        return report

    def _write(self, number: int, content: bytes) -> bool:
        try:
            self.folder.parent.mkdir(mode=0o700, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            write_private(self._path(number), content)
        except OSError as error:
            self._warn(f"Cannot write to the spool, so reports wait in memory: {error.strerror}")
            return False
        return True

    def _hold(self, number: int, content: bytes) -> None:
        self._held[number] = zlib.compress(content)
        self._held_bytes += len(self._held[number])
        while self._held_bytes > MAX_IN_MEMORY_BYTES:
            self._warn("Too many reports wait in memory, so the oldest of those are being dropped")
            self._remove(next(iter(self._held)))

    def _write_held(self) -> None:
        for number in list(self._held):
            if not self._write(number, zlib.decompress(self._held[number])):
                return
            self._held_bytes -= len(self._held.pop(number))

    def _remove(self, number: int) -> None:
        self._bytes -= self._sizes.pop(number, 0)
        self._held_bytes -= len(self._held.pop(number, b""))
        with contextlib.suppress(OSError):
            self._path(number).unlink()

    def _path(self, number: int) -> Path:
        return self.folder / f"{number:012}.json"

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            logger.warning(message)
        self._warned.add(message)


def _size_on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
