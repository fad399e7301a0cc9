"""Gives typed access to one object of a config.json, where the same key has different names in different models."""

from collections.abc import Mapping
from typing import Any

from gpulse.diagnosis.memory.shape import ShapeError

_MAX_VALUE = 2**40


class ConfigFields:
    """One object of a config.json. Each method takes the alternative names of a key."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def has(self, *names: str) -> bool:
        return any(self.values.get(name) not in (None, False, [], {}) for name in names)

    def size(self, *names: str) -> int:
        """Return the first of these keys that is set, or 0.

        For a list with a size for each layer, return the largest.
        """
        for name in names:
            value = self.values.get(name)
            if isinstance(value, list) and value and all(isinstance(item, int) for item in value):
                value = max(value)
            if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 15:
                value = int(value)
            if value is None or isinstance(value, bool) or value in (0, -1):
                continue
            if not isinstance(value, int | float) or not 0 < value < _MAX_VALUE or value != int(value):
                raise ShapeError(f"{name} is {str(value)[:30]}, but must be a positive whole number")
            return int(value)
        return 0

    def text(self, *names: str) -> str:
        return next((value[:100] for name in names if isinstance(value := self.values.get(name), str)), "")

    def items(self, *names: str) -> list[Any]:
        return next((value for name in names if isinstance(value := self.values.get(name), list)), [])

    def part(self, *names: str) -> "ConfigFields":
        return ConfigFields(next((value for name in names if isinstance(value := self.values.get(name), dict)), {}))
