"""Checks a user's tuning against the rules that there are. Stored tuning is not checked again, so it always loads."""

import difflib
from collections.abc import Collection

from alerts.rules import RULES
from alerts.rules.base import thresholds_of
from alerts.spec import AlertSettings
from alerts.watchdog import notices
from core.errors import InputError


class TuningError(InputError):
    def __init__(self, place: tuple[str | int, ...], problem: str) -> None:
        super().__init__(problem)
        self.place = place  # within the `alerts` section


def check_tuning(settings: AlertSettings) -> None:
    rules = {rule.name: rule for rule in RULES}
    for index, window in enumerate(settings.maintenance):
        check_rule_name(window.rule, ("maintenance", index))
    for name, tuning in settings.rules.items():
        if name not in rules:
            raise TuningError(("rules", name), f"there is no rule called {name}; {_hint(name, rules)}")
        known = thresholds_of(rules[name])
        for part in (tuning, *tuning.overrides):
            for key, value in part.thresholds.items():
                if key not in known:
                    hint = _hint(key, [*known, "enabled", "severity", "pending", "overrides"])
                    raise TuningError(("rules", name, key), f"{name} has no setting called {key}; {hint}")
                if not known[key].least <= value <= known[key].most:
                    bounds = f"from {known[key].least:g} to {known[key].most:g}"
                    raise TuningError(("rules", name, key), f"{key} of {name} is {value:g}, but must be {bounds}")


def check_rule_name(name: str | None, place: tuple[str | int, ...] = ()) -> None:
    names = [*(rule.name for rule in RULES), notices.RULE]
    if name and "*" not in name and name not in names:
        raise TuningError(place, f"there is no rule called {name}; {_hint(name, names)}")


def _hint(name: str, known: Collection[str]) -> str:
    guesses = difflib.get_close_matches(name.lower(), list(known), 1)
    return f"did you mean {guesses[0]}?" if guesses else f"known here: {', '.join(known)}"
