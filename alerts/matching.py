"""Which incidents a silence, a maintenance window, a route or an override is about."""

from typing import Annotated, Protocol

from pydantic import Field

from core.label_filter import fits
from core.label_filter import has_labels as has_labels
from core.names import Line
from core.stored_settings import Strict

Labels = Annotated[dict[Line, Line], Field(max_length=50)]


class Matchable(Protocol):
    rule: str
    endpoint: str | None
    node: str | None
    labels: dict[str, str]


class Matcher(Strict):
    """All that is given must hold, so an empty one matches everything. `*` stands for any text."""

    rule: Line | None = None
    endpoint: Line | None = None
    node: Line | None = None
    labels: Labels = {}

    def matches(self, incident: Matchable) -> bool:
        named = ((self.rule, incident.rule), (self.endpoint, incident.endpoint), (self.node, incident.node))
        return all(fits(wish, value) for wish, value in named if wish) and has_labels(incident.labels, self.labels)

    def describe(self) -> str:
        named = [f"{name} {value}" for name in ("rule", "endpoint", "node") if (value := getattr(self, name))]
        return ", ".join([*named, *(f"{name}={value}" for name, value in self.labels.items())]) or "everything"
