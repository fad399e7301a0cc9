"""Splits a log's bytes into the lines that the engine printed, removing Docker JSON and CRI wrapping."""

import json
import re
from collections.abc import Iterator

_MAX_RECORD_BYTES = 128 * 1024
_MAX_LINE_CHARACTERS = 4000
_CRI = re.compile(r"\d{4}-\d\d-\d\dT\S+ (stdout|stderr) ([FP]) ?")
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f]")
_PROGRESS_BAR = re.compile(r"\d%.{0,20}\||it/s\]|s/it\]")


class LineDecoder:
    """Turns chunks of a log into lines.

    A line whose start was missed is dropped. The filter that removes users' prompts from log text needs the start of a
    line to recognise a prompt.
    """

    def __init__(self, mid_line: bool = False) -> None:
        self._partial = b""
        self._skip_record = mid_line
        # Container runtimes split a long line into several records.
        self._continued: dict[str, str] = {}
        self._skip_wrapped_line = mid_line

    def feed(self, chunk: bytes) -> Iterator[str]:
        *records, rest = (self._partial + chunk).split(b"\n")
        self._partial = rest[:_MAX_RECORD_BYTES]
        for record in records:
            if self._skip_record:
                self._skip_record = False
            elif line := self._decode(record):
                yield line

    def flush(self) -> Iterator[str]:
        """Yield any text that was written without a final newline."""
        yield from self.feed(b"\n")
        yield from filter(None, map(clean_line, self._continued.values()))
        self._continued.clear()

    def _decode(self, record: bytes) -> str:
        text = record.lstrip(b"\0").decode(errors="replace")
        if cri := _CRI.match(text):
            return self._join(cri[1], text[cri.end() :], cri[2] == "F")
        if not text.startswith('{"log":'):
            return clean_line(text)
        try:
            entry = json.loads(text)
            return self._join(str(entry.get("stream")), entry["log"], entry["log"].endswith("\n"))
        except (ValueError, AttributeError, RecursionError):
            return ""

    def _join(self, stream: str, part: str, is_last: bool) -> str:
        text = self._continued.pop(stream, "") + part
        if not is_last:
            self._continued[stream] = "" if self._skip_wrapped_line else text[:_MAX_RECORD_BYTES]
            return ""
        skip, self._skip_wrapped_line = self._skip_wrapped_line, False
        return "" if skip else clean_line(text)


def clean_line(text: str) -> str:
    """Return the line without terminal escapes or overwritten progress bars, cut to the maximum length."""
    if "\r" in text:
        *earlier, last = text.rstrip("\r\n").split("\r")
        # A progress bar redraws itself with a carriage return, but an error may share its line.
        text = " ".join(filter(None, [*(part for part in earlier if not _is_only_progress_bar(part)), last]))
    return _ESCAPES.sub("", text[:_MAX_LINE_CHARACTERS]).rstrip()


def _is_only_progress_bar(part: str) -> bool:
    return bool(_PROGRESS_BAR.search(part)) and part.rstrip().endswith(("]", "|", "%", "\x1b[A"))
