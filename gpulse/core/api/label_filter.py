"""Filters by labels given in a query string, as in `team=search,zone=eu-*`. A name alone matches any value."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from gpulse.common.names import TextLine

# A comma separates two labels only if `name=` follows. Any other comma is part of a value.
_SEPARATOR = re.compile(r",(?=[^,=]*=)")


def parse_labels(text: str) -> dict[str, str]:
    parts = [part.partition("=") for part in _SEPARATOR.split(text.strip(", ")) if part.strip()]
    if not all(name.strip() for name, _, _ in parts):
        raise ValueError("must be name=value, with commas between several")
    return {name.strip(): value.strip() if sign else "*" for name, sign, value in parts}


def has_labels(labels: Mapping[str, str], patterns: Mapping[str, str]) -> bool:
    return all(matches_pattern(pattern, labels.get(name)) for name, pattern in patterns.items())


def matches_pattern(pattern: str, value: str | None) -> bool:
    """Return whether the value matches the pattern, in which `*` is the only wildcard."""
    return value is not None and fnmatchcase(value, pattern.replace("[", "[[]").replace("?", "[?]"))


def _validate(text: str) -> str:
    parse_labels(text)
    return text


LabelFilter = Annotated[TextLine, AfterValidator(_validate)]


class LabelQuery(BaseModel):
    label: LabelFilter | None = Field(None, description="Such as `team=search,zone=eu-*`")

    def fits(self, labels: Mapping[str, str]) -> bool:
        return has_labels(labels, self._patterns)

    @cached_property
    def _patterns(self) -> dict[str, str]:
        return parse_labels(self.label or "")
