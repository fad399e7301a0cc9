"""Converts column values to and from the JSON in a backup, identically for any database. This is a stored format."""

import base64
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from django.db import connections, models

_MICROSECOND = timedelta(microseconds=1)
Convert = Callable[[Any], Any]
# Each field type's conversions to the file and from it. Text, numbers, booleans and JSON need none.
_CONVERTERS: dict[str, tuple[Convert, Convert]] = {
    "BinaryField": (lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "DateTimeField": (datetime.isoformat, datetime.fromisoformat),
    "DateField": (date.isoformat, date.fromisoformat),
    "TimeField": (time.isoformat, time.fromisoformat),
    "DurationField": (lambda span: span // _MICROSECOND, lambda count: count * _MICROSECOND),
    "DecimalField": (str, Decimal),
    "UUIDField": (str, UUID),
}
# The field types whose values the database takes just as the file has them.
_PLAIN_TYPES = {"BigAutoField": int, "BigIntegerField": int, "IntegerField": int, "CharField": str, "TextField": str}


class Column:
    def __init__(self, field: "models.Field[Any, Any]") -> None:
        self.field, self.name = field, str(field.column)
        kind = (field.target_field if isinstance(field, models.ForeignKey) else field).get_internal_type()
        self._plain_type = _PLAIN_TYPES.get(kind)
        self._converters, self._database = _CONVERTERS.get(kind), connections["default"]

    def to_file(self, value: Any) -> Any:
        return self._converters[0](value) if self._converters and value is not None else value

    def to_database(self, value: Any) -> Any:
        if type(value) is self._plain_type:
            return value
        if value is None and isinstance(self.field, models.JSONField) and not self.field.null:
            return self._database.ops.adapt_json_value(None, None)  # JSON null, which Django would store as SQL NULL
        value = self._converters[1](value) if self._converters and value is not None else value
        return self.field.get_db_prep_save(value, self._database)


def columns_of(model: type[models.Model]) -> list[Column]:
    return [Column(field) for field in model._meta.local_concrete_fields if not getattr(field, "generated", False)]
