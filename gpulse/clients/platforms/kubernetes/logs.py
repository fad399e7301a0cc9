"""Reads the two useful parts of a container's log: the startup, and the lines before an exit."""

import asyncio
import re
from dataclasses import dataclass, field

from gpulse.clients.platforms.base import MAX_LOG_LINES
from gpulse.clients.platforms.kubernetes.api import KubernetesApi
from gpulse.clients.platforms.kubernetes.engines import EnginePod
from gpulse.clients.platforms.kubernetes.exits import ContainerExit
from gpulse.diagnosis.logs.digest import MAX_CHARACTERS, LogDigest, shows_serving
from gpulse.diagnosis.logs.startup_lines import OPENINGS, is_opening, is_ready, select_startup_line

_TAIL_LINES = 5000
_TAIL_BYTES = 2 * 2**20
_HEAD_BYTES = 2**20
_MAX_STARTUP_LINES = 100
_MAX_LINE_LENGTH = 4000
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


@dataclass(frozen=True)
class PodLogExcerpt:
    lines: list[str] = field(default_factory=list)  # with secrets masked
    version: str | None = None
    got_ready: bool | None = None


async def read_exit_log(api: KubernetesApi, container_exit: ContainerExit) -> PodLogExcerpt | None:
    query = {"container": container_exit.container.name, **({"previous": "true"} if container_exit.is_previous else {})}
    text = await api.log(container_exit.engine_pod.name, {**query, "tailLines": _TAIL_LINES, "limitBytes": _TAIL_BYTES})
    # `limitBytes` cut off the log's end, so fetch the last lines separately.
    if text and len(text.encode()) >= _TAIL_BYTES:
        last = await api.log(
            container_exit.engine_pod.name, {**query, "tailLines": MAX_LOG_LINES, "limitBytes": _TAIL_BYTES}
        )
        text += f"\n{last or ''}"
    return None if text is None else await asyncio.to_thread(exit_excerpt, text)


async def read_startup_log(api: KubernetesApi, engine_pod: EnginePod) -> PodLogExcerpt | None:
    text = await api.log(engine_pod.name, {"container": engine_pod.container.name, "limitBytes": _HEAD_BYTES})
    return None if text is None else await asyncio.to_thread(_startup_excerpt, text)


def _lines(text: str) -> list[str]:
    """Split a log into lines at newlines only, and remove terminal escapes.

    `str.splitlines` is not used because it would also split inside a logged prompt, and the rest of the prompt would
    then escape masking.
    """
    lines = (line if len(line) <= _MAX_LINE_LENGTH else _cut(line) for line in text.split("\n"))
    return [clean for line in lines if (clean := _ESCAPES.sub("", line).replace("\r", " ").rstrip())]


def _cut(line: str) -> str:
    """Shorten a long line. For a progress bar, keep the last redraw, because an error message may follow it."""
    is_bar = "%|" in line[:200] or "% Completed" in line[:200]
    return (line.rstrip().rpartition("\r")[2] if is_bar else line)[:_MAX_LINE_LENGTH]


def exit_excerpt(text: str) -> PodLogExcerpt:
    digest, got_ready = LogDigest(MAX_LOG_LINES), None
    for line in _lines(text):
        digest.add(line)
        if is_ready(line) or shows_serving(line):
            got_ready = True
        elif got_ready is None and any(is_opening(line, kind) for kind in OPENINGS):
            got_ready = False
    return PodLogExcerpt(digest.lines(MAX_LOG_LINES, MAX_CHARACTERS), digest.version, got_ready)


def _startup_excerpt(text: str) -> PodLogExcerpt:
    digest, kept = LogDigest(1), list[str]()
    for line in _lines(text):
        if is_ready(line):
            return PodLogExcerpt(kept, digest.version, got_ready=True)
        digest.add(line)
        if len(kept) < _MAX_STARTUP_LINES and (safe_line := select_startup_line(line)):
            kept.append(safe_line)
    return PodLogExcerpt(kept, digest.version)
