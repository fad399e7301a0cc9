"""Binds log files to engines at each reading, and follows them in between: a restart may truncate a log at once."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpulse.agent.logs.files import FileId, LogFile, LogPosition, file_id, matching_files, stat_regular_file
from gpulse.agent.logs.follower import GRACE_SECONDS, LogFollower
from gpulse.agent.logs.matching import CandidateLog, EngineIdentifiers, LogHints, MatchStrength, match_by_content
from gpulse.agent.procfs import ProcFs
from gpulse.diagnosis.logs.digest import MAX_CHARACTERS
from gpulse.protocol.report import MAX_LOG_LINES, MAX_STARTUP_LINES

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.25
_MAX_FILES_PER_ENGINE = 2  # standard output and standard error
_HINT_BYTES = 64 * 1024


@dataclass(eq=False)
class _EngineLogs:
    """One engine's files."""

    subject: EngineIdentifiers
    # Where each file ended before this launch. A file that is not here is new, and all of it is from its time.
    starts: dict[FileId, LogPosition]
    has_history: bool  # the launch began before the agent looked, so `starts` lie somewhere within it
    inherited: set[FileId] = field(default_factory=set)  # files whose start is where another launch ended
    basis: MatchStrength | None = None
    followers: list[LogFollower] = field(default_factory=list)


