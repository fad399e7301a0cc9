"""Untrusted YAML or JSON as plain data, and ways to look into data of any shape."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from gpulse.diagnosis.launch import LaunchError
from gpulse.diagnosis.launch_files.parsed_launch import UNRESOLVED

DEEPEST = 40
_TOO_DEEP = f"the settings are nested more than {DEEPEST} deep"
LARGEST_EXPANDED = 500_000
_MOST_EVENTS = 200_000
_SIZE_OF_A_VARIABLE = 250  # an allowance for what each `$` may turn into
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {"": None, "~": None, "null": None, "true": True, "yes": True, "false": False, "no": False}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(?:\.[0-9]{1,17})?(?:e[-+]?[0-9]{1,2})?")


@dataclass(frozen=True)
class _Node:
    value: Any
    size: int  # with aliases expanded
    height: int = 0


def load_documents(text: str, most_characters: int = LARGEST_EXPANDED) -> list[Any]:
    """Built from the parser's events, so that tags construct nothing and aliases are measured before they are used."""
    anchors: dict[str | None, _Node] = {}
    open_nodes: list[tuple[Any, list[_Node]]] = [(None, [])]
    total = 0
    for count, event in enumerate(_events(text)):
        if count > _MOST_EVENTS:
            raise LaunchError(f"the YAML holds over {_MOST_EVENTS:,} names and values")
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event, []))
            _bound(total, most_characters, len(open_nodes))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            event, children = open_nodes.pop()
            node, total = _collection(event, children), total + 1
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) + _SIZE_OF_A_VARIABLE * event.value.count("$")
            node = _Node(event.value if event.style else _scalar(event.value), size)
            total += node.size
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise LaunchError(f"the YAML alias on line {_line(event)} refers to nothing above it")
            node = anchors[event.anchor]
            total += node.size
        else:
            continue
        _bound(total, most_characters, len(open_nodes) + node.height)
        anchors[event.anchor] = node
        open_nodes[-1][1].append(node)
    return [node.value for node in open_nodes[0][1] if node.value is not None]


def _events(text: str) -> Iterator[Any]:
    try:
        yield from yaml.parse(re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(2), text), _LOADER)
    except (yaml.YAMLError, ValueError) as error:
        if "nesting depth" in str(getattr(error, "problem", "")):  # it reads ahead, and has a limit of its own
            raise LaunchError(_TOO_DEEP) from None
        # The parser's own message quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise LaunchError(f"the YAML or JSON cannot be read{where}: check its indentation and quotes") from None


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _bound(size: int, most_characters: int, depth: int) -> None:
    if depth > DEEPEST:
        raise LaunchError(_TOO_DEEP)
    if size > most_characters:
        raise LaunchError(f"the YAML's aliases and variables expand to over {most_characters:,} characters")


def _scalar(text: str) -> Any:
    return json.loads(text) if _NUMBER.fullmatch(text) else _WORDS.get(text.lower(), text)


def _collection(start: Any, children: list[_Node]) -> _Node:
    values = [child.value for child in children]
    size, height = sum(child.size for child in children) + 1, max((child.height for child in children), default=0) + 1
    if isinstance(start, yaml.SequenceStartEvent):
        return _Node(values, size, height)
    if any(isinstance(key, dict | list) for key in values[::2]):
        raise LaunchError(f"line {_line(start)} looks like a template: render it first, as with `helm template`")
    own = dict(zip(map(as_text, values[::2]), values[1::2], strict=True))
    merged = {key: value for base in reversed(as_list(own.pop("<<", None))) for key, value in as_map(base).items()}
    return _Node(merged | own, size, height)


def as_text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)


def as_map(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def as_list(value: object) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def as_variables(value: object) -> dict[str, str]:
    """From a map, a list of `NAME=value`, or a list of names (or keys) and values."""
    if isinstance(value, Mapping):
        return {str(name): UNRESOLVED if text is None else as_text(text) for name, text in value.items()}
    variables = {}
    for entry in as_list(value):
        if isinstance(entry, Mapping):
            name = as_text(entry.get("name") or entry.get("key"))
            variables[name] = UNRESOLVED if "valueFrom" in entry else as_text(entry.get("value"))
        else:
            name, equals, text = as_text(entry).partition("=")
            variables[name] = text if equals else UNRESOLVED
    return variables


def maps_with(value: object, *keys: str) -> Iterator[Mapping[str, Any]]:
    """The outermost maps that have one of these keys, in the order written."""
    if isinstance(value, Mapping) and any(key in value for key in keys):
        yield value
    elif isinstance(value, Mapping | list):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from maps_with(child, *keys)
