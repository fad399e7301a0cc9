"""Checks a user's rule overrides against the rules that exist, and changes one part of the stored alert settings."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ValidationError

from gpulse.alerts.matchers import MaintenanceWindow
from gpulse.alerts.rule_overrides import RuleOverrides
from gpulse.alerts.rules import RULES
from gpulse.alerts.rules.base import thresholds_of
from gpulse.alerts.settings import AlertSettings
from gpulse.alerts.watchdog import notices
from gpulse.common.errors import InputError, describe_validation_error
from gpulse.core.db.locks import exclusive


class RuleOverrideError(InputError):
    def __init__(self, place: tuple[str | int, ...], problem: str) -> None:
        super().__init__(problem)
        self.place = place  # the path to the mistake within the `alerts` section


def check_overrides(settings: AlertSettings) -> None:
    rules = {rule.name: rule for rule in RULES}
    for index, window in enumerate(settings.maintenance):
        check_rule_name(window.rule, ("maintenance", index))
    for name, tuning in settings.rules.items():
        if name not in rules:
            raise RuleOverrideError(("rules", name), f"there is no rule called {name}; {_hint(name, rules)}")
        known = thresholds_of(rules[name])
        for part in (tuning, *tuning.overrides):
            for key, value in part.thresholds.items():
                if key not in known:
                    hint = _hint(key, [*known, "enabled", "severity", "pending", "overrides"])
                    raise RuleOverrideError(("rules", name, key), f"{name} has no setting called {key}; {hint}")
                if not known[key].least <= value <= known[key].most:
                    bounds = f"from {known[key].least:g} to {known[key].most:g}"
                    raise RuleOverrideError(("rules", name, key), f"{key} of {name} is {value:g}, but must be {bounds}")


def check_rule_name(name: str | None, place: tuple[str | int, ...] = ()) -> None:
    names = [*(rule.name for rule in RULES), notices.RULE]
    if name and "*" not in name and name not in names:
        raise RuleOverrideError(place, f"there is no rule called {name}; {_hint(name, names)}")


def _hint(name: str, known: Collection[str]) -> str:
    guesses = difflib.get_close_matches(name.lower(), list(known), 1)
    return f"did you mean {guesses[0]}?" if guesses else f"known here: {', '.join(known)}"


_NESTED = ("rules", "maintenance")
GENERAL = [name for name in AlertSettings.model_fields if name not in _NESTED]


def as_written(part: BaseModel) -> dict[str, Any]:
    """Return the settings as a user would write them, leaving out default values."""
    return part.model_dump(mode="json", exclude_defaults=True)


def replace_settings(given: AlertSettings) -> None:
    """Replace the general alert settings. Rule overrides and maintenance windows are replaced only if given."""
    check_overrides(given)
    with _editing() as stored:
        for name in GENERAL:
            stored.pop(name, None)
        stored.update(given.model_dump(mode="json", exclude_unset=True))


def tune_rule(name: str, tuning: RuleOverrides) -> None:
    check_overrides(AlertSettings(rules={name: tuning}))
    with _editing() as stored:
        rules = stored.get("rules", {}) | {name: as_written(tuning)}
        stored["rules"] = {rule: written for rule, written in rules.items() if written}


def window_named(name: str) -> MaintenanceWindow | None:
    return next((window for window in AlertSettings.load().maintenance if window.name == name), None)


def save_window(window: MaintenanceWindow) -> None:
    """Store a maintenance window, replacing any with the same name."""
    check_rule_name(window.rule)
    with _editing() as stored:
        stored["maintenance"] = [*_other_windows(stored, window.name), as_written(window)]


def remove_window(name: str) -> bool:
    with _editing() as stored:
        before, stored["maintenance"] = stored.get("maintenance", []), _other_windows(stored, name)
        return len(stored["maintenance"]) < len(before)


def _other_windows(stored: dict[str, Any], name: str) -> list[dict[str, Any]]:
    return [window for window in stored.get("maintenance", []) if window["name"] != name]


@contextmanager
def _editing() -> Iterator[dict[str, Any]]:
    with exclusive("alert-settings", wait=True):
        stored = AlertSettings.load().model_dump(mode="json", exclude_unset=True)
        yield stored
        try:
            settings = AlertSettings.model_validate({name: v for name, v in stored.items() if v not in ({}, [])})
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{problem['loc'][0]}: {describe_validation_error(problem)}") from None
        settings.store()
