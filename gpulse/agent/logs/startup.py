"""Collects one launch's start-up lines from a file that other launches may also have written to.

An "opening" is the first line that an engine prints when it starts, such as its version banner.
"""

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
        # Lines from before the agent began to follow the file. They may be from another launch.
        self._earlier: list[str] = []
        self._earlier_has_opening = self._earlier_is_complete = False
        self._followed: list[str] = []
        self._is_complete = False

    def look_back(self, file: LogFile, identifiers: EngineIdentifiers, floor: int, end: int) -> None:
        """Search between offsets `floor` and `end` for start-up lines written before the agent followed the file.

        The search covers only the last `SEARCH_BYTES`. If it finds no opening, the launch's start-up lines may be
        further back, so they are read from `floor`.
        """
        opening = _last_opening(file, identifiers, max(floor, end - SEARCH_BYTES), end)
        self._earlier_has_opening = opening is not None
        if opening is None and not identifiers.has_unique_pids:
            return
        start = floor if opening is None else opening
        for line in _lines(file, start, min(end, start + _STARTUP_BYTES)):
            if _is_from_other_process(line, identifiers):
                continue
            if is_ready(line) and (opening is not None or _has_own_pid(line, identifiers)):
                self._earlier_is_complete = True
                return
            _keep_if_relevant(self._earlier, line)

    def add(self, line: str, identifiers: EngineIdentifiers) -> None:
        """Process a line that was written while the engine was running."""
        if self._is_complete:
            return
        if is_opening(line, identifiers.engine.kind) and not _is_from_other_process(line, identifiers):
            self._earlier, self._followed, self._earlier_is_complete = [], [], False
        self._is_complete = is_ready(line) and not _is_from_other_process(line, identifiers)
        _keep_if_relevant(self._followed, line)

    def lines(self, identifiers: EngineIdentifiers, is_shared: bool) -> list[str]:
        """Return the start-up lines that are known to belong to this launch."""
        # A listening engine has printed its opening, so the last opening in the file is its own.
        is_sure = self._earlier_has_opening and bool(identifiers.engine.listening)
        self._is_complete = self._is_complete or (is_sure and self._earlier_is_complete)
        earlier = [
            line
            for line in self._earlier
            if is_sure or (identifiers.has_unique_pids and _has_own_pid(line, identifiers))
        ]
        # Pids are checked here, not in `add`, because a worker prints its first lines before a scan has found it.
        return [
            line
            for line in (*earlier, *self._followed)
            if _has_own_pid(line, identifiers) or not (is_shared or _is_from_other_process(line, identifiers))
        ]


def _keep_if_relevant(lines: list[str], line: str) -> None:
    if len(lines) < MAX_STARTUP_LINES and (kept := select_startup_line(line)):
        lines.append(kept)


def _has_own_pid(line: str, identifiers: EngineIdentifiers) -> bool:
    return any(int(pid) in identifiers.inner_pids for pid in PID_PREFIX.findall(line, 0, 200))


def _is_from_other_process(line: str, identifiers: EngineIdentifiers) -> bool:
    """Return whether the line's pid prefix names a process outside the engine.

    Ray workers do not count: Ray relays their lines, and they are not in the engine's process tree.
    """
    prefix = PID_PREFIX.search(line, 0, 200)
    return prefix is not None and not prefix[0].startswith("(Ray") and not _has_own_pid(line, identifiers)


def _lines(file: LogFile, start: int, end: int) -> Iterator[str]:
    decoder = LineDecoder(mid_line=start > 0 and file.read(start - 1, 1) != b"\n")
    for offset in range(start, end, _CHUNK_BYTES):
        yield from decoder.feed(file.read(offset, min(_CHUNK_BYTES, end - offset)))


def _last_opening(file: LogFile, identifiers: EngineIdentifiers, floor: int, end: int) -> int | None:
    starts = _find_lines_backwards(
        file, [words.encode() for words in OPENINGS.get(identifiers.engine.kind, ())], floor, end
    )
    for _, start in zip(range(_MAX_OPENINGS_TRIED), starts, strict=False):
        line = next(_lines(file, start, min(end, start + _CHUNK_BYTES)), "")
        if is_opening(line, identifiers.engine.kind) and not _is_from_other_process(line, identifiers):
            return start
    return None


def _find_lines_backwards(file: LogFile, needles: list[bytes], floor: int, end: int) -> Iterator[int]:
    """Yield the offset of each line that has one of `needles` near its start, last line first."""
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
