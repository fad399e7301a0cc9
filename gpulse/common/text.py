"""Decodes the files that people give to gpulse: UTF-8, UTF-16 or UTF-32, with or without a byte order mark.

The standard library's `json.detect_encoding` picks the encoding from the first four bytes. A byte that is invalid in
that encoding is read as Windows-1252, so decoding never fails. Statistical detectors do not fit: one stray byte makes
them misread all the other non-ASCII characters of a UTF-8 file, and they cannot stream.
"""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain

_WINDOWS_1252_ERRORS = "gpulse-windows-1252"
_DETECTION_BYTES = 4


def decode_text(data: bytes) -> str:
    """Return the text of a whole file, without its byte order mark."""
    return data.decode(json.detect_encoding(data), _WINDOWS_1252_ERRORS)


def decode_chunks(chunks: Iterable[bytes]) -> Iterator[str]:
    """Decode a file that arrives in chunks. A character may be split between two chunks."""
    rest, head = iter(chunks), b""
    while len(head) < _DETECTION_BYTES and (chunk := next(rest, None)) is not None:
        head += chunk
    yield from codecs.iterdecode(chain([head], rest), json.detect_encoding(head), _WINDOWS_1252_ERRORS)


def open_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """Wrap an open binary file, so that it is decoded as it is read."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(_DETECTION_BYTES)), _WINDOWS_1252_ERRORS)


def _read_as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_WINDOWS_1252_ERRORS, _read_as_windows_1252)
