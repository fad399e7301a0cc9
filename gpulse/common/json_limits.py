"""Measures JSON without building it. Parsed, a small text can take thirty times its size, or exhaust the stack."""

import json

DEEPEST = 64
MOST_PARTS = 4_000_000  # names, values, lists and objects

_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'"[]{},:'))
_SQUARE = bytes.maketrans(b"{}", b"[]")


class ShapeOverLimit(ValueError):
    """The message follows the name of what was read."""


def check_shape(data: bytes, most_parts: int = MOST_PARTS) -> None:
    """Whether it is valid is left to the parser."""
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_SQUARE, _ALL_BUT_MARKS).replace(b'""', b"")
    # What is left between quotes is inside a string.
    if marks.count(b'"') > most_parts or _parts(marks := b"".join(marks.split(b'"')[::2])) > most_parts:
        raise ShapeOverLimit(f"holds over {most_parts:,} names and values")
    if _is_too_deep(marks.translate(None, b",:")):
        raise ShapeOverLimit(f"is nested more than {DEEPEST} deep")


def _parts(marks: bytes) -> int:
    return len(marks) - marks.count(b"]")


def _is_too_deep(brackets: bytes) -> bool:
    # Closed, so that those which a cut-off text leaves open count too.
    brackets += b"]" * max(brackets.count(b"[") - brackets.count(b"]"), 0)
    for _ in range(DEEPEST):
        if b"[]" not in brackets:
            return False
        brackets = brackets.replace(b"[]", b"")
    return b"[]" in brackets
