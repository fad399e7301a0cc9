"""Reads one file for one launch, and finds where in it that launch begins and ends."""

import contextlib
import io
import re
import time
from collections.abc import Callable

from gpulse.agent.logs.files import LogFile, LogPosition, file_id, stat_regular_file
from gpulse.agent.logs.lines import LineDecoder
from gpulse.agent.logs.matching import PID_PREFIX, EngineIdentifiers
from gpulse.agent.logs.startup import StartupLineCollector
from gpulse.diagnosis.logs.digest import LogDigest, is_out_of_memory
from gpulse.protocol.report import MAX_LOG_LINES

# Workers, `tee` and container runtimes go on writing for a moment after the server has ended.
GRACE_SECONDS = 0.5
_MAX_READ_BYTES = 4 * 1024 * 1024
_CHUNK_BYTES = 128 * 1024
_BANNER = re.compile(r"vLLM API server version|[█▀▄] +version \d|\] server_args=|text_generation_launcher: Args \{")
_OPENING = re.compile(rf"{_BANNER.pattern}|non-default args:|Automatically detected platform|█▄   ▄█")
_PAST_OPENING = re.compile(r"Traceback|Error|ERROR|startup complete|Shutting down")
_SERVER_PREFIX = re.compile(r"\(APIServer pid=(\d{1,9})\)")


class LogFollower:
    """Whatever is appended while the engine lives is the engine's. Before and after that, the lines must show it."""

    def __init__(
        self, file: LogFile, subject: EngineIdentifiers, is_alive: Callable[[], bool], follows_name: bool
    ) -> None:
        self.file = file
        self.subject = subject
        self.shared = False  # another living engine writes here too
        self.digest = LogDigest(MAX_LOG_LINES)
        self.startup = StartupLineCollector()
        self.mark = file.mark(0)
        self.ended_at: float | None = None
        self.finished = False
        self._is_alive = is_alive
        self._found_dead = not is_alive()
        self._follows_name = follows_name
        self._decoder = LineDecoder()
        self._seen_size = (-1, -1)
        self._server_pids: set[int] = set()
        self._has_opened = False
        self._earliest: int | None = 0  # where the launch may have begun; None once that has been searched
        self._is_under_way = bool(subject.saved_marks)  # from here on, an opening line is not this launch's

    def begin(self, start: LogPosition | None, with_history: bool) -> None:
        """All after `start` is from this launch's time. With history, the launch may have begun before it."""
        if start is None or not self.file.holds(start):
            return
        self.mark, self._earliest = start, 0 if with_history else start.offset
        if start.offset and self.file.read(start.offset - 1, 1) != b"\n":
            self._decoder = LineDecoder(mid_line=True)
        if with_history:
            offset = max(0, start.offset - _MAX_READ_BYTES // 4)
            self._decoder = LineDecoder(mid_line=offset > 0)
            for line in self._decoder.feed(self.file.read(offset, start.offset - offset)):
                self._take_history(line)

    def poll(self) -> None:
        if self.finished:
            return
        status = self.file.status()
        # Asked after the size: if the engine lives now, no later launch wrote any of those bytes.
        alive = self.ended_at is None and self._is_alive()
        if not alive and self.ended_at is None:
            self.ended_at = time.monotonic()
        if (status.st_size, status.st_mtime_ns) != self._seen_size:
            self._seen_size = (status.st_size, status.st_mtime_ns)
            self._read_to(status.st_size, alive)
        if alive and self._earliest is not None:
            self.startup.look_back(self.file, self.subject, self._earliest, self.mark.offset)
            self._earliest = None
        if alive and self._follows_name:
            self._follow_rotation()
        if self.ended_at is not None and time.monotonic() - self.ended_at >= GRACE_SECONDS and not self.finished:
            for line in self._decoder.flush():
                self._take(line, alive=False)
            self.finished = True

    def _read_to(self, size: int, alive: bool) -> None:
        offset = self.mark.offset
        if not self.file.holds(self.mark):
            if not alive or not self._is_alive():
                self.finished = True  # the next launch has truncated it
                return
            offset, self._decoder = 0, LineDecoder()
        if size - offset > _MAX_READ_BYTES:
            if self._found_dead:
                self.finished = True  # so much has been written since that its end cannot be found
                return
            offset, self._decoder = size - _MAX_READ_BYTES, LineDecoder(mid_line=True)
        while offset < size and (chunk := self.file.read(offset, min(_CHUNK_BYTES, size - offset))):
            # Line by line once the engine has ended, to stop exactly where the next launch starts.
            for piece in [chunk] if alive else io.BytesIO(chunk):
                for line in self._decoder.feed(piece):
                    self._take(line, alive)
                if self.finished:
                    self.mark = self.file.mark(offset)
                    return
                offset += len(piece)
        self.mark = self.file.mark(offset)

    def _follow_rotation(self) -> None:
        status = stat_regular_file(self.file.path)
        if status and file_id(status) != self.file.id and self._is_alive():
            with contextlib.suppress(OSError):
                old, new = self.file, LogFile(self.file.path)
                self._read_to(old.status().st_size, alive=True)
                self.file, self.mark, self._decoder, self._seen_size = new, new.mark(0), LineDecoder(), (-1, -1)
                old.close()

    def _take(self, line: str, alive: bool) -> None:
        if alive and self._earliest is None:
            self.startup.add(line, self.subject)
        if self.shared and not self._has_own_pid(line):
            return
        server = _SERVER_PREFIX.search(line, 0, 200)
        if not alive and self._opens_next_launch(line, int(server[1]) if server else None):
            self.finished = True
            return
        if server and len(self._server_pids) < 100:
            self._server_pids.add(int(server[1]))
        if not self._has_opened and (_BANNER.search(line) or self._is_first_own_line(line)):
            self._restart_digest(line)
        self.digest.add(line)
        self._is_under_way = self._is_under_way or alive or bool(_PAST_OPENING.search(line))

    def _restart_digest(self, line: str) -> None:
        self.digest = LogDigest(MAX_LOG_LINES)
        self._has_opened = self._has_own_pid(line) and self.subject.has_unique_pids

    def _is_first_own_line(self, line: str) -> bool:
        """A launch that came and went between two readings may have left its lines before this one's."""
        return self.subject.has_unique_pids and self._has_own_pid(line) and bool(self._server_pids - self.subject.pids)

    def _opens_next_launch(self, line: str, server_pid: int | None) -> bool:
        if self.subject.has_unique_pids and self._has_own_pid(line):
            return False
        if server_pid is not None and self._server_pids and server_pid not in self._server_pids:
            return True
        return self._is_under_way and bool(_OPENING.search(line))

    def _take_history(self, line: str) -> None:
        # The engine was alive after this line. Unless the line has its pid, an earlier launch may have died of it.
        if is_out_of_memory(line) and not (self.subject.has_unique_pids and self._has_own_pid(line)):
            self.digest = LogDigest(MAX_LOG_LINES)
        else:
            self._take(line, alive=True)

    def _has_own_pid(self, line: str) -> bool:
        return any(int(pid) in self.subject.inner_pids for pid in PID_PREFIX.findall(line, 0, 200))
