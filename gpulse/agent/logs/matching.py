"""Decides which log file is which engine's. In doubt, it is nobody's."""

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
    """An engine, with what its log may know it by."""

    engine: Engine
    anchor: tuple[int, int]  # the pid and start ticks of the process whose end is the launch's end
    pids: frozenset[int]
    inner_pids: frozenset[int]
    saved_marks: Sequence[LogPosition] = ()

    @property
    def has_unique_pids(self) -> bool:
        """In a container every launch has the same pids."""
        return self.pids == self.inner_pids


@dataclass(frozen=True)
class LogHints:
    pids: frozenset[int]
    port: int | None
    looks_like_an_engine: bool

    @classmethod
    def in_text(cls, text: str) -> "LogHints":
        pids = frozenset(map(int, PID_PREFIX.findall(text) + _SERVER_PID.findall(text)))
        ports = _PORT.findall(text)
        return cls(pids, int(ports[-1]) if ports else None, bool(_ENGINE.search(text)))


class MatchStrength(IntEnum):
    GREW = 1
    NAMED = 2
    OUTPUT = 3


@dataclass(frozen=True)
class CandidateLog:
    path: str
    file: FileId
    clues: LogHints
    grew_during: frozenset[str]  # ids of the engines in whose life it was written to


def match_by_content(
    subject: EngineIdentifiers,
    rivals: Sequence[EngineIdentifiers],
    candidates: Sequence[CandidateLog],
    bound: Mapping[str, MatchStrength],
) -> tuple[MatchStrength, list[CandidateLog]] | None:
    """For an engine whose output goes through a pipe, or is another user's. `bound` are the rivals with a log."""
    engine = subject.engine
    written = [candidate for candidate in candidates if engine.id in candidate.grew_during]
    mine = [(_score(subject, one), one) for one in written]
    unbound = [rival for rival in rivals if bound.get(rival.engine.id, 0) < MatchStrength.NAMED]
    named = [(score, one) for score, one in mine if score > max((_score(rival, one) for rival in unbound), default=0)]
    if named:
        best = max(score for score, _ in named)
        return MatchStrength.NAMED, [one for score, one in named if score == best]
    free = [
        one
        for one in written
        if not any(_score(rival, one) for rival in rivals)
        and not any(rival.engine.id in one.grew_during for rival in unbound)
        and not _belongs_to_other_container(one, engine)
    ]
    likely = [one for one in free if one.clues.looks_like_an_engine] or free
    return (MatchStrength.GREW, likely) if len(likely) == 1 else None


def _score(subject: EngineIdentifiers, candidate: CandidateLog) -> int:
    engine, clues = subject.engine, candidate.clues
    if engine.id not in candidate.grew_during or _belongs_to_other_container(candidate, engine):
        return 0
    if engine.container_id and engine.container_id in candidate.path:
        return 1000
    same_port = clues.port is not None and clues.port == engine.port
    return 2 * len(clues.pids & subject.inner_pids) + same_port


def _belongs_to_other_container(candidate: CandidateLog, engine: Engine) -> bool:
    ids = _CONTAINER_ID.findall(candidate.path)
    return bool(ids) and engine.container_id not in ids
