"""Measures YAML from the parser's events, with its aliases expanded, before anything is built from it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import yaml

DEEPEST = 20
MOST_PARTS = 500_000  # names, values, lists and maps
MOST_CHARACTERS = 32_000_000
TOO_DEEP = f"the file is nested too deeply: more than {DEEPEST} levels"


class Excess(NamedTuple):
    line: int
    problem: str


class _Extent(NamedTuple):
    parts: int
    characters: int


def excess_in(events: Iterable[Any]) -> Excess | None:
    """The depth that aliases add is left to whoever follows them."""
    anchors: dict[str | None, _Extent] = {}
    opened: list[tuple[str | None, _Extent]] = []
    parts = characters = 0
    for event in events:
        if isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = _Extent(1, len(event.value))
            parts, characters = parts + 1, characters + len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, _Extent(parts, characters)))
            parts += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchors[anchor] = _Extent(parts - before.parts, characters - before.characters)
        elif isinstance(event, yaml.AliasEvent):
            repeated = anchors.get(event.anchor, _Extent(1, 0))
            parts, characters = parts + repeated.parts, characters + repeated.characters
        if problem := _problem(len(opened), parts, characters):
            return Excess(event.start_mark.line + 1, problem)
    return None


def _problem(depth: int, parts: int, characters: int) -> str | None:
    if depth > DEEPEST:
        return TOO_DEEP
    if parts > MOST_PARTS:
        return f"the file holds over {MOST_PARTS:,} names and values, with its aliases expanded; apply it in parts"
    if characters > MOST_CHARACTERS:
        return f"the file holds over {MOST_CHARACTERS:,} characters, with its aliases expanded; apply it in parts"
    return None
