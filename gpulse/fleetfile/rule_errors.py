"""Explains mistakes under `alerts.rules`, where the schema treats any unknown key as a threshold."""

import difflib

from pydantic_core import ErrorDetails

from gpulse.alerts.rule_overrides import LabelOverride, RuleOverrides
from gpulse.alerts.rules import RULES
from gpulse.alerts.rules.base import thresholds_of
from gpulse.fleetfile.yaml_reader import KeyPath, YamlDocument

_RULES = ("alerts", "rules")


def line_of(document: YamlDocument, place: KeyPath) -> int:
    """Return the line of the value at `place`.

    A threshold may be written alone, under `thresholds`, or in an override.
    """
    if place[:2] != _RULES or len(place) < 4 or place in document.lines:
        return document.line_of(place)
    parent = tuple(part for part in place[:-1] if part != "thresholds")
    lines = [line for path, line in document.lines.items() if path[: len(parent)] == parent and path[-1] == place[-1]]
    return document.lines.get((*parent, place[-1])) or min(lines, default=document.line_of(place))


def unknown_setting(problem: ErrorDetails) -> str | None:
    """Return a message with a suggestion if the error is an unknown key under a rule, or else None."""
    place = problem["loc"]
    if place[:2] != _RULES or len(place) < 5 or place[-2] != "thresholds":
        return None
    thresholds = [name for rule in RULES if rule.name == place[2] for name in thresholds_of(rule)]
    if place[-1] in thresholds:
        return None
    name = " ".join(str(place[-1]).split())[:60]
    known = [*thresholds, *(LabelOverride if place[3] == "overrides" else RuleOverrides).model_fields]
    guesses = difflib.get_close_matches(name.lower(), known, 1)
    hint = f"did you mean {guesses[0]}?" if guesses else f"known here: {', '.join(known)}"
    return f"{name} is not a known setting; {hint}"
