"""Exports the items of an API list as CSV, with the JSON field names as columns."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from django.http import HttpResponse

from gpulse.core.api.csv_response import Cell, csv_response


def records_csv(name: str, fields: Sequence[str], records: Iterable[object]) -> HttpResponse:
    return csv_response(name, fields, ([_cell(getattr(record, field)) for field in fields] for record in records))


def fields_of(kind: type[Any], without: Sequence[str] = ()) -> list[str]:
    """Return the field names of a pydantic model or dataclass."""
    return [name for name in kind.__pydantic_fields__ if name not in without]


def _cell(value: object) -> Cell:
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or isinstance(value, int | float | datetime):
        return value
    if isinstance(value, list):
        return "; ".join(map(str, value))
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str) if value else None
    return str(value)
