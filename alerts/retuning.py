"""Changes one part of the stored alert settings, and leaves the rest as the user wrote it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ValidationError

from alerts.spec import AlertSettings
from alerts.tuning import RuleTuning
from alerts.tuning_check import check_rule_name, check_tuning
from alerts.windows import MaintenanceWindow
from core.errors import InputError, explain
from core.locks import exclusive

_NESTED = ("rules", "maintenance")
GENERAL = [name for name in AlertSettings.model_fields if name not in _NESTED]


def as_written(part: BaseModel) -> dict[str, Any]:
    """Without whatever only repeats a default."""
    return part.model_dump(mode="json", exclude_defaults=True)


def replace_settings(given: AlertSettings) -> None:
    """The general settings are replaced. Rules and windows are too, but only if they are given."""
    check_tuning(given)
    with _editing() as stored:
        for name in GENERAL:
            stored.pop(name, None)
        stored.update(given.model_dump(mode="json", exclude_unset=True))


def tune_rule(name: str, tuning: RuleTuning) -> None:
    check_tuning(AlertSettings(rules={name: tuning}))
    with _editing() as stored:
        rules = stored.get("rules", {}) | {name: as_written(tuning)}
        stored["rules"] = {rule: written for rule, written in rules.items() if written}


def window_named(name: str) -> MaintenanceWindow | None:
    return next((window for window in AlertSettings.load().maintenance if window.name == name), None)


def save_window(window: MaintenanceWindow) -> None:
    """It replaces one of the same name."""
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
            raise InputError(f"{problem['loc'][0]}: {explain(problem)}") from None
        settings.store()
