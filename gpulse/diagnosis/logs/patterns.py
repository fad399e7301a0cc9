"""Compiles and matches the pattern notation in which the catalogue writes log messages.

    Free memory on device ... ({free_gib}/{total_gib} GiB) on startup is <less|lower> than

`...` is up to 160 characters of anything, `<a|b>` is either, and `{name}` is a number. `{name:int}` is a whole number,
`{name:size}` a number with a unit, read as GiB, `{name:word}` an identifier and `{name:version}` numbers and dots.
Case, quotes and white space do not matter, so a message is found however it was wrapped. Patterns run on RE2, whose
time is linear in the text whatever the pattern.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import re2

Values = dict[str, float | str]
Match = tuple[int, int, Values]  # the start, the end, and the captured fields

_TOKEN = re.compile(r"(\.\.\.|\{\w+(?::\w+)?\}|<[^<>]*\|[^<>]*>)")
_NUMBER = r"-?\d{1,15}(?:\.\d{1,9})?"
_KINDS = {
    "": _NUMBER,
    "int": r"-?\d{1,15}",
    "size": rf"{_NUMBER}(?:[KMGT]i?B|bytes)",
    "word": r"[\w.+/-]{1,100}",
    "version": r"\d{1,4}(?:\.\d{1,4}){1,2}",
}
_POWERS = {"B": -3, "K": -2, "M": -1, "G": 0, "T": 1}
_SAME_QUOTES = bytes.maketrans(b'"`', b"''")
_SPACES = b" \t\v\f\\"


class MatchedSpan(NamedTuple):
    """A span that a pattern matched, in text that `squeeze` has normalised."""

    start: int
    end: int
    is_name: bool = False  # a `word` field, which can match too much because `squeeze` removes the spaces


def squeeze(text: str) -> bytes:
    """Return the text as patterns see it: ASCII only, without spaces or backslashes, and with one kind of quote.

    Line breaks are kept, for the caller to handle.
    """
    return text.encode("ascii", "ignore").translate(_SAME_QUOTES, _SPACES)


def unsqueezed_positions(text: str) -> list[int]:
    """Return the index in `text` of each byte of `squeeze(text)`."""
    return [index for index, character in enumerate(text) if character.isascii() and ord(character) not in _SPACES]


def _options() -> Any:
    options = re2.Options()
    options.case_sensitive, options.log_errors = False, False
    options.encoding = re2.Options.Encoding.LATIN1
    return options


def _literal(text: str) -> str:
    return "'?".join(re.escape(part) for part in squeeze(text).decode().split("'"))


class LogPattern:
    """One message in the pattern notation, compiled on first use."""

    def __init__(self, notation: str) -> None:
        self.notation = notation
        self._tokens = _TOKEN.split(notation)
        self._fields = [token[1:-1].partition(":")[::2] for token in self._tokens[1::2] if token.startswith("{")]
        self.ends_in_a_field = notation.endswith("}")
        literals = [part for text in self._tokens[::2] for part in squeeze(text).lower().split(b"'")]
        self.anchor = max(literals, key=len)  # a text without this cannot match

    @cached_property
    def _regex(self) -> Any:
        return self._compile(gap=".{0,160}?", figure="({})")

    @cached_property
    def _regex_of_open_parts(self) -> Any:
        return self._compile(gap="(.{0,160}?)", figure="(?:{})")

    def _compile(self, gap: str, figure: str) -> Any:
        parts = []
        for position, token in enumerate(self._tokens):
            if position % 2 == 0:
                parts.append(_literal(token))
            elif token == "...":
                parts.append(gap)
            elif token.startswith("<"):
                parts.append(f"(?:{'|'.join(map(_literal, token[1:-1].split('|')))})")
            else:
                kind = token[1:-1].partition(":")[2]
                parts.append(("({})" if kind == "word" else figure).format(_KINDS[kind]))
        return re2.compile("".join(parts).encode(), _options())

    def search(self, text: bytes, start: int = 0, end: int | None = None) -> Match | None:
        """Return the first match in the output of `squeeze`, with its fields' values.

        A field named `_` is discarded.
        """
        match = self._regex.search(text, start, end)
        if match is None:
            return None
        pairs = zip(self._fields, match.groups(), strict=True)
        values = {name: _read(kind, value.decode()) for (name, kind), value in pairs if name != "_"}
        return match.start(), match.end(), values

    def pieces(self, text: bytes, line_starts: Sequence[int]) -> Iterator[MatchedSpan]:
        """Yield the spans of every match in the output of `squeeze`, without the parts that `...` matched.

        A field at the end of the pattern does not extend into the next line.
        """
        position, kinds = 0, [token for token in self._tokens[1::2] if token == "..." or token.endswith(":word}")]
        while match := self._regex_of_open_parts.search(text, position):
            line_start = line_starts[bisect_left(line_starts, match.end()) - 1]
            if self.ends_in_a_field and line_start > match.start():
                match = self._regex_of_open_parts.search(text, match.start(), line_start) or match
            start = match.start()
            for group, kind in enumerate(kinds, 1):
                yield MatchedSpan(start, match.start(group))
                if kind != "...":
                    yield MatchedSpan(match.start(group), match.end(group), is_name=True)
                start = match.end(group)
            yield MatchedSpan(start, match.end())
            position = match.start() + 1  # a `word` field may have overrun into the next match


pattern = cache(LogPattern)


def _read(kind: str, text: str) -> float | str:
    if kind == "size":
        number = text.rstrip("KMGTiIBbytesYESkmg")
        return round(float(number) * 1024.0 ** _POWERS[text[len(number)].upper()], 4)
    return text if kind in ("word", "version") else int(text) if kind == "int" else float(text)


class PatternSet:
    """Finds in one pass which of many patterns could match a text, by searching for a literal part of each."""

    def __init__(self, patterns: Sequence[LogPattern]) -> None:
        self._patterns = patterns
        self._anchors = re2.Set.SearchSet(_options())
        for member in patterns:
            self._anchors.Add(re2.escape(member.anchor))
        self._anchors.Compile()

    def candidates(self, text: bytes) -> Iterator[tuple[int, LogPattern]]:
        return ((index, self._patterns[index]) for index in sorted(self._anchors.Match(text) or ()))
