"""Labels as an address gives them: `team=search,zone=eu-*`. A name alone stands for any value."""

import re
from typing import Annotated

from pydantic import AfterValidator

from core.names import Line

# A comma that no name follows is part of a value.
_SEPARATOR = re.compile(r",(?=[^,=]*=)")


def parse_labels(text: str) -> dict[str, str]:
    parts = [part.partition("=") for part in _SEPARATOR.split(text.strip(", ")) if part.strip()]
    if not all(name.strip() for name, _, _ in parts):
        raise ValueError("must be name=value, with commas between several")
    return {name.strip(): value.strip() if sign else "*" for name, sign, value in parts}


def _checked(text: str) -> str:
    parse_labels(text)
    return text


Labels = Annotated[Line, AfterValidator(_checked)]
