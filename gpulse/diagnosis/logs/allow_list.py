"""Filters log text before it is sent, stored or shown. All log text that gpulse collects passes through here.

A line is kept only if diagnosis reads it, or if it is part of an error or a traceback. Within such a line, only the
phrases that diagnosis looks for (`allowed_phrases`) and the parts that are known to be harmless (`harmless`) are kept.
"""

import re
from collections.abc import Iterable, Sequence

from gpulse.common.redaction import REMOVED, mask_log_text
from gpulse.diagnosis.logs.allowed_phrases import PhraseIndex, family_spans
from gpulse.diagnosis.logs.allowed_words import has_failure_word
from gpulse.diagnosis.logs.error_marks import EXCEPTION_TYPE
from gpulse.diagnosis.logs.harmless import ERROR_MARKER, introduces_text, keep_harmless
from gpulse.diagnosis.logs.lines import plain_lines, without_prefixes

GAP = "[...]"
MAX_LINE_CHARACTERS = 1000
_MAX_READ_CHARACTERS = 4000

_FRAME = re.compile(r'(?P<indent>[ |]*)File "(?P<path>[^"]{1,400})", line (?P<rest>\d{1,7}(?:,? in [\w<>.]{1,100})?)')
_LIBRARY_PATH = re.compile(r"(?:(?:site|dist)-packages|lib/python[\d.]{1,5})/[\w/.-]{1,200}$|^<[\w. ]{1,40}>$")
_COLUMN = re.compile(r"(?<![\w.:+-])([\w.-]{1,80}?)(?:[-_]\d{1,3})? {1,40}\|")
_FILE_NAME = re.compile(r"\w{1,60}\.(?:py|pyx|pxi)")
_BELOW_ERROR = re.compile(r"\b(?:DEBUG|INFO|WARNING) \d\d-\d\d ")
_LEVEL = re.compile(r"\b(?:(?P<error>ERROR|FATAL|CRITICAL|[EF]\d{3,4}(?= \d\d:))|DEBUG(?!=)|INFO|WARN(?:ING)?)\b")
_FAILURE = re.compile(r"(?i)\b(?:fail|error|fatal|abort|unable to|not enough|out of memory|low on memory)")
_PLAIN_WORDS = re.compile(r"""(?=.*[A-Za-z]{3})(?!.*\d{4})[^"']*""")  # no quote, and no number that could be a PIN
_EXCEPTION_LINE = re.compile(rf"[ |]*{EXCEPTION_TYPE}(?::|$)")
# An exception's message may go on for a few lines, as those of pydantic and CUDA do.
_MAX_MESSAGE_LINES = 3
# This many lines at the end of a log get a looser filter, because they show what the program was doing when it ended,
# or why it gave up.
_LAST_LINES = 5
_LEVEL_CHARACTERS = 60  # how far past the prefix to look for a line's log level


def filter_log(lines: Iterable[str], max_lines: int) -> list[str]:
    """Return the last `max_lines` of the lines that may be kept, in order, with `[...]` in place of the others."""
    plain = [mask_log_text(part[:_MAX_READ_CHARACTERS]) for line in lines for part in plain_lines(line)]
    return _LogFilter(plain).run()[-max_lines:] if plain else []


def filter_message(text: str, known: Sequence[re.Pattern[str]] = ()) -> str:
    """Return the harmless parts of one message, such as an error's body. Whatever `known` matches is also kept."""
    line = mask_log_text(text[:_MAX_READ_CHARACTERS].replace("\n", " "))
    prefix, message = _split(line)
    spans = [found.span() for regex in known for found in regex.finditer(message)]
    return prefix + keep_harmless(message, [*spans, *PhraseIndex([line]).spans(0, message)])


def _split(line: str) -> tuple[str, str]:
    """Split a line into its prefix (time, process and level) and its message."""
    message = without_prefixes(line)
    prefix = line[: len(line) - len(message)]
    # A table row in a model's output looks like Compose's `service |` prefix, so keep such a prefix only if it is
    # harmless.
    return _COLUMN.sub(lambda column: column[0] * (keep_harmless(column[1]) == column[1]), prefix), message


def _filter_frame(frame: re.Match[str], *, may_be_quoted: bool) -> str:
    """Filter a traceback frame. For library code keep the path within the library; otherwise keep file and function.

    The file and function names are filtered too if the frame may be part of a prompt. Directories are always filtered,
    because they may be named after a user, or after a URL with its token.
    """
    directory, slash, name = frame["path"].rpartition("/")
    directory, rest = directory + slash, frame["rest"]
    if library := _LIBRARY_PATH.search(frame["path"]):
        directory, name = frame["path"][: library.start()], library[0]
    elif may_be_quoted or not _FILE_NAME.fullmatch(name):
        name, rest = keep_harmless(name), keep_harmless(rest)
    return f'{frame["indent"]}File "{keep_harmless(directory)}{name}", line {rest}'


