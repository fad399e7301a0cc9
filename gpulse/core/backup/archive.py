"""Reads and writes the backup file. This is a stored format: every later release must read version 1.

The file is gzipped JSON Lines. A BackupHeader comes first. Each table follows as a TableHeader and then its rows as
lists. The last line holds the SHA-256 of all the lines before it.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from isal import igzip, isal_zlib
from pydantic import AwareDatetime, BaseModel, Field

from gpulse.common.errors import InputError

FORMAT = "gpulse-backup"
VERSION = 1
_MAX_HEADER_BYTES = 1024 * 1024
MAX_LINE_BYTES = 64 * 2**20
_COMPRESSION = 1  # a fast level, since most of a backup is history, which is compressed already

_DAMAGE: tuple[Any, ...] = (igzip.BadGzipFile, isal_zlib.error, EOFError, ValueError, TypeError, RecursionError)
_to_json = json.JSONEncoder(separators=(",", ":")).encode

Row = list[Any]


class BackupHeader(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    release: str
    taken_at: AwareDatetime
    migrations: list[tuple[str, str]]  # the applied migrations, as (app, name)
    key_check: str | None = None  # a text encrypted with the secret key, used to recognize that key
    secret_key: str | None = Field(None, repr=False)


class TableHeader(BaseModel):
    table: str
    columns: list[str]
    last_id: int | None = None  # the highest id ever allocated, even if its row has been deleted


def write(path: Path, records: Iterable[BackupHeader | TableHeader | Row]) -> None:
    """Write a backup file atomically. Only its owner can read it."""
    try:
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".gpulse-backup-")
        try:
            with os.fdopen(descriptor, "wb") as file:
                with igzip.GzipFile("", "wb", _COMPRESSION, file) as packed:  # type: ignore[no-untyped-call]
                    packed.writelines(_lines(records))
                file.flush()
                os.fsync(descriptor)
            Path(temporary).replace(path)
        finally:
            Path(temporary).unlink(missing_ok=True)
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _lines(records: Iterable[BackupHeader | TableHeader | Row]) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for record in records:
        value = record if isinstance(record, list) else record.model_dump(mode="json")
        line = _to_json(value).encode() + b"\n"
        digest.update(line)
        yield line
    yield json.dumps({"sha256": digest.hexdigest()}).encode() + b"\n"


def verify(path: Path) -> BackupHeader:
    """Read the whole file to check it, and return its header."""
    records = read(path)
    header = next(records)
    assert isinstance(header, BackupHeader)
    for _ in records:
        pass
    return header


def read(path: Path) -> Iterator[BackupHeader | TableHeader | Row]:
    """Yield the file's records, header first. Damage may raise InputError only after the last record."""
    try:
        with igzip.open(path) as file:  # type: ignore[no-untyped-call]
            first = file.readline(_MAX_HEADER_BYTES)
            yield _header(path, first)
            digest = hashlib.sha256(first)
            while isinstance(value := json.loads(line := _next_line(path, file)), list) or "table" in value:
                digest.update(line)
                yield value if isinstance(value, list) else TableHeader.model_validate(value)
            if value != {"sha256": digest.hexdigest()} or file.read(1):
                raise InputError(f"{path} is damaged: its checksum does not match")
    except InputError:
        raise
    except _DAMAGE:
        raise InputError(f"{path} is damaged, cut short, or not a gpulse backup") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _next_line(path: Path, file: BinaryIO) -> bytes:
    if len(line := file.readline(MAX_LINE_BYTES + 1)) > MAX_LINE_BYTES:
        raise InputError(f"{path} has a row over {MAX_LINE_BYTES // 2**20} MiB, so it is not a backup")
    return line


def _header(path: Path, line: bytes) -> BackupHeader:
    fields = json.loads(line)
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise InputError(f"{path} is not a gpulse backup")
    if fields.get("version") != VERSION:
        raise InputError(f"{path} is in the format of a newer gpulse; upgrade gpulse first")
    return BackupHeader.model_validate(fields)


def is_backup(path: Path) -> bool:
    try:
        return bool(next(read(path)))
    except InputError:
        return False
