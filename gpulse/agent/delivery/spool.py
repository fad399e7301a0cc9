"""An on-disk queue of undelivered reports, one per file.

Reports are stored unsigned, because the node's key may change before they are sent.
"""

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
UNCONFIRMED_DIR = "unconfirmed"  # a subdirectory for reports that the broker accepted but the server has not confirmed
_BLOCK_BYTES = 4096


class Spool:
    """A bounded queue of reports that drops the oldest first.

    Reports that cannot be written to disk are kept in memory, compressed.
    """

    def __init__(self, directory: Path, max_bytes: int = MAX_SPOOL_BYTES) -> None:
        self.directory = directory
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._sizes: dict[int, int] = {}  # each report's size by its number, oldest first
        self._in_memory: dict[int, bytes] = {}
        self._in_memory_bytes = 0
        self._warned: set[str] = set()
        for name in sorted(list_directory(directory)):
            number, _, suffix = name.partition(".")
            with contextlib.suppress(OSError):
                if suffix == "draft":
                    (directory / name).unlink()
                elif number.isdecimal() and self._path(int(number)).name == name:
                    self._sizes[int(number)] = _size_on_disk((directory / name).stat().st_size)
        self._bytes = sum(self._sizes.values())
        self._next_number = max(self._sizes, default=0) + 1

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, report: str) -> int | None:
        """Append a report and return its number, or None if it is larger than the whole spool."""
        content = report.encode()
        size = _size_on_disk(len(content))
        with self._lock:
            while self._sizes and self._bytes + size > self._max_bytes:
                self._warn_once("The spool is full, so the oldest reports are being dropped")
                self._remove(next(iter(self._sizes)))
            if size > self._max_bytes:
                return None
            number, self._next_number = self._next_number, self._next_number + 1
            self._sizes[number] = size
            self._bytes += size
            if self._write(number, content):
                self._flush_to_disk()
            else:
                self._keep_in_memory(number, content)
            return number

    def close(self) -> None:
        with self._lock:
            self._flush_to_disk()

    def oldest(self) -> tuple[int, str] | None:
        """Return the oldest report's number and JSON, or None if the spool is empty."""
        with self._lock:
            while self._sizes:
                number = next(iter(self._sizes))
                if report := self._read(number):
                    return number, report
            self._warned.clear()
            return None

    def entries(self) -> Iterator[tuple[int, str]]:
        """Return each report's number and JSON, oldest first."""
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
            compressed = self._in_memory.get(number)
            report = (zlib.decompress(compressed) if compressed else self._path(number).read_bytes()).decode()
            Report.model_validate_json(report)
        except (OSError, ValueError):
            logger.warning("Dropped %s, which is not a readable report", self._path(number))
            self._remove(number)
            return None
        return report

    def _write(self, number: int, content: bytes) -> bool:
        try:
            self.directory.parent.mkdir(mode=0o700, exist_ok=True)
            self.directory.mkdir(mode=0o700, exist_ok=True)
            write_private(self._path(number), content)
        except OSError as error:
            self._warn_once(f"Cannot write to the spool, so reports wait in memory: {error.strerror}")
            return False
        return True

    def _keep_in_memory(self, number: int, content: bytes) -> None:
        self._in_memory[number] = zlib.compress(content)
        self._in_memory_bytes += len(self._in_memory[number])
        while self._in_memory_bytes > MAX_IN_MEMORY_BYTES:
            self._warn_once("Too many reports wait in memory, so the oldest of those are being dropped")
            self._remove(next(iter(self._in_memory)))

    def _flush_to_disk(self) -> None:
        for number in list(self._in_memory):
            if not self._write(number, zlib.decompress(self._in_memory[number])):
                return
            self._in_memory_bytes -= len(self._in_memory.pop(number))

    def _remove(self, number: int) -> None:
        self._bytes -= self._sizes.pop(number, 0)
        self._in_memory_bytes -= len(self._in_memory.pop(number, b""))
        with contextlib.suppress(OSError):
            self._path(number).unlink()

    def _path(self, number: int) -> Path:
        return self.directory / f"{number:012}.json"

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            logger.warning(message)
        self._warned.add(message)


def _size_on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
