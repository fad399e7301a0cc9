"""Runs `journalctl`, and reads the few fields of each entry that the agent uses."""

import contextlib
import json
import re
import subprocess
import tempfile
import threading
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import IO

DEADLINE_SECONDS = 20
_MAX_ENTRY_BYTES = 512 * 1024
_MAX_FIELD_CHARACTERS = 16 * 1024
_FIELDS = (
    *("MESSAGE", "MESSAGE_ID", "SYSLOG_IDENTIFIER", "_PID", "_COMM", "_CMDLINE", "_LINE_BREAK", "_STREAM_ID"),
    *("_SYSTEMD_UNIT", "_SYSTEMD_INVOCATION_ID", "UNIT", "INVOCATION_ID"),
    *("COMMAND", "EXIT_CODE", "EXIT_STATUS", "UNIT_RESULT"),
)


class JournalError(Exception):
    """`journalctl` could not be run, failed or timed out."""


@dataclass(frozen=True)
class JournalEntry:
    cursor: str
    at_ns: int
    unit: str
    invocation: str
    # Whether systemd wrote the entry. This is taken from _PID, which a program cannot forge, unlike a field such as
    # UNIT.
    is_from_systemd: bool
    fields: dict[str, str] = field(repr=False)

    def number(self, name: str) -> int | None:
        value = self.fields.get(name, "")
        return int(value) if re.fullmatch(r"[0-9]{1,9}", value) else None


class Journalctl:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def read(self, arguments: Sequence[str], *, follow: bool = False) -> Generator[JournalEntry, None, None]:
        # Without --all, a field of over 4096 bytes is null.
        command = ["journalctl", "--output=json", "--all", "--no-pager", f"--output-fields={','.join(_FIELDS)}"]
        with tempfile.TemporaryFile() as stderr:
            try:
                process = self._process = subprocess.Popen(
                    [*command, *arguments, *["--follow"] * follow],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                )
            except OSError as error:
                raise JournalError(f"journalctl cannot be run: {(error.strerror or '').lower()}") from None
            timer = threading.Timer(DEADLINE_SECONDS, process.kill)
            timer.daemon = True
            with process:
                try:
                    if not follow:
                        timer.start()
                    assert process.stdout is not None
                    while not self._is_closed and (line := process.stdout.readline(_MAX_ENTRY_BYTES)):
                        if entry := _parse(line):
                            yield entry
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(0 if self._is_closed else 1)
                finally:
                    timer.cancel()
                    process.kill()
            if process.returncode:
                raise JournalError(_last_line(stderr) or "journalctl failed, or did not respond in time")

    def close(self) -> None:
        self._is_closed = True
        if self._process:
            self._process.kill()


def _last_line(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(2000).decode(errors="replace").strip().rpartition("\n")[2].strip().rstrip(".")


def _parse(line: bytes) -> JournalEntry | None:
    try:
        raw = json.loads(line)
        fields = {name: _text(raw[name])[:_MAX_FIELD_CHARACTERS] for name in _FIELDS if name in raw}
        cursor, at_ns = str(raw["__CURSOR"]), int(raw["__REALTIME_TIMESTAMP"]) * 1000
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    is_from_systemd = fields.get("_PID") == "1" and "UNIT" in fields
    unit = fields.get("UNIT" if is_from_systemd else "_SYSTEMD_UNIT", "")
    invocation = fields.get("INVOCATION_ID" if is_from_systemd else "_SYSTEMD_INVOCATION_ID", "")
    is_usable = unit and re.fullmatch(r"[0-9a-f]{32}", invocation) and 0 < at_ns < 2**33 * 10**9
    return JournalEntry(cursor, at_ns, unit, invocation, is_from_systemd, fields) if is_usable else None


def _text(value: object) -> str:
    """Return a field's text. journalctl writes a value that has a colour code as a list of bytes."""
    if isinstance(value, list) and all(isinstance(number, int) for number in value):
        return bytes(value).decode(errors="replace")
    return value if isinstance(value, str) else ""
