"""Builds CSV downloads. Text that a spreadsheet would run as a formula is escaped."""

import csv
from collections.abc import Iterable, Sequence
from datetime import datetime

from django.http import HttpResponse
from django.utils.http import content_disposition_header

Cell = str | float | datetime | None
_FORMULA_STARTS = ("=", "+", "-", "@")


def csv_response(name: str, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> HttpResponse:
    """Return the rows as the attachment `name`.csv. None becomes an empty cell."""
    response = HttpResponse(content_type="text/csv; charset=utf-8")
    response["Content-Disposition"] = content_disposition_header(True, f"{name}.csv") or "attachment"
    csv.writer(response).writerows([_format_cell(cell) for cell in row] for row in (header, *rows))
    return response


def _format_cell(cell: Cell) -> Cell:
    if isinstance(cell, datetime):
        return cell.isoformat(timespec="seconds")
    is_formula = isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r")))
    return f"'{cell}" if is_formula else cell
