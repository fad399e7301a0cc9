"""Decodes the files that people give to gpulse: UTF-8, UTF-16 or UTF-32, with or without a byte order mark.

The standard library's `json.detect_encoding` picks the encoding from the first four bytes. A byte that is not valid
UTF-8 is read as Windows-1252, and decoding never fails. Statistical detectors do not fit: one stray byte makes them
misread all the other non-ASCII characters of a UTF-8 file.
"""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain

_WINDOWS_1252_ERRORS = "gpulse-windows-1252"
_DETECTION_BYTES = 4
_REPAIR_BYTES = 2**16
# Maps what `surrogateescape` makes of each invalid byte to that byte's character in Windows-1252.
_FROM_SURROGATES = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)}


def decode_text(data: bytes) -> str:
    """Return the text of a whole file, without its byte order mark."""
    return data.decode(*_encoding_and_errors(data))


def decode_chunks(chunks: Iterable[bytes]) -> Iterator[str]:
    """Decode a file that arrives in chunks. A character may be split between two chunks."""
    rest, head = iter(chunks), b""
    while len(head) < _DETECTION_BYTES and (chunk := next(rest, None)) is not None:
        head += chunk
    yield from codecs.iterdecode(chain([head], rest), *_encoding_and_errors(head))


def open_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """Wrap an open binary file, so that it is decoded as it is read."""
    return io.TextIOWrapper(file, *_encoding_and_errors(file.peek(_DETECTION_BYTES)))


def _encoding_and_errors(head: bytes) -> tuple[str, str]:
    encoding = json.detect_encoding(head)
    return encoding, _WINDOWS_1252_ERRORS if encoding.startswith("utf-8") else "replace"


def _read_as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Decode the invalid bytes and the next 64 KiB. One call per invalid byte would take a second per MiB of junk."""
    assert isinstance(error, UnicodeDecodeError)
    invalid = error.object[error.start : error.end].decode("cp1252", "replace")
    following, length = codecs.utf_8_decode(error.object[error.end : error.end + _REPAIR_BYTES], "surrogateescape")
    return invalid + following.translate(_FROM_SURROGATES), error.end + length


codecs.register_error(_WINDOWS_1252_ERRORS, _read_as_windows_1252)
