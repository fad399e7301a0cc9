"""Loads untrusted YAML within limits on its depth and size.

Aliases can make a small file expand without bound, so each alias counts as a copy of what it refers to. The limits
are checked while the file is parsed. Tags never construct anything.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from gpulse.common.errors import InputError

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml's parser is ten times as fast
_RESOLVER: Any = yaml.resolver.Resolver()
_KEYWORDS = {"": None, "~": None, "null": None, "true": True, "yes": True, "false": False, "no": False}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(?:\.[0-9]{1,17})?(?:e[-+]?[0-9]{1,2})?")
_INDENT = re.compile(r"(?m)^[ \t]+")


@dataclass(frozen=True)
class YamlLimits:
    """The limits on all the documents of one file together, with their aliases expanded."""

    max_depth: int
    max_nodes: int  # keys, values, lists and maps
    max_characters: int
    # Extra characters to count for each `$`, if the caller will expand variables afterwards.
    characters_per_variable: int = 0


class YamlError(InputError):
    """The YAML cannot be loaded. The message never quotes the file, which may hold secrets."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")
        self.line = line
        self.problem = problem


class YamlTooLarge(YamlError):
    """The YAML has too many nodes or characters."""


class YamlSyntaxError(YamlError):
    """The text is not YAML. `parser_error` is for callers that give better hints; its text may quote the file."""

    def __init__(self, parser_error: yaml.MarkedYAMLError) -> None:
        mark = parser_error.problem_mark
        where = f" at column {mark.column + 1}" if mark else ""
        problem = f"the YAML or JSON cannot be read{where}; check its indentation and quotes"
        super().__init__(mark.line + 1 if mark else 1, problem)
        self.parser_error = parser_error


class _MeasuredNode(NamedTuple):
    """A node and its size with aliases expanded."""

    node: yaml.Node
    nodes: int
    characters: int
    depth: int


def load_documents(text: str, limits: YamlLimits) -> list[Any]:
    """Return each non-empty document as dicts, lists and scalars. Tabs are accepted as indentation.

    Keys are strings. An unquoted value is a number only if JSON would write it so, which keeps `0123` and `1:30` text.
    """
    text = _INDENT.sub(lambda indent: indent[0].expandtabs(2), text)
    return [document for root in compose_documents(text, limits) if (document := _to_data(root)) is not None]


def compose_documents(text: str, limits: YamlLimits) -> list[yaml.Node]:
    """Return each document's root node, for callers that need line numbers or give scalars their own meaning."""
    anchors: dict[str | None, _MeasuredNode] = {}
    roots: list[_MeasuredNode] = []
    unclosed: list[tuple[Any, list[_MeasuredNode]]] = []  # the start event and the children of each open collection
    nodes = characters = 0
    for event in _parse(text, limits):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event, []))
            _check_limits(limits, event, len(unclosed), nodes, characters)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            event, children = unclosed.pop()
            measured = _collection(event, children)
            nodes += 1
        elif isinstance(event, yaml.NodeEvent):
            if isinstance(event, yaml.ScalarEvent):
                measured = _scalar(event, limits)
            elif event.anchor in anchors:
                measured = anchors[event.anchor]
            elif any(start.anchor == event.anchor for start, _ in unclosed):  # the alias is inside its own anchor
                raise _too_deep(_line(event), limits)
            else:
                problem = "this alias refers to no anchor above it; quote a value that starts with *"
                raise YamlError(_line(event), problem)
            nodes += measured.nodes
            characters += measured.characters
        else:
            continue
        _check_limits(limits, event, len(unclosed) + measured.depth, nodes, characters)
        anchors[event.anchor] = measured
        (unclosed[-1][1] if unclosed else roots).append(measured)
    return [root.node for root in roots]


def _parse(text: str, limits: YamlLimits) -> Iterator[Any]:
    line = 1
    try:
        for event in yaml.parse(text, _LOADER):
            line = _line(event)
            yield event
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # the parser reads ahead, and has a depth limit of its own
            raise _too_deep(line, limits) from None
        raise YamlSyntaxError(error) from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise YamlError(line, "the YAML or JSON cannot be read: an invalid character or \\U escape follows") from None


def _scalar(event: Any, limits: YamlLimits) -> _MeasuredNode:
    tag = _tag(event, yaml.ScalarNode, event.value)
    node = yaml.ScalarNode(tag, event.value, event.start_mark, style=event.style)
    return _MeasuredNode(node, 1, len(event.value) + limits.characters_per_variable * event.value.count("$"), 0)


def _collection(start: Any, children: list[_MeasuredNode]) -> _MeasuredNode:
    items: list[Any] = [child.node for child in children]
    kind: type[yaml.CollectionNode] = yaml.SequenceNode
    if isinstance(start, yaml.MappingStartEvent):
        kind, items = yaml.MappingNode, list(zip(items[::2], items[1::2], strict=True))
    return _MeasuredNode(
        kind(_tag(start, kind, None), items, start.start_mark, flow_style=start.flow_style),
        nodes=1 + sum(child.nodes for child in children),
        characters=sum(child.characters for child in children),
        depth=1 + max((child.depth for child in children), default=0),
    )


def _tag(event: Any, kind: type[yaml.Node], value: str | None) -> str:
    """Return the tag that the file gives, or else the one that YAML infers."""
    tag: str = _RESOLVER.resolve(kind, value, event.implicit) if event.tag in (None, "!") else event.tag
    return tag


def _check_limits(limits: YamlLimits, event: Any, depth: int, nodes: int, characters: int) -> None:
    if depth > limits.max_depth:
        raise _too_deep(_line(event), limits)
    if nodes > limits.max_nodes:
        excess = f"{limits.max_nodes:,} names and values"
    elif characters > limits.max_characters:
        excess = f"{limits.max_characters:,} characters"
    else:
        return
    expanded = "aliases and variables" if limits.characters_per_variable else "aliases"
    raise YamlTooLarge(_line(event), f"the YAML holds over {excess}, with its {expanded} expanded")


def _too_deep(line: int, limits: YamlLimits) -> YamlError:
    return YamlError(line, f"the YAML is nested more than {limits.max_depth} deep")


def _line(event_or_node: Any) -> int:
    return int(event_or_node.start_mark.line) + 1


def _to_data(node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode):
        if node.style:
            return node.value
        return (
            json.loads(node.value) if _NUMBER.fullmatch(node.value) else _KEYWORDS.get(node.value.lower(), node.value)
        )
    if isinstance(node, yaml.SequenceNode):
        return [_to_data(item) for item in node.value]
    mapping = {_to_key(key): _to_data(value) for key, value in node.value}
    bases = mapping.pop("<<", [])
    for base in bases if isinstance(bases, list) else [bases]:
        if isinstance(base, dict):
            mapping = base | mapping
    return mapping


def _to_key(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):  # `{{ .Values.name }}` parses as a map whose key is a map
        raise YamlError(_line(node), "this looks like a template; render it first, as with `helm template`")
    key = _to_data(node)
    return "" if key is None else key if isinstance(key, str) else json.dumps(key)
