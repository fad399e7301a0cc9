"""Reads one run's output from Docker, whose log for a container spans all of its restarts."""

import threading
from collections import defaultdict
from collections.abc import Iterator

from gpulse.agent.logs.lines import clean_line
from gpulse.agent.supervisors.containers import parse_time_ns
from gpulse.agent.supervisors.docker_api import DockerApi, DockerError, unix_time
from gpulse.agent.supervisors.runs import SupervisedRun

MAX_BYTES_PER_REQUEST = 4 * 1024 * 1024
_TAIL_LINES = 1000
_MAX_LINE_BYTES = 128 * 1024
_HEADER_BYTES = 8
_STDOUT, _STDERR = 1, 2
_DRAIN_SECONDS = 0.3
_PAUSE_SECONDS = 1
_PAUSE_AFTER_REFUSAL_SECONDS = 60  # a logging driver that cannot be read back will keep refusing


class LogDemultiplexer:
    """Splits Docker's log stream into lines.

    With a TTY the stream is raw bytes. Otherwise each frame has a header with its stream number and length.
    """

    def __init__(self, has_tty: bool) -> None:
        self._has_tty = has_tty
        self._header = b""
        self._stream, self._left = _STDOUT, 0
        self._partial: defaultdict[int, bytes] = defaultdict(bytes)

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """Yield complete lines. Only the start of a very long line is kept."""
        for stream, piece in [(_STDOUT, chunk)] if self._has_tty else self._pieces(chunk):
            if stream in (_STDOUT, _STDERR):
                *lines, rest = (self._partial[stream] + piece).split(b"\n")
                self._partial[stream] = rest[:_MAX_LINE_BYTES]
                yield from lines

    def unfinished(self) -> list[bytes]:
        return list(filter(None, self._partial.values()))

    def _pieces(self, chunk: bytes) -> Iterator[tuple[int, bytes]]:
        position = 0
        while position < len(chunk):
            piece = chunk[position : position + (self._left or _HEADER_BYTES - len(self._header))]
            position += len(piece)
            if self._left:
                self._left -= len(piece)
                yield self._stream, piece
            elif len(header := self._header + piece) < _HEADER_BYTES:
                self._header = header
            elif header[1:4] == b"\0\0\0":
                self._stream, self._left, self._header = header[0], int.from_bytes(header[4:]), b""
            else:
                raise DockerError("its log is not framed")


class DockerLogReader:
    """Follows a container's log while it runs, because `--rm` deletes the log when the container exits."""

    def __init__(self, host: str, run: SupervisedRun, since: float) -> None:
        self._api, self._stream = DockerApi(host), DockerApi(host)
        self._run = run
        self._first_ns = self._next_ns = round(since * 1e9)
        self._until_ns: int | None = None
        self._is_behind = self._is_closed = False
        self._wake = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._read_all, name="docker log", daemon=True).start()

    def end_at(self, until: float) -> None:
        self._until_ns = round(until * 1e9)
        self._wake.set()
        # Close the stream after a delay. If it was opened after a restart, it follows the next run and stays open.
        timer = threading.Timer(_DRAIN_SECONDS, self._stream.close)
        timer.daemon = True
        timer.start()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._api.close()
        self._stream.close()

    def _read_all(self) -> None:
        while not self._is_closed:
            until_ns, pause = self._until_ns, _PAUSE_SECONDS
            if until_ns is not None and self._next_ns > until_ns + 1:  # we read into the next run, so start again
                self._run.output.clear()
                self._next_ns = self._first_ns
            was_behind = self._is_behind
            try:
                self._read(until_ns)
            except DockerError as error:
                pause = _PAUSE_AFTER_REFUSAL_SECONDS if error.status else pause
            if until_ns is not None and (was_behind or not self._is_behind):
                break
            self._wake.wait(pause)
        self._run.output.is_complete = True

    def _read(self, until_ns: int | None) -> None:
        query = {"stdout": "1", "stderr": "1", "timestamps": "1", "since": unix_time(self._next_ns)}
        query |= {"follow": "1"} if until_ns is None else {"until": unix_time(until_ns)}
        # A tail may begin mid-line, so its first line is skipped. The filter that removes users' prompts needs the
        # start of a line.
        skip_line, self._is_behind = self._is_behind, False
        if skip_line:
            query["tail"] = str(_TAIL_LINES)
        demultiplexer, size = LogDemultiplexer(self._run.has_tty), 0
        api = self._stream if until_ns is None else self._api
        for chunk in api.read(f"/containers/{self._run.owner}/logs", query, follow=until_ns is None):
            for line in demultiplexer.feed(chunk):
                if not (skip_line or self._add_line(line)):
                    return
                skip_line = False
            size += len(chunk)
            if size > MAX_BYTES_PER_REQUEST:
                self._is_behind = True
                return
        for line in () if skip_line else demultiplexer.unfinished():
            self._add_line(line)

    def _add_line(self, line: bytes) -> bool:
        """Add a line to the run's output. Return False if the line belongs to a later run."""
        timestamp, _, text = line.decode(errors="replace").partition(" ")
        if (at_ns := parse_time_ns(timestamp)) is None:
            return True
        if self._until_ns is not None and at_ns > self._until_ns:
            return False
        self._next_ns = max(self._next_ns, at_ns + 1)
        if cleaned := clean_line(text):
            self._run.output.add(cleaned, at_ns / 1e9)
        return True
