"""From the bytes of a log, however it was saved, to text."""

import codecs
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator

MAX_LOG_BYTES = 128 * 2**20
PIECE_BYTES = 2**19
_SNIFF_BYTES = 8192
_ARCHIVES = {b"PK\x03\x04": "a zip", b"\xfd7zXZ": "an xz", b"(\xb5/\xfd": "a zstd", b"BZh9": "a bzip2"}
_NOT_LOGS = {b"\x89PNG": "a picture", b"\xff\xd8\xff": "a picture", b"%PDF": "a PDF", b"\x7fELF": "a program"}
_DOCKER_FRAME = re.compile(rb"[\x01\x02]\x00{5}..", re.DOTALL)  # in front of each line of its API's raw stream
_FRAME_BYTES = 8
_CONTROL_BYTES = bytes(set(range(32)) - set(b"\a\b\t\n\v\f\r\x1b"))


class LogError(ValueError):
    """The input is not a log that can be read. The message names the cause."""


def too_large() -> LogError:
    return LogError(f"the log is over {MAX_LOG_BYTES // 2**20} MiB; give its end, as from `tail -c 50M`")


def decode(pieces: Iterable[bytes]) -> Iterator[str]:
    head, pieces = _peek(pieces)
    if head.startswith(b"\x1f\x8b"):
        head, pieces = _peek(_gunzip(pieces))
    if _DOCKER_FRAME.match(head):
        head, pieces = _peek(_without_frames(pieces))
    decoder = codecs.getincrementaldecoder(_encoding(head))(errors="gpulse-windows")
    size = 0
    for piece in pieces:
        size += len(piece)
        if size > MAX_LOG_BYTES:
            raise too_large()
        yield decoder.decode(piece)
    yield decoder.decode(b"", final=True)


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 are most often Windows' curly quotes and dashes."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("gpulse-windows", _as_windows_text)


def _peek(pieces: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    rest, head = iter(pieces), b""
    while len(head) < _SNIFF_BYTES and (piece := next(rest, None)) is not None:
        head += piece
    return head[:_SNIFF_BYTES], itertools.chain([head], rest)


def _without_frames(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The end of each piece waits for the next, since a frame may lie across the two."""
    rest = b""
    for piece in pieces:
        *framed, last = _DOCKER_FRAME.split(rest + piece)
        yield b"".join([*framed, last[: 1 - _FRAME_BYTES]])
        rest = last[1 - _FRAME_BYTES :]
    yield rest


def _gunzip(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """A file that is cut short gives what it has. Several members, as `cat a.gz b.gz` makes, are one log."""
    member, size, is_between = zlib.decompressobj(31), 0, False
    for piece in pieces:
        if (size := size + len(piece)) > MAX_LOG_BYTES:
            raise too_large()
        while piece := piece.lstrip(b"\0") if is_between else piece:  # zeros may pad a member
            try:
                yield member.decompress(piece, PIECE_BYTES)
            except zlib.error:
                raise LogError("the gzip file is damaged") from None
            piece, is_between = member.unconsumed_tail, member.eof
            if is_between:
                piece, member = member.unused_data, zlib.decompressobj(31)
    yield member.flush()


def _encoding(head: bytes) -> str:
    for magic, kind in (_ARCHIVES | _NOT_LOGS).items():
        if head.startswith(magic):
            advice = "unpack it first" if magic in _ARCHIVES else "give the log as text"
            raise LogError(f"this is {kind}{' archive' * (magic in _ARCHIVES)}; {advice}")
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > 0.3 * len(head) and min(even, odd) < 0.05 * len(head):
        return "utf-16-le" if odd > even else "utf-16-be"
    # A log that was truncated while open begins with zeros.
    text = head.replace(b"\0", b"")
    if len(text) - len(text.translate(None, _CONTROL_BYTES)) > 0.06 * len(text):
        raise LogError("this is binary data, not a log; for a journal file, give the output of `journalctl --file`")
    return "utf-8-sig"
