"""Escapes text from logs and users for Markdown, so that it cannot form a link, mention, HTML tag, heading or fence."""

import re
from collections.abc import Iterable

# Some renderers link a URL or a mention despite a backslash, so those go into a code span.
_AS_CODE = re.compile(r"`([^`]+)`|(?<![^\s`])[^\s`]*(?://|www\.|@)(?:[^\s`]*[^\s`.,;:])?", re.IGNORECASE)
_MARKUP = re.compile(r"[\\`*\[\]<>&~|$#]|(?<![^\W_])_|_(?![^\W_])")
_LIST_OR_RULE = re.compile(r"^(\d*)([-+=.):])(?=[\s=-]|$)")
_MAX_LENGTH = 8000


def text(value: object) -> str:
    """Return the text as one escaped line. Spans in backticks stay as code."""
    line, parts, position = " ".join(_printable(str(value)[:_MAX_LENGTH]).split()), [], 0
    for match in _AS_CODE.finditer(line):
        # Markdown would read two adjacent code spans as one span with a longer fence.
        parts += [_escaped(line[position : match.start()]) or " ", _code(match[1] or match[0])]
        position = match.end()
    return _LIST_OR_RULE.sub(r"\1\\\2", "".join([*parts, _escaped(line[position:])]).strip())


def cell(value: object) -> str:
    return text(str(value).replace("|", "¦"))


def bullets(values: Iterable[object]) -> str:
    return "\n".join(f"- {text(value)}" for value in values)


def block(lines: Iterable[str]) -> str:
    content = "\n".join(_printable(part) for line in lines for part in line.splitlines() or [""])
    fence = _fence(content, 3)
    return f"{fence}text\n{content}\n{fence}"


def _printable(line: str) -> str:
    return "".join(character if character.isprintable() else " " for character in line)


def _escaped(plain: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", plain)


def _code(content: str) -> str:
    fence = _fence(content, 1)
    return f"{fence} {content} {fence}" if "`" in content else f"{fence}{content}{fence}"


def _fence(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])
