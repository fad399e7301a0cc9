"""Checks the depth and element count of JSON before it is parsed.

Once parsed, a small document can take thirty times its size in memory, or overflow the stack.
"""

import json

MAX_DEPTH = 64
MAX_JSON_PARTS = 4_000_000  # names, values, lists and objects

_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{},:'))
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")


class JsonOverLimit(ValueError):
    """The JSON is too deep or has too many parts.

    The message has no subject: the caller puts the input's name first.
    """


def check_json_limits(data: bytes, max_parts: int = MAX_JSON_PARTS) -> None:
    """Raise JsonOverLimit if the JSON is too deep or has too many parts. Its syntax is not checked."""
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    punctuation = (
        data.replace(b"\\\\", b"")
        .replace(b'\\"', b"")
        .translate(_BRACES_TO_BRACKETS, _NON_STRUCTURAL_BYTES)
        .replace(b'""', b"")
    )
    # Any punctuation that is still between quotes is inside a string, and does not count.
    if (
        punctuation.count(b'"') > max_parts
        or _count_parts(punctuation := b"".join(punctuation.split(b'"')[::2])) > max_parts
    ):
        raise JsonOverLimit(f"holds over {max_parts:,} names and values")
    if _is_too_deep(punctuation.translate(None, b",:")):
        raise JsonOverLimit(f"is nested more than {MAX_DEPTH} deep")


def _count_parts(punctuation: bytes) -> int:
    return len(punctuation) - punctuation.count(b"]")


def _is_too_deep(brackets: bytes) -> bool:
    # Close the brackets that a truncated document leaves open, so that they count too.
    brackets += b"]" * max(brackets.count(b"[") - brackets.count(b"]"), 0)
    for _ in range(MAX_DEPTH):
        if b"[]" not in brackets:
            return False
        brackets = brackets.replace(b"[]", b"")
    return b"[]" in brackets