def _continues(record_prefix: str | None, prefix: str, message: str) -> bool:
    """Return whether a line continues a log record: it repeats the start of the record's prefix, and has no level."""
    if record_prefix is None or _LEVEL.search(message, 0, _LEVEL_CHARACTERS):
        return False
    return record_prefix.startswith(prefix)


class _LogFilter:
    """Filters a log in one pass, with state, because a line's meaning depends on the lines before it."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self._phrases = PhraseIndex(lines)
        self._follows_frame = False
        self._message_lines_left = 0
        # The prefix of the current record, if its free text may continue on later lines.
        self._free_text_prefix: str | None = None
        # The prefix of the current record, if it introduced a prompt or an output.
        self._quoting_prefix: str | None = None

    def run(self) -> list[str]:
        kept: list[str] = []
        for index, line in enumerate(self._lines):
            prefix, message = _split(line)
            is_source = self._follows_frame and message.startswith(("   ", "\t")) and not _FRAME.match(message)
            if is_source and not (index in self._phrases.needed or ERROR_MARKER.match(message)):
                continue
            frame = None if _BELOW_ERROR.search(prefix) else _FRAME.match(message)
            self._follows_frame = bool(frame) or is_source
            is_quoted = self._is_quoted(prefix, message)
            if frame:
                self._free_text_prefix, self._message_lines_left = None, 0
            text = _filter_frame(frame, may_be_quoted=is_quoted) if frame else self._filter(index, prefix, message)
            if text is not None:
                kept.append((prefix + text)[:MAX_LINE_CHARACTERS])
            elif kept[-1:] != [GAP]:
                kept.append(GAP)
        return kept

    def _filter(self, index: int, prefix: str, message: str) -> str | None:
        """Return the part of the line's message to keep, or None to drop the line."""
        lines_left, self._message_lines_left = self._message_lines_left, 0
        level = _LEVEL.search(prefix + message[:_LEVEL_CHARACTERS])
        is_debug = level is not None and level[0] == "DEBUG"
        is_error = level is not None and level["error"] is not None
        is_marked = bool(not _BELOW_ERROR.search(prefix) and ERROR_MARKER.search(message))
        is_needed = index in self._phrases.needed or is_marked
        if is_needed and not is_debug:
            text = self._harmless(index, prefix, message, is_error=is_marked or is_error)
            if _EXCEPTION_LINE.match(text) or (is_marked and text.rstrip(" |").endswith(":")):
                self._message_lines_left = _MAX_MESSAGE_LINES
            return text
        if _continues(self._free_text_prefix, prefix, message):
            return None

        is_last = index >= len(self._lines) - _LAST_LINES and not is_debug
        is_continuation = lines_left > 0 and (is_error or not level)
        is_plain_failure = bool(not level and _FAILURE.search(message))
        if not (is_error or is_last or is_continuation or is_plain_failure):
            self._free_text_prefix = prefix if introduces_text(message) else None
            return None
        text = self._harmless(index, prefix, message, is_error=is_error or is_continuation or is_plain_failure)
        is_whole = REMOVED not in text and _PLAIN_WORDS.fullmatch(text)
        is_cause = is_continuation and family_spans(message)
        if (
            is_cause
            or (has_failure_word(text) and (is_error or not level))
            or (is_whole and (is_last or is_continuation))
        ):
            self._message_lines_left = max(0, lines_left - 1)
            return text
        if is_error:  # keep the line without its text, since a logged error distinguishes a crash from a clean stop
            self._free_text_prefix = prefix
            return f" {REMOVED}"
        return None

    def _is_quoted(self, prefix: str, message: str) -> bool:
        """Return whether the line may be part of a prompt or an output, which can contain a whole traceback."""
        if _continues(self._quoting_prefix, prefix, message):
            return True
        is_record = bool(_LEVEL.search(prefix + message[:_LEVEL_CHARACTERS]))
        self._quoting_prefix = prefix if is_record and introduces_text(message) else None
        return False

    def _harmless(self, index: int, prefix: str, message: str, *, is_error: bool) -> str:
        known = [*self._phrases.spans(index, message), *(family_spans(message) if is_error else ())]
        text = keep_harmless(message, known)
        was_in_free_text = _continues(self._free_text_prefix, prefix, message)
        has_free_text = was_in_free_text or text.endswith(REMOVED) or introduces_text(message)
        self._free_text_prefix = prefix if has_free_text else None
        return text
