"""Turns a log's bytes into text: unpacks gzip, strips Docker's stream frames, and rejects what is not a log."""

import itertools
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator

from gpulse.common.text import decode_chunks, decode_text

MAX_LOG_BYTES = 128 * 2**20
PIECE_BYTES = 2**19
_HEAD_BYTES = 8192
_ARCHIVES = {b"PK\x03\x04": "a zip", b"\xfd7zXZ": "an xz", b"(\xb5/\xfd": "a zstd", b"BZh9": "a bzip2"}
_NOT_LOGS = {b"\x89PNG": "a picture", b"\xff\xd8\xff": "a picture", b"%PDF": "a PDF", b"\x7fELF": "a program"}
_DOCKER_FRAME = re.compile(rb"[\x01\x02]\x00{5}..", re.DOTALL)  # precedes each line in Docker's raw log stream
_FRAME_BYTES = 8
# Zero bytes at the start of a file, other than those that begin big-endian UTF-16 or UTF-32 text.
_LEADING_ZEROS = re.compile(rb"\x00{4}|\x00[^\x00]{2}")
_BINARY_CATEGORIES = ("Cc", "Co", "Cn")  # control, private-use and unassigned characters
_TERMINAL_CONTROLS = "\a\b\t\n\v\f\r\x1b"
_MAX_BINARY_SHARE = 0.06


class LogError(ValueError):
    """Raised for input that cannot be read as a log. The message says why."""


def too_large() -> LogError:
    return LogError(f"the log is over {MAX_LOG_BYTES // 2**20} MiB; give its end, as from `tail -c 50M`")


def decode(pieces: Iterable[bytes]) -> Iterator[str]:
    """Yield the text of a log that arrives in chunks. Raise `LogError` if it is too large, or is not text."""
    head, pieces = _peek(pieces)
    if head.startswith(b"\x1f\x8b"):
        head, pieces = _peek(_gunzip(pieces))
    if _DOCKER_FRAME.match(head):
        head, pieces = _peek(_without_frames(pieces))
    pieces = _within_size_limit(pieces)
    if _LEADING_ZEROS.match(head):
        head, pieces = _peek(_without_leading_zeros(pieces))
    _reject_if_not_text(head)
    yield from decode_chunks(pieces)


def _within_size_limit(pieces: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for piece in pieces:
        size += len(piece)
        if size > MAX_LOG_BYTES:
            raise too_large()
        yield piece


def _without_leading_zeros(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Skip the zeros at the start of a log file that was truncated while its writer had it open."""
    yield next(filter(None, (piece.lstrip(b"\0") for piece in pieces)), b"")
    yield from pieces


def _peek(pieces: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Return the first bytes of a stream, and the whole stream."""
    rest, head = iter(pieces), b""
    while len(head) < _HEAD_BYTES and (piece := next(rest, None)) is not None:
        head += piece
    return head[:_HEAD_BYTES], itertools.chain([head], rest)


def _without_frames(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Remove Docker's frame headers. Each chunk's last bytes are held back, since a header may span two chunks."""
    rest = b""
    for piece in pieces:
        *framed, last = _DOCKER_FRAME.split(rest + piece)
        yield b"".join([*framed, last[: 1 - _FRAME_BYTES]])
        rest = last[1 - _FRAME_BYTES :]
    yield rest


def _gunzip(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Decompress as much as a gzip file holds, even if it is truncated or was joined by `cat a.gz b.gz`."""
    member, is_between = zlib.decompressobj(31), False
    for piece in _within_size_limit(pieces):
        while piece := piece.lstrip(b"\0") if is_between else piece:  # zeros may pad a member
            try:
                yield member.decompress(piece, PIECE_BYTES)
            except zlib.error:
                raise LogError("the gzip file is damaged") from None
            piece, is_between = member.unconsumed_tail, member.eof
            if is_between:
                piece, member = member.unused_data, zlib.decompressobj(31)
    yield member.flush()


def _reject_if_not_text(head: bytes) -> None:
    for magic, kind in (_ARCHIVES | _NOT_LOGS).items():
        if head.startswith(magic):
            advice = "unpack it first" if magic in _ARCHIVES else "give the log as text"
            raise LogError(f"this is {kind}{' archive' * (magic in _ARCHIVES)}; {advice}")
    text = decode_text(head).replace("\0", "")
    binary = sum(char not in _TERMINAL_CONTROLS and unicodedata.category(char) in _BINARY_CATEGORIES for char in text)
    if binary > _MAX_BINARY_SHARE * len(text):
        raise LogError("this is binary data, not a log; for a journal file, give the output of `journalctl --file`")
