"""Ways to split and mutate an input, shared by several targets."""

import random
import re
import zlib
from collections.abc import Sequence

_ODD_NUMBERS = [
    *(b"0", b"-0", b"-1", b"0.0", b"1", b"0.000000001", b"1e-320", b"1e308", b"1e999", b"NaN", b"Infinity", b"-Inf"),
    *(b"999999999999999", b"9007199254740991", b"9" * 30, b"9" * 400, b"9" * 5000, "²".encode(), "٣".encode()),
]
_ODD_VALUES = [
    *(b"true", b"null", b"[]", b"{}", b"[null]", b"[[1]]", b'{"a": {}}', b"-1", b"0", b"1.5", b"[" * 900 + b"]" * 900),
    *(b'""', b'" "', b'"\\u0000"', b'"\\ud800"', b'"a\\nb"', b'"\\r"', b'"\\u2019"', b'"\\u00a0"', b'"-x"', b'"$X"'),
    *(b'"a # b"', b'"`"', b'"a\\\\ -b"', b'"|"', b'"A=1"', b'"vllm"', b'"serve"', b'"true"', b'"\\u001b[0m"'),
]
_VALUE = re.compile(rb"""(?:(?<=[:=])|(?<=[:-] )|(?<=, ))(?:"[^"\n]*"|[\w./-]+)(?![\w:-])""")
_NUMBER = re.compile(rb"\d+(?:\.\d+)?")


def chunks(data: bytes) -> list[bytes]:
    """Split the data as a network or a pipe might. The same data is always split the same way."""
    choices, parts, start = random.Random(zlib.crc32(data)), [], 0
    longest = choices.choice([2, 20, 2000]) + len(data) // 500
    while start < len(data):
        parts.append(data[start : (start := start + choices.randint(1, longest))])
    return parts


def with_odd_numbers(data: bytes, choices: random.Random) -> bytes:
    return _some_replaced(_NUMBER, _ODD_NUMBERS, data, choices)


def with_odd_values(data: bytes, choices: random.Random) -> bytes:
    """Replace values in JSON, YAML or labels with values of an unexpected type."""
    return _some_replaced(_VALUE, _ODD_VALUES, data, choices)


def _some_replaced(pattern: re.Pattern[bytes], odd: Sequence[bytes], data: bytes, choices: random.Random) -> bytes:
    share = choices.choice([1, 3, 10]) / max(len(pattern.findall(data)), 1)
    return pattern.sub(lambda match: choices.choice(odd) if choices.random() < share else match[0], data)


def with_line_of(data: bytes, seeds: Sequence[bytes], choices: random.Random) -> bytes:
    lines = data.split(b"\n")
    lines.insert(choices.randint(0, len(lines)), choices.choice(choices.choice(seeds).split(b"\n")))
    return b"\n".join(lines)


def mutate_text(data: bytes, seeds: Sequence[bytes], choices: random.Random) -> bytes | None:
    """Return a mutated text, or half of the time None, which leaves the mutation to libFuzzer.

    libFuzzer's coverage cannot see inside a regular expression, so it needs this help.
    """
    match choices.randrange(6):
        case 0:
            return with_odd_numbers(data, choices)
        case 1:
            return with_line_of(data, seeds, choices)
        case 2:
            return with_odd_values(data, choices)
    return None
