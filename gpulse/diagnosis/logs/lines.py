"""Undoes what terminals, container runtimes and forums do to a log's lines."""

import json
import re
from collections.abc import Iterable, Iterator

from gpulse.common.redaction import mask_log_text

BLOCK_CHARACTERS = 2**19
COMMON_TERMINAL_WIDTHS = {72, 76, 78, 79, 80, 100, 120, 132, 160}
MAX_QUOTE_CHARACTERS = 600
# JSON lines shorter or longer than these limits are not unwrapped. Patterns match inside JSON too, so unwrapping only
# makes the quoted evidence tidier.
_MIN_JSON_LINE_CHARACTERS = 48
_MAX_JSON_LINE_CHARACTERS = 2**16
# ANSI colour codes, including the forms in which syslog, JSON and careless copying leave them.
_COLOUR = re.compile(r"(?:\x1b|#033|\\u001[bB]|\\x1b|\\033|\^\[|[\u241b\ufffd])\[[0-9;?]{0,20}[A-Za-z]|\[[0-9;]{1,9}m")
_COLOUR_HINT = re.compile(r"\[[0-9;?]{0,20}[mKAJhl]")
_JSON_LINE = re.compile(
    rf'\n([^\n{{]{{0,200}}+)(\{{[ ]?"[^\n]{{{_MIN_JSON_LINE_CHARACTERS},{_MAX_JSON_LINE_CHARACTERS}}}+)'
)
_TEXT_KEYS = ("log", "message", "MESSAGE", "msg", "textPayload", "line", "error", "err", "exception", "exc_info")
_NESTED_KEYS = ("fields", "jsonPayload")
_LEVEL_KEYS = ("level", "levelname", "severity")
_TIME_KEYS = ("time", "timestamp", "asctime", "ts", "@timestamp")
_REPLACEMENTS = {
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
    **dict.fromkeys("\u00a0\u202f\u2007", " "),
    **dict.fromkeys("\u2010\u2011\u2212\u2013", "-"),
    **dict.fromkeys("\0\u200b\ufeff", ""),
    "\r\n": "\n",
    "\r": "\n",  # each state of a progress bar becomes a line
    "#012": "\n",
    "#015": "\n",
    "&gt;": ">",
    "&lt;": "<",
    "&quot;": '"',
    "&#39;": "'",
    "&#x27;": "'",
}
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_PREFIXES = re.compile(
    r"\n(?>(?:[ \t>]{0,40}+(?:"
    rf"\[?\d{{4}}[-/]\d\d[-/]\d\d[T ]{_TIME}(?:Z|[+-]\d\d:?\d\d)?"
    r"(?: [A-Z0-9 ]{3,20}(?=\]))?\]?(?: \|| std(?:out|err) [FP])?"
    r"|\([^\n]{1,80}? pid=\d{1,9}(?:, ip=[\d.]{7,15})?\)"  # vLLM's and Ray's processes
    rf"|(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d {_TIME} \[?[\w./]{{1,80}}:\d{{1,6}}\]"
    r"|\[rank\d{1,4}\]:|\[pod/[^\]\n]{1,200}\]|\[ *\d{1,9}\.\d{6}\]"
    rf"|[A-Z][a-z][a-z] [ \d]\d {_TIME} \S{{1,80}} [^\s:]{{1,80}}:"  # syslog and journalctl
    r"|[\w.-]{1,80}+ {1,40}+\|(?= |\n)"  # compose
    r")){1,8})"
)


def blocks(texts: Iterable[str]) -> Iterator[list[str]]:
    """Yield the log's cleaned lines in blocks of about half a megabyte. A line longer than that is split."""
    rest = ""
    for text in texts:
        rest += text
        while len(rest) >= BLOCK_CHARACTERS:
            end = max(rest.rfind("\n", 0, BLOCK_CHARACTERS), rest.rfind("\r", 0, BLOCK_CHARACTERS))
            end = end if end > BLOCK_CHARACTERS // 2 else BLOCK_CHARACTERS
            yield _clean(rest[:end])
            rest = rest[end:]
    yield _clean(rest)


def without_prefixes(text: str) -> str:
    """Return the text without the times, ranks, pod names and service names at the start of its lines."""
    return _PREFIXES.sub("\n", "\n" + text)[1:]


def plain_lines(line: str) -> list[str]:
    """Return one line without colour codes or JSON wrapping. It becomes several only if the JSON held line breaks."""
    line = line.replace("\r", " ").replace("\n", " ").replace("#012", " ").replace("#015", " ")
    return _split(_unwrapped(line))


def quote_line(text: str, position: int = 0) -> str:
    """Return a line masked, and shortened to the part around `position`, to show as evidence."""
    # Mask before cutting, because a secret is recognised by the text before it.
    start = max(0, position - 4000)
    cut_at = 0 if position < MAX_QUOTE_CHARACTERS / 2 else len(mask_log_text(text[start:position])) - 120
    masked = mask_log_text(text[start : position + 4000])[max(0, cut_at) :]
    words = " ".join("".join(c if c.isprintable() else " " for c in masked[: 2 * MAX_QUOTE_CHARACTERS]).split())
    return "... " * (cut_at > 0) + words[:MAX_QUOTE_CHARACTERS] + " ..." * (len(words) > MAX_QUOTE_CHARACTERS)


def _clean(text: str) -> list[str]:
    # Unescape a traceback that is inside a quoted message, as in Ray's status.
    return _split(_unwrapped(text).replace("\\n", "\n").replace('\\"', '"').replace("\\'", "'"))


def _unwrapped(text: str) -> str:
    text = _replace(text)
    for _ in range(2):  # Docker's JSON line can wrap an engine's JSON line
        if '{"' in text or '{ "' in text:
            text = _replace(_JSON_LINE.sub(_unwrap, "\n" + text))
    return text


def _split(text: str) -> list[str]:
    if _COLOUR_HINT.search(text):
        text = _COLOUR.sub("", text)
    return [line for line in text.split("\n") if line and not line.isspace()]


def _replace(text: str) -> str:
    for old, new in _REPLACEMENTS.items():
        text = text.replace(old, new)
    return text


def _unwrap(match: re.Match[str]) -> str:
    try:
        record = json.loads(match[2].rstrip(", "))
    except (ValueError, RecursionError):
        return match[0]
    for key in _NESTED_KEYS:
        if isinstance(record.get(key), dict):
            record |= record[key]
    texts = [text for key in _TEXT_KEYS if isinstance(text := record.get(key), str)]
    if not texts:
        return match[0]
    time = next((record[key] for key in _TIME_KEYS if isinstance(record.get(key), str)), "")
    level = next((record[key] for key in _LEVEL_KEYS if isinstance(record.get(key), str)), "")
    # Keep only these levels. A log collector's other levels only say whether the line came from stdout or stderr.
    head = f"{match[1]}{time[:40]} {level.upper() if level.lower() in ('warn', 'warning', 'debug') else ''}"
    return f"\n{head.strip()} {' '.join(texts)}".encode(errors="replace").decode()
