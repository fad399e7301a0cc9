"""Gathers one launch's start-up lines from a file that other launches may have written to as well."""

from collections.abc import Iterator

from gpulse.agent.logs.files import LogFile
from gpulse.agent.logs.lines import LineDecoder
from gpulse.agent.logs.matching import PID_PREFIX, EngineIdentifiers
from gpulse.diagnosis.logs.startup_lines import OPENINGS, is_opening, is_ready, select_startup_line
from gpulse.protocol.report import MAX_STARTUP_LINES

SEARCH_BYTES = 256 * 1024 * 1024
_STARTUP_BYTES = 4 * 1024 * 1024
_CHUNK_BYTES = 128 * 1024
_PREFIX_BYTES = 1024
_MAX_OPENINGS_TRIED = 200


class StartupLineCollector:
    def __init__(self) -> None:
        self._earlier: list[str] = []  # in the file before we looked, so perhaps another launch's
        self._earlier_has_opening = self._earlier_is_whole = False
        self._watched: list[str] = []
        self._is_over = False

    def look_back(self, file: LogFile, subject: EngineIdentifiers, floor: int, end: int) -> None:
        """The launch began at or after `floor`. With no opening in reach, the file may still begin with its lines."""
        opening = _last_opening(file, subject, max(floor, end - SEARCH_BYTES), end)
        self._earlier_has_opening = opening is not None
        if opening is None and not subject.has_unique_pids:
            return
        start = floor if opening is None else opening
        for line in _lines(file, start, min(end, start + _STARTUP_BYTES)):
            if _is_from_other_process(line, subject):
                continue
            if is_ready(line) and (opening is not None or _has_own_pid(line, subject)):
                self._earlier_is_whole = True
                return
            _keep_if_relevant(self._earlier, line)

    def add(self, line: str, subject: EngineIdentifiers) -> None:
        """A line that was written while the engine lived."""
        if self._is_over:
            return
        if is_opening(line, subject.engine.kind) and not _is_from_other_process(line, subject):
            self._earlier, self._watched, self._earlier_is_whole = [], [], False
        self._is_over = is_ready(line) and not _is_from_other_process(line, subject)
        _keep_if_relevant(self._watched, line)

    def lines(self, subject: EngineIdentifiers, is_shared: bool) -> list[str]:
        # An engine that listens has printed its opening, so the last one in the file is not an earlier launch's.
        is_sure = self._earlier_has_opening and bool(subject.engine.listening)
        self._is_over = self._is_over or (is_sure and self._earlier_is_whole)
        earlier = [one for one in self._earlier if is_sure or (subject.has_unique_pids and _has_own_pid(one, subject))]
        # Pids are checked only now: a worker prints its first lines before the agent has seen it.
        return [
            line
            for line in (*earlier, *self._watched)
            if _has_own_pid(line, subject) or not (is_shared or _is_from_other_process(line, subject))
        ]


def _keep_if_relevant(lines: list[str], line: str) -> None:
    if len(lines) < MAX_STARTUP_LINES and (kept := select_startup_line(line)):
        lines.append(kept)


def _has_own_pid(line: str, subject: EngineIdentifiers) -> bool:
    return any(int(pid) in subject.inner_pids for pid in PID_PREFIX.findall(line, 0, 200))


def _is_from_other_process(line: str, subject: EngineIdentifiers) -> bool:
    """Ray relays the lines of workers that are not in the engine's tree."""
    prefix = PID_PREFIX.search(line, 0, 200)
    return prefix is not None and not prefix[0].startswith("(Ray") and not _has_own_pid(line, subject)


def _lines(file: LogFile, start: int, end: int) -> Iterator[str]:
    decoder = LineDecoder(mid_line=start > 0 and file.read(start - 1, 1) != b"\n")
    for offset in range(start, end, _CHUNK_BYTES):
        yield from decoder.feed(file.read(offset, min(_CHUNK_BYTES, end - offset)))


def _last_opening(file: LogFile, subject: EngineIdentifiers, floor: int, end: int) -> int | None:
    starts = _find_lines_backwards(
        file, [words.encode() for words in OPENINGS.get(subject.engine.kind, ())], floor, end
    )
    for _, start in zip(range(_MAX_OPENINGS_TRIED), starts, strict=False):
        line = next(_lines(file, start, min(end, start + _CHUNK_BYTES)), "")
        if is_opening(line, subject.engine.kind) and not _is_from_other_process(line, subject):
            return start
    return None


def _find_lines_backwards(file: LogFile, needles: list[bytes], floor: int, end: int) -> Iterator[int]:
    """Where the lines that have one of these near their start begin, the last first."""
    while end > floor:
        start = max(floor, end - _CHUNK_BYTES)
        chunk = file.read(start, end - start)
        limit = len(chunk)
        while (hit := max((chunk.rfind(needle, 0, limit) for needle in needles), default=-1)) >= 0:
            limit = chunk.rfind(b"\n", 0, hit) + 1
            if (limit or start == floor) and hit - limit <= _PREFIX_BYTES:
                yield start + limit
        # The chunks overlap, so that the start of each line is whole in one of them.
        end = floor if start == floor else start + 2 * _PREFIX_BYTES
