"""What a rule remembers between passes, such as a counter's last value or a baseline. It is kept in the database."""

from collections.abc import Iterable
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from gpulse.alerts.models import RuleState

Kept = TypeVar("Kept", bound=BaseModel)


class Memory:
    """A rule reads and changes it with no query. What it no longer asks for in a pass is forgotten."""

    def __init__(self, rows: Iterable[RuleState] = ()) -> None:
        self._rows = {(row.rule, row.subject): row for row in rows}
        self._asked: dict[tuple[str, str], BaseModel] = {}

    def recall(self, rule: str, subject: str, kind: type[Kept]) -> Kept:
        """Every field of `kind` needs a default. Change it in place, and seldom: each change is a write."""
        if not isinstance(kept := self._asked.get((rule, subject)), kind):
            row = self._rows.get((rule, subject))
            try:
                kept = kind.model_validate_json(row.value_json if row else "{}")
            except ValidationError:
                kept = kind()
            self._asked[rule, subject] = kept
        return kept

    def store(self, rules: set[str]) -> None:
        """`rules` are those that ran to their end."""
        for (rule, subject), kept in self._asked.items():
            row, value = self._rows.get((rule, subject)), kept.model_dump_json(exclude_defaults=True)
            if rule in rules and value != (row.value_json if row else "{}"):
                row = row or RuleState(rule=rule, subject=subject)
                row.value_json = value
                row.save()
        if gone := [row.pk for key, row in self._rows.items() if key[0] in rules and key not in self._asked]:
            RuleState.objects.filter(pk__in=gone).delete()
