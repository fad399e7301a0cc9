"""The two parts of a container's log that are read: how it started, and how it ended."""

import asyncio
import re
from dataclasses import dataclass, field

from gpulse.clients.platforms.base import MOST_LOG_LINES
from gpulse.clients.platforms.kubernetes.api import Api
from gpulse.clients.platforms.kubernetes.ends import End
from gpulse.clients.platforms.kubernetes.engines import EnginePod
from gpulse.diagnosis.logs.digest import MAX_CHARACTERS, Digest, shows_serving
from gpulse.diagnosis.logs.startup_lines import OPENINGS, is_opening, is_ready, worth_keeping

_TAIL_LINES, _TAIL_BYTES, _HEAD_BYTES = 5000, 2 * 2**20, 2**20
_MOST_STARTUP_LINES = 100
_LONGEST_LINE = 4000
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


@dataclass(frozen=True)
class Excerpt:
    lines: list[str] = field(default_factory=list)  # masked
    version: str | None = None
    got_ready: bool | None = None


async def read_ending(api: Api, end: End) -> Excerpt | None:
    query = {"container": end.container.name, **({"previous": "true"} if end.is_previous else {})}
    text = await api.log(end.of.name, {**query, "tailLines": _TAIL_LINES, "limitBytes": _TAIL_BYTES})
    if text and len(text.encode()) >= _TAIL_BYTES:  # the limit cuts off the end, and not the start
        last = await api.log(end.of.name, {**query, "tailLines": MOST_LOG_LINES, "limitBytes": _TAIL_BYTES})
        text += f"\n{last or ''}"
    return None if text is None else await asyncio.to_thread(ending_of, text)


async def read_startup(api: Api, one: EnginePod) -> Excerpt | None:
    text = await api.log(one.name, {"container": one.container.name, "limitBytes": _HEAD_BYTES})
    return None if text is None else await asyncio.to_thread(_startup_of, text)


def _lines(text: str) -> list[str]:
    """Not `splitlines`: the rest of a prompt, on a line of its own, would not be recognised and masked."""
    lines = (line if len(line) <= _LONGEST_LINE else _cut(line) for line in text.split("\n"))
    return [clean for line in lines if (clean := _ESCAPES.sub("", line).replace("\r", " ").rstrip())]


def _cut(line: str) -> str:
    """A progress bar redraws itself on one line, and an error may follow it there."""
    is_bar = "%|" in line[:200] or "% Completed" in line[:200]
    return (line.rstrip().rpartition("\r")[2] if is_bar else line)[:_LONGEST_LINE]


def ending_of(text: str) -> Excerpt:
    digest, got_ready = Digest(MOST_LOG_LINES), None
    for line in _lines(text):
        digest.add(line)
        if is_ready(line) or shows_serving(line):
            got_ready = True
        elif got_ready is None and any(is_opening(line, kind) for kind in OPENINGS):
            got_ready = False
    return Excerpt(digest.lines(MOST_LOG_LINES, MAX_CHARACTERS), digest.version, got_ready)


def _startup_of(text: str) -> Excerpt:
    digest, kept = Digest(1), list[str]()
    for line in _lines(text):
        if is_ready(line):
            return Excerpt(kept, digest.version, got_ready=True)
        digest.add(line)
        if len(kept) < _MOST_STARTUP_LINES and (worthy := worth_keeping(line)):
            kept.append(worthy)
    return Excerpt(kept, digest.version)