class LogWatcher:
    def __init__(self, patterns: Sequence[str], proc: ProcFs) -> None:
        self._patterns = patterns
        self._proc = proc
        self._logs: dict[str, _EngineLogs] = {}
        self._files: dict[str, os.stat_result] = {}
        self._ends: dict[FileId, LogPosition] | None = None  # as of the last reading
        self._versions: dict[FileId, tuple[int, int]] = {}
        self._clues: dict[FileId, LogHints] = {}
        self._unreadable: set[str] = set()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        if patterns:
            threading.Thread(target=self._follow, name="logs", daemon=True).start()

    def update(self, living: Sequence[EngineIdentifiers], ended: Sequence[EngineIdentifiers]) -> None:
        if not self._patterns:
            return
        with self._lock:
            self._files = matching_files(self._patterns)
            ends = self._find_ends()
            known = set(self._logs)
            gone = [self._admit(subject, ends) for subject in ended]
            logs = [self._admit(subject, ends) for subject in living]
            # An engine that has just ended is read first, so that its successor starts where it stopped.
            if gone:
                newcomers = [log for log in logs if log.subject.engine.id not in known]
                self._bind_all([*gone, *(log for log in logs if log not in newcomers)], newcomers)
                self._hand_over(gone, logs)
                self._files = matching_files(self._patterns)
                ends = self._find_ends()
            self._bind_all(logs, [])
            self._ends = ends

    def version(self, engine_id: str) -> str | None:
        with self._lock:
            return next(filter(None, (follower.digest.version for follower in self._followers(engine_id))), None)

    def startup_lines(self, engine_id: str) -> list[str]:
        with self._lock:
            found = (one.startup.lines(one.subject, one.shared) for one in self._followers(engine_id))
            return [line for lines in found for line in lines][:MAX_STARTUP_LINES]

    def marks(self, engine_id: str) -> list[LogPosition]:
        with self._lock:
            return [follower.mark for follower in self._followers(engine_id)]

    def finish(self, engine_id: str) -> tuple[str | None, list[str]]:
        """The path and last lines of an engine that the last update was told had ended."""
        with self._lock:
            followers = self._followers(engine_id)
            self._logs.pop(engine_id, None)
            lines = []
            for follower in followers:
                lines += follower.digest.lines(MAX_LOG_LINES // len(followers), MAX_CHARACTERS // len(followers))
                follower.file.close()
            return (followers[0].file.path if followers else None), lines

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            for log in self._logs.values():
                self._unbind(log)

    def _followers(self, engine_id: str) -> list[LogFollower]:
        return self._logs[engine_id].followers if engine_id in self._logs else []

    def _follow(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            with self._lock:
                for log in self._logs.values():
                    _poll(log)

    def _find_ends(self) -> dict[FileId, LogPosition]:
        ends, versions = {}, {}
        for path, status in self._files.items():
            identity = file_id(status)
            versions[identity] = (status.st_size, status.st_mtime_ns)
            if self._ends and identity in self._ends and versions[identity] == self._versions.get(identity):
                ends[identity] = self._ends[identity]
            elif file := self._open(path):
                with contextlib.closing(file):
                    ends[identity] = file.mark(status.st_size)
                self._clues.pop(identity, None)
        self._versions = versions
        self._clues = {identity: clues for identity, clues in self._clues.items() if identity in ends}
        return ends

    def _admit(self, subject: EngineIdentifiers, ends: dict[FileId, LogPosition]) -> _EngineLogs:
        if log := self._logs.get(subject.engine.id):
            log.subject = subject
            for follower in log.followers:
                follower.subject = subject
            return log
        starts = dict(ends if self._ends is None else self._ends) | {mark.file: mark for mark in subject.saved_marks}
        log = self._logs[subject.engine.id] = _EngineLogs(subject, starts, has_history=self._ends is None)
        # A saved file may have been rotated to another name, or be gone and its inode reused.
        paths = {file_id(status): path for path, status in self._files.items()}
        saved = [paths[mark.file] for mark in subject.saved_marks if mark.file in paths]
        if saved and not self._proc.is_alive(*subject.anchor):
            self._bind(log, MatchStrength.OUTPUT, saved)
            for follower in log.followers:
                follower.finished = not follower.file.holds(starts[follower.file.id])
        return log

    def _bind_all(self, logs: list[_EngineLogs], newcomers: list[_EngineLogs]) -> None:
        """Newcomers are not bound yet, but what may be theirs is not given to another."""
        for log in logs:
            if log.basis != MatchStrength.OUTPUT and (paths := self._output_files(log.subject)):
                self._bind(log, MatchStrength.OUTPUT, paths)
        outputs = [one.file.id for log in logs if log.basis == MatchStrength.OUTPUT for one in log.followers]
        for log in logs:
            for follower in log.followers:
                follower.shared = outputs.count(follower.file.id) > 1
            if log.basis != MatchStrength.OUTPUT and any(follower.file.id in outputs for follower in log.followers):
                self._unbind(log)
        for log in logs:
            if log.basis in (None, MatchStrength.GREW):
                self._bind_by_content(log, [other for other in (*logs, *newcomers) if other is not log])
        for log in logs:
            _poll(log)

    def _bind_by_content(self, log: _EngineLogs, others: list[_EngineLogs]) -> None:
        taken = {one.file.id for other in others if other.basis != MatchStrength.GREW for one in other.followers}
        outputs = {path for other in others if not other.basis for path in self._output_files(other.subject)}
        candidates = []
        for path, status in self._files.items():
            identity = file_id(status)
            if identity in taken or path in outputs or not self._grew(log, status):
                continue
            if clues := self._read_clues(path, identity):
                during = frozenset(one.subject.engine.id for one in (log, *others) if self._grew(one, status))
                candidates.append(CandidateLog(path, identity, clues, during))
        bound = {other.subject.engine.id: other.basis for other in others if other.basis}
        found = match_by_content(log.subject, [other.subject for other in others], candidates, bound)
        if found is None:
            return
        basis, files = found[0], {candidate.file for candidate in found[1]}
        for other in others:
            if any(follower.file.id in files for follower in other.followers):
                self._unbind(other)  # its guess was wrong
        self._bind(log, basis, [candidate.path for candidate in found[1]])

    def _grew(self, log: _EngineLogs, status: os.stat_result) -> bool:
        if status.st_mtime < log.subject.engine.started_at:
            return False
        start = log.starts.get(file_id(status))
        has_history = log.has_history and file_id(status) not in log.inherited
        return status.st_size > 0 and (has_history or start is None or start.offset != status.st_size)

    def _read_clues(self, path: str, identity: FileId) -> LogHints | None:
        if identity not in self._clues and (file := self._open(path)):
            with contextlib.closing(file):
                tail = file.read(max(0, file.status().st_size - _HINT_BYTES), _HINT_BYTES)
            self._clues[identity] = LogHints.in_text(tail.decode(errors="replace"))
        return self._clues.get(identity)

    def _output_files(self, subject: EngineIdentifiers) -> list[str]:
        if not self._proc.is_alive(*subject.anchor):
            return []
        statuses = (stat_regular_file(self._proc.path(subject.engine.pid, f"fd/{number}")) for number in (1, 2))
        outputs = {file_id(status) for status in statuses if status}
        return [path for path, status in self._files.items() if file_id(status) in outputs]

    def _bind(self, log: _EngineLogs, basis: MatchStrength, paths: list[str]) -> None:
        kept = {follower.file.path: follower for follower in log.followers}
        followers = []
        for path in paths[:_MAX_FILES_PER_ENGINE]:
            if path in kept:
                followers.append(kept.pop(path))
            elif file := self._open(path):
                followers.append(self._start_following(log, file, follows_name=basis != MatchStrength.OUTPUT))
        for follower in kept.values():
            follower.file.close()
        log.followers, log.basis = followers, basis if followers else None

    def _start_following(self, log: _EngineLogs, file: LogFile, follows_name: bool) -> LogFollower:
        anchor = log.subject.anchor
        follower = LogFollower(file, log.subject, lambda: self._proc.is_alive(*anchor), follows_name)
        written_since = file.status().st_mtime >= log.subject.engine.started_at
        follower.begin(log.starts.get(file.id), log.has_history and written_since and file.id not in log.inherited)
        return follower

    def _unbind(self, log: _EngineLogs) -> None:
        for follower in log.followers:
            follower.file.close()
        log.followers, log.basis = [], None

    def _hand_over(self, gone: list[_EngineLogs], living: list[_EngineLogs]) -> None:
        """What an engine wrote up to its end is not another's, however that one is bound later."""
        if not all(follower.finished for log in gone for follower in log.followers):
            time.sleep(GRACE_SECONDS)
        for log in gone:
            _poll(log)
            for follower in (follower for follower in log.followers if not follower.shared):
                for other in living:
                    other.starts[follower.file.id] = follower.mark
                    other.inherited.add(follower.file.id)

    def _open(self, path: str) -> LogFile | None:
        try:
            return LogFile(path)
        except OSError as error:
            if isinstance(error, PermissionError) and path not in self._unreadable:
                self._unreadable.add(path)
                logger.warning("Cannot read the log %s: %s", path, error.strerror)
            return None


def _poll(log: _EngineLogs) -> None:
    for follower in log.followers:
        with contextlib.suppress(OSError):  # a network mount that has gone stale
            follower.poll()
