"""Measures JSON without building it. Parsed, a small text can take thirty times its size, or exhaust the stack."""

import json

MAX_DEPTH = 64
MAX_JSON_PARTS = 4_000_000  # names, values, lists and objects

_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{},:'))
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")


class JsonOverLimit(ValueError):
    """The message follows the name of what was read."""


def check_json_limits(data: bytes, max_parts: int = MAX_JSON_PARTS) -> None:
    """Whether it is valid is left to the parser."""
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    marks = (
        data.replace(b"\\\\", b"")
        .replace(b'\\"', b"")
        .translate(_BRACES_TO_BRACKETS, _NON_STRUCTURAL_BYTES)
        .replace(b'""', b"")
    )
    # What is left between quotes is inside a string.
    if marks.count(b'"') > max_parts or _count_parts(marks := b"".join(marks.split(b'"')[::2])) > max_parts:
        raise JsonOverLimit(f"holds over {max_parts:,} names and values")
    if _is_too_deep(marks.translate(None, b",:")):
        raise JsonOverLimit(f"is nested more than {MAX_DEPTH} deep")


def _count_parts(marks: bytes) -> int:
    return len(marks) - marks.count(b"]")


def _is_too_deep(brackets: bytes) -> bool:
    # Closed, so that those which a cut-off text leaves open count too.
    brackets += b"]" * max(brackets.count(b"[") - brackets.count(b"]"), 0)
    for _ in range(MAX_DEPTH):
        if b"[]" not in brackets:
            return False
        brackets = brackets.replace(b"[]", b"")
    return b"[]" in brackets
