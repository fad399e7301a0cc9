"""Writes YAML that `yaml_reader` reads back unchanged."""

import re
import sys
from collections.abc import Mapping

import yaml

_TEXT = "tag:yaml.org,2002:str"
# `yaml_reader` removes or replaces these characters as word-processor artefacts, so they are written as escapes.
_NORMALISED_ON_READ = re.compile("[\u00a0\u2007\u202f\u200b]")
_CURLY_QUOTES = ("\u201c", "\u2018")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    if text.startswith("-----BEGIN CERTIFICATE") and text.isascii():
        return yaml.ScalarNode(_TEXT, text, style="|")
    is_plain = text.isprintable() and not text.startswith(_CURLY_QUOTES)
    return yaml.ScalarNode(_TEXT, text, style=None if is_plain else '"')


_Dumper.add_representer(str, _text)


def write_document(value: Mapping[str, object]) -> str:
    text = yaml.dump(_escaped(value), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize)
    return _NORMALISED_ON_READ.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def comment(text: str) -> str:
    """Return the text as a one-line YAML comment, with unprintable characters escaped."""
    shown = "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode() for character in text
    )
    return f"# {shown}".rstrip() + "\n"


def _escaped(value: object) -> object:
    """Escape `${` in values, and drop None. Keys need no escaping, since variables are expanded only in values."""
    if isinstance(value, Mapping):
        return {name: _escaped(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", "$${") if isinstance(value, str) else value
