"""Times and numbers as spreadsheets spell them. A file has one spelling, which any of its cells may settle."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from gpulse.common.errors import InputError

MAX_VALUE = 1e9
_UNKNOWN = ("", "null", "nan", "n/a", "#n/a", "na", "-")
_GROUP_SPACE = re.compile(r"(?<=\d)[ '\u00a0\u202f](?=\d{3}(?!\d))")
_POINT = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_COMMA = re.compile(r"([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d+)?([eE][-+]?\d+)?")

_MILLISECONDS_FROM = 1e11  # as seconds, the year 5138
_SERIAL_DAYS = (30_000, 80_000)  # a spreadsheet's count of days: 1982 to 2119, or as Unix time one day of 1970
_SERIAL_START = datetime(1899, 12, 30, tzinfo=UTC)
_PLAIN_DATES = ("%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%d.%m.%Y")
_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y"), ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y")
_CLOCKS = (" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", "")


class Cell(NamedTuple):
    place: str
    column: str
    text: str


def is_number(text: str) -> bool:
    return _with_point(text) is not None or _with_comma(text) is not None


def read_numbers(cells: Sequence[Cell]) -> list[float]:
    """NaN is unknown."""
    values = [_with_point(cell.text) for cell in cells]
    if any("," in cell.text for cell in cells):
        others = [_with_comma(cell.text) for cell in cells]
        if others.count(None) < values.count(None):
            values = others
        elif None not in others and None not in values:
            place, column, text = next(cell for cell in cells if "," in cell.text)
            doubt = f"the comma in {text[:40]!r} may mark decimals or thousands"
            raise InputError(f"{place}: {doubt}; write {column} with a point, or with no comma")
    for (place, column, text), value in zip(cells, values, strict=True):
        if value is None or value < 0 or value > MAX_VALUE:
            raise InputError(f"{place}: {column} must be a number from 0 to {MAX_VALUE:,.0f}, not {text[:40]!r}")
    return [value for value in values if value is not None]


def _with_point(text: str) -> float | None:
    if text.lower() in _UNKNOWN:
        return math.nan
    text = _GROUP_SPACE.sub("", text)
    try:
        return float(text.replace(",", "") if _POINT.fullmatch(text) else text)
    except ValueError:
        return None


def _with_comma(text: str) -> float | None:
    if text.lower() in _UNKNOWN:
        return math.nan
    text = _GROUP_SPACE.sub("", text)
    return float(text.replace(".", "").replace(",", ".")) if _COMMA.fullmatch(text) else None


def read_times_ms(cells: Sequence[Cell]) -> list[int]:
    readings = [_times_ms(cells, (*_PLAIN_DATES, *dates)) for dates in (_DAY_FIRST, _MONTH_FIRST)]
    times_ms = max(readings, key=len)
    if len(times_ms) < len(cells):
        place, column, _ = cells[len(times_ms)]
        raise InputError(f"{place}: {column} must be a Unix time, or a date like 2025-03-01T14:30:00Z")
    if len(readings[0]) == len(readings[1]) and readings[0] != readings[1]:
        place, _, text = next(cell for cell, one, other in zip(cells, *readings, strict=True) if one != other)
        raise InputError(f"{place}: {text!r} may have its day or its month first; write dates like 2025-03-01 14:30")
    return times_ms


def _times_ms(cells: Sequence[Cell], dates: Sequence[str]) -> list[int]:
    """Up to the first that cannot be read."""
    forms, times_ms = [date + clock for date in dates for clock in _CLOCKS], []
    with suppress(ValueError, OverflowError, OSError):
        for cell in cells:
            moment = _moment(cell.text, forms)
            times_ms.append(round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000))
    return times_ms


def _moment(text: str, forms: list[str]) -> datetime:
    """Narrows `forms` to the kind of date that fits, which the rest of the column must then have."""
    if re.fullmatch(r"\d+([.,]\d+)?", text):
        number = float(text.replace(",", "."))
        if _SERIAL_DAYS[0] < number < _SERIAL_DAYS[1]:
            return _SERIAL_START + timedelta(seconds=round(number * 86_400))
        return datetime.fromtimestamp(number / 1000 if number >= _MILLISECONDS_FROM else number, UTC)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    for form in forms:
        with suppress(ValueError):
            moment = datetime.strptime(text, form).replace(tzinfo=UTC)
            date = next(form.removesuffix(clock) for clock in _CLOCKS if form.endswith(clock))
            forms[:] = dict.fromkeys([form, *(date + clock for clock in _CLOCKS)])
            return moment
    raise ValueError
