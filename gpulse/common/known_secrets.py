"""Holds the secret values that gpulse knows, in memory only, so that log text never repeats them.

A password such as `docker` looks like any other word, so no pattern or allow-list can remove it. The server knows a
target's secrets for one poll or request (`secret_scope`). The agent opens no scope for logs, so it remembers the
secrets of all its node's engines, including those that have exited.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from urllib.parse import parse_qsl, unquote

from gpulse.common.redaction import mask_spans

_MAX_SECRETS = 1000
_MAX_SECRET_CHARACTERS = 1000
_MAX_SCANNED_CHARACTERS = 64_000
_DISTINCTIVE_CHARACTERS = 8
_SECRET_NAME = re.compile(
    r"(?i)(?:keys?|token|secrets?|pass(?:word|wd|phrase)|credentials?|auth(?:orization)?|cookie|headers?"
    r"|(?<![a-z])pass|(?<=[_-])pwd?)(?![a-z])"
)
# Settings such as HF_HUB_DISABLE_IMPLICIT_TOKEN=1 or --eos-token-id 2 have a secret's name, but hold none.
_OTHER_NAME = re.compile(r"(?i)(?<![a-z])(?:disable|enable|use|no|skip|require)[_-]|[_-](?:ids?|file|path|dir|sock)$")
_CONSTANTS = ("true", "false", "none")
_URL_USER = re.compile(r"://([^\s:/@]{0,200}+)(?::(\S{1,200}?))?@(?![^\s/,]{0,200}@)")
_URL_QUERY = re.compile(r"\?(\S+)")

# The keys are the secrets, oldest first.
process_secrets: dict[str, None] = {}
_secrets = ContextVar("known_secrets", default=process_secrets)


@contextmanager
def secret_scope(secrets: Iterable[str]) -> Iterator[None]:
    """Know these secrets, and any that the block remembers, until the block ends."""
    token = _secrets.set(_secrets.get().copy())
    try:
        remember_secrets(secrets)
        yield
    finally:
        _secrets.reset(token)


def remember_secrets(secrets: Iterable[str]) -> None:
    """Add secrets to the current scope. Beyond the limit, the least recently added are forgotten."""
    known = _secrets.get()
    for secret in secrets:
        for line in filter(None, map(str.strip, secret[:_MAX_SECRET_CHARACTERS].splitlines())):
            known.pop(line, None)
            known[line] = None
    for oldest in list(known)[:-_MAX_SECRETS]:
        known.pop(oldest, None)


def secrets_in(settings: object) -> Iterator[str]:
    """Yield the secrets in nested flags, variables or JSON: values with a secret's name, and credentials in URLs."""
    pending: list[tuple[str, object]] = [("", settings)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, Mapping):
            pending += [(str(key), entry) for key, entry in value.items()]
        elif isinstance(value, list | tuple):
            pending += [(name, entry) for entry in value]
        elif isinstance(value, str | int) and (text := str(value)[:_MAX_SCANNED_CHARACTERS]).lower() not in _CONSTANTS:
            if _SECRET_NAME.search(name) and not _OTHER_NAME.search(name):
                yield from (text, *text.replace(",", " ").split())  # a setting may list several keys
            if text.startswith("{"):
                with suppress(ValueError, RecursionError):
                    pending.append((name, json.loads(text)))
            if "://" in text:
                for user, password in _URL_USER.findall(text):
                    yield from (password or user, unquote(password or user))
                pending += [pair for query in _URL_QUERY.findall(text) for pair in parse_qsl(query.replace("?", "&"))]


def secret_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of known secrets. A short word or number counts only where it is not part of a longer one."""
    for secret in [secret for secret in list(_secrets.get()) if secret in text]:
        regex = re.escape(secret)
        if len(secret) < _DISTINCTIVE_CHARACTERS and (secret.isalpha() or secret.isdigit()):
            regex = rf"(?<!\w)(?<!\d\.){regex}(?!\w|\.\d)"
        yield from (found.span() for found in re.finditer(regex, text))


def hide_secrets(text: str) -> str:
    """Replace each known secret with `[removed]`. Text that diagnosis reads goes through the log filter instead."""
    return mask_spans(text, secret_spans(text))
