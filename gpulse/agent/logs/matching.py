"""Matches log files to engines by their content. A file that could belong to several engines is matched to none."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from gpulse.agent.logs.files import FileId, LogPosition
from gpulse.protocol.report import Engine

PID_PREFIX = re.compile(r"\(\w[\w -]{0,60} pid=(\d{1,9})\)")
_SERVER_PID = re.compile(r"Started server process \[(\d{1,9})\]")
_PORT = re.compile(r"(?:'port': |\bport=|(?:server(?: \d+)?|running) on https?://\S{1,80}:)(\d{1,5})\b")
_ENGINE = re.compile(r"(?i)vllm|sglang|server_args=|text_generation|EngineCore|APIServer|CUDA|\[\w+\.py:\d+\]")
_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class EngineIdentifiers:
    """An engine, with the pids by which its log lines can be recognised."""

    engine: Engine
    anchor: tuple[int, int]  # the pid and start ticks of the process whose exit ends the launch
    pids: frozenset[int]
    inner_pids: frozenset[int]
    saved_marks: Sequence[LogPosition] = ()

    @property
    def has_unique_pids(self) -> bool:
        """Return whether the pids in the log identify this launch.

        In a container they do not, because every launch there has the same pids.
        """
        return self.pids == self.inner_pids


@dataclass(frozen=True)
class LogHints:
    """What the end of a log file reveals about the process that writes it."""

    pids: frozenset[int]
    port: int | None
    looks_like_an_engine: bool

    @classmethod
    def in_text(cls, text: str) -> "LogHints":
        pids = frozenset(map(int, PID_PREFIX.findall(text) + _SERVER_PID.findall(text)))
        ports = _PORT.findall(text)
        return cls(pids, int(ports[-1]) if ports else None, bool(_ENGINE.search(text)))


class MatchStrength(IntEnum):
    """The evidence that a file is an engine's log, weakest first."""

    GREW = 1  # the file is the only unmatched one that grew while the engine ran
    NAMED = 2  # the file has the engine's container id, pids or port
    OUTPUT = 3  # the file is the engine's stdout or stderr


@dataclass(frozen=True)
class CandidateLog:
    path: str
    file: FileId
    hints: LogHints
    grew_during: frozenset[str]  # ids of the engines that were running while the file was written


def match_by_content(
    identifiers: EngineIdentifiers,
    other_engines: Sequence[EngineIdentifiers],
    candidates: Sequence[CandidateLog],
    bound: Mapping[str, MatchStrength],
) -> tuple[MatchStrength, list[CandidateLog]] | None:
    """Return the files that are the engine's log and the strength of the match, or None.

    This is for an engine whose stdout is a pipe or belongs to another user. `bound` has the match strength of each
    other engine that already has a log.
    """
    engine = identifiers.engine
    written = [candidate for candidate in candidates if engine.id in candidate.grew_during]
    scored = [(_score(identifiers, candidate), candidate) for candidate in written]
    unbound = [other for other in other_engines if bound.get(other.engine.id, 0) < MatchStrength.NAMED]
    named = [
        (score, candidate)
        for score, candidate in scored
        if score > max((_score(other, candidate) for other in unbound), default=0)
    ]
    if named:
        best = max(score for score, _ in named)
        return MatchStrength.NAMED, [candidate for score, candidate in named if score == best]
    unclaimed = [
        candidate
        for candidate in written
        if not any(_score(other, candidate) for other in other_engines)
        and not any(other.engine.id in candidate.grew_during for other in unbound)
        and not _belongs_to_other_container(candidate, engine)
    ]
    likely = [candidate for candidate in unclaimed if candidate.hints.looks_like_an_engine] or unclaimed
    return (MatchStrength.GREW, likely) if len(likely) == 1 else None


def _score(identifiers: EngineIdentifiers, candidate: CandidateLog) -> int:
    engine, hints = identifiers.engine, candidate.hints
    if engine.id not in candidate.grew_during or _belongs_to_other_container(candidate, engine):
        return 0
    if engine.container_id and engine.container_id in candidate.path:
        return 1000
    same_port = hints.port is not None and hints.port == engine.port
    return 2 * len(hints.pids & identifiers.inner_pids) + same_port


def _belongs_to_other_container(candidate: CandidateLog, engine: Engine) -> bool:
    ids = _CONTAINER_ID.findall(candidate.path)
    return bool(ids) and engine.container_id not in ids
