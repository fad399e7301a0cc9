"""Builds CSV downloads. Text that a spreadsheet would run as a formula is escaped."""

import csv
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import chain

from django.http import HttpResponse
from django.utils.http import content_disposition_header

Cell = str | float | datetime | None
_FORMULA_START = re.compile(r"[\t\r]|\s*[-+=@]")


def csv_response(name: str, header: Sequence[str], rows: Iterable[Iterable[Cell]]) -> HttpResponse:
    """Return the rows as the attachment `name`.csv. None becomes an empty cell."""
    response = HttpResponse(content_type="text/csv; charset=utf-8")
    response["Content-Disposition"] = content_disposition_header(True, f"{name}.csv") or "attachment"
    csv.writer(response).writerows(map(_format_cell, row) for row in chain([header], rows))
    return response


def _format_cell(cell: Cell) -> Cell:
    if isinstance(cell, str):
        return f"'{cell}" if _FORMULA_START.match(cell) else cell
    return cell.isoformat(timespec="seconds") if isinstance(cell, datetime) else cell
