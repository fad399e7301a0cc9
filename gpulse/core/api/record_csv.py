"""Exports the items of an API list as CSV, with the JSON field names as columns."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from types import NoneType
from typing import Any

from django.http import HttpResponse

from gpulse.core.api.csv_response import Cell, csv_response

_PLAIN_TYPES = (int, float, NoneType, datetime)
_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


def records_csv(name: str, fields: Sequence[str], records: Iterable[object]) -> HttpResponse:
    return csv_response(name, fields, ([_cell(getattr(record, field)) for field in fields] for record in records))


def fields_of(kind: type[Any], without: Sequence[str] = ()) -> list[str]:
    """Return the field names of a pydantic model or dataclass."""
    return [name for name in kind.__pydantic_fields__ if name not in without]


def _cell(value: object) -> Cell:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, _PLAIN_TYPES):
        return value
    if isinstance(value, list):
        return "; ".join(map(str, value))
    if isinstance(value, dict):
        return _to_json(value) if value else None
    return str(value)
