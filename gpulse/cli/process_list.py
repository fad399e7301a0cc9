"""Removes secrets from this process's command line, which every user of the machine can read with `ps`."""

import contextlib
import ctypes
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

# Matches gpulse's secret flags, and those of engines, which `fit` and `memory` take.
# The prefixes `hea` and `ext` match --header and --extra-body, because `bench` also accepts those flags abbreviated.
_SECRET_FLAG = re.compile(rb"--(?:(?:.*[-_])?(?:keys?|token|secrets?|password|credentials?)|hea.*|ext.*)")
_URL_USERINFO = re.compile(rb"://(.*)@", re.DOTALL)
_URL_QUERY = re.compile(rb"://[^?]*\?(.*)", re.DOTALL)
# The index of arg_start among the fields of /proc/PID/stat that follow the program's name. arg_end is next.
_ARG_START_FIELD = 45


def hide_secret_arguments() -> None:
    """Overwrite secrets in the memory that Linux shows as the command line.

    `sys.argv` is a copy, so the program can still read the secrets there.
    """
    with contextlib.suppress(OSError, ValueError):  # there is no /proc, or it does not give the addresses
        original = Path("/proc/self/cmdline").read_bytes()
        redacted = b"\0".join(_masked(original.split(b"\0")))
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[_ARG_START_FIELD : _ARG_START_FIELD + 2])
        if redacted != original and end - start == len(redacted):
            ctypes.memmove(start, redacted, len(redacted))


def _masked(arguments: Sequence[bytes]) -> Iterator[bytes]:
    """Yield each argument with its secrets starred out, at the same length. A flag's values end at the next flag."""
    is_secret = False
    for argument in arguments:
        if argument.startswith(b"--"):
            flag, equals, value = argument.partition(b"=")
            is_secret = bool(_SECRET_FLAG.fullmatch(flag))
        else:
            flag, equals, value = b"", b"", argument
        yield flag + equals + (b"*" * len(value) if is_secret else _masked_url(value))


def _masked_url(value: bytes) -> bytes:
    masked = bytearray(value)
    for pattern in (_URL_USERINFO, _URL_QUERY):
        if match := pattern.search(value):
            masked[match.start(1) : match.end(1)] = b"*" * len(match[1])
    return bytes(masked)
