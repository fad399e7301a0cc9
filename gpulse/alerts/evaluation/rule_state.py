"""Stores what a rule must remember between passes, such as a counter's last value or a latency baseline."""

from collections.abc import Iterable
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from gpulse.alerts.models import RuleState

StateModel = TypeVar("StateModel", bound=BaseModel)


class RuleStateStore:
    """The rules' stored state for one pass. Rules read and change it without queries.

    State that a rule does not ask for during a pass is deleted afterwards.
    """

    def __init__(self, rows: Iterable[RuleState] = ()) -> None:
        self._rows = {(row.rule, row.subject): row for row in rows}
        self._asked: dict[tuple[str, str], BaseModel] = {}

    def recall(self, rule: str, subject: str, kind: type[StateModel]) -> StateModel:
        """Return a rule's state for a subject, to be changed in place.

        Every field of `kind` needs a default. Each change costs a database write, so change it seldom.
        """
        if not isinstance(kept := self._asked.get((rule, subject)), kind):
            row = self._rows.get((rule, subject))
            try:
                kept = kind.model_validate_json(row.value_json if row else "{}")
            except ValidationError:
                kept = kind()
            self._asked[rule, subject] = kept
        return kept

    def store(self, rules: set[str]) -> None:
        """Write the changed state of `rules`, which are the rules that finished without an error."""
        for (rule, subject), kept in self._asked.items():
            row, value = self._rows.get((rule, subject)), kept.model_dump_json(exclude_defaults=True)
            if rule in rules and value != (row.value_json if row else "{}"):
                row = row or RuleState(rule=rule, subject=subject)
                row.value_json = value
                row.save()
        if gone := [row.pk for key, row in self._rows.items() if key[0] in rules and key not in self._asked]:
            RuleState.objects.filter(pk__in=gone).delete()
