"""Parses times and numbers as spreadsheets write them.

A file uses one convention throughout, for the decimal mark and for the order of day and month. Any cell that can be
read in only one way decides the convention. If no cell does, the file is refused and not guessed at.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from typing import NamedTuple

from dateutil import parser

from gpulse.common.errors import InputError

MAX_VALUE = 1e9
_UNKNOWN = ("", "null", "nan", "n/a", "#n/a", "na", "-")
_GROUP_SPACE = re.compile(r"(?<=\d)[ '\u00a0\u202f](?=\d{3}(?!\d))")
_POINT = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_COMMA = re.compile(r"([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d+)?([eE][-+]?\d+)?")

_MILLISECONDS_FROM = 1e11  # a larger Unix time is in milliseconds; as seconds it would be after the year 5138
_SERIAL_DAYS = (30_000, 80_000)  # spreadsheet day numbers, 1982 to 2119; as Unix times they are all in January 1970
_SERIAL_START = datetime(1899, 12, 30, tzinfo=UTC)
_MAX_DATE_LENGTH = 60
_DATE_AND_CLOCK = re.compile(
    r"(?P<date>[^:\d]*\d+[^:\d]+\d[^:]*?)(,?\s+(?P<clock>\d\d?:\d\d?(:\d\d?(\.\d+)?)?(\s*[AP]M)?))?", re.IGNORECASE
)
_YEAR_LAST = re.compile(r"\D*(?P<first>\d\d?)(?P<separator>\D)\D*\d\d?\D+\d+\D*")
# dateutil fills the parts that a text omits from a default. Parsing with both of these defaults reveals an omission,
# since they differ in every part of the date, and by an hour.
_DEFAULTS = (datetime(2000, 1, 1, 0, tzinfo=UTC), datetime(2004, 3, 28, 1, tzinfo=UTC))


class Cell(NamedTuple):
    """One value of the file. `place` is its line or point number, for error messages."""

    place: str
    column: str
    text: str


def is_number(text: str) -> bool:
    return _with_point(text) is not None or _with_comma(text) is not None


def read_numbers(cells: Sequence[Cell]) -> list[float]:
    """Return each cell's number, with NaN for an unknown value. Raise InputError if a comma is ambiguous."""
    values = [_with_point(cell.text) for cell in cells]
    if any("," in cell.text for cell in cells):
        comma_values = [_with_comma(cell.text) for cell in cells]
        if comma_values.count(None) < values.count(None):
            values = comma_values
        elif None not in comma_values and None not in values:
            place, column, text = next(cell for cell in cells if "," in cell.text)
            problem = f"the comma in {text[:40]!r} may mark decimals or thousands"
            raise InputError(f"{place}: {problem}; write {column} with a point, or with no comma")
    for (place, column, text), value in zip(cells, values, strict=True):
        if value is None or value < 0 or value > MAX_VALUE:
            raise InputError(f"{place}: {column} must be a number from 0 to {MAX_VALUE:,.0f}, not {text[:40]!r}")
    return [value for value in values if value is not None]


def _with_point(text: str) -> float | None:
    """Parse a number written like 1,250.5, or return None."""
    if text.lower() in _UNKNOWN:
        return math.nan
    text = _GROUP_SPACE.sub("", text)
    try:
        return float(text.replace(",", "") if _POINT.fullmatch(text) else text)
    except ValueError:
        return None


def _with_comma(text: str) -> float | None:
    """Parse a number written like 1.250,5, or return None."""
    if text.lower() in _UNKNOWN:
        return math.nan
    text = _GROUP_SPACE.sub("", text)
    return float(text.replace(".", "").replace(",", ".")) if _COMMA.fullmatch(text) else None


def read_times_ms(cells: Sequence[Cell]) -> list[int]:
    """Return each cell's Unix time in milliseconds. A time without a zone is UTC."""
    day_first, month_first = _times_ms(cells, day_first=True), _times_ms(cells, day_first=False)
    times_ms = max(day_first, month_first, key=len)
    if len(times_ms) < len(cells):
        place, column, _ = cells[len(times_ms)]
        raise InputError(f"{place}: {column} must be a Unix time, or a date like 2025-03-01T14:30:00Z")
    if len(day_first) == len(month_first) and day_first != month_first:
        place, _, text = next(cell for cell, a, b in zip(cells, day_first, month_first, strict=True) if a != b)
        raise InputError(f"{place}: {text!r} may have its day or its month first; write dates like 2025-03-01 14:30")
    return times_ms


def _times_ms(cells: Sequence[Cell], *, day_first: bool) -> list[int]:
    """Parse the cells up to the first one that is not a time in this order of day and month."""
    times_ms = []
    with suppress(ValueError, ArithmeticError, OSError):
        for cell in cells:
            moment = _parse_time(cell.text, day_first)
            times_ms.append(round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000))
    return times_ms


def _parse_time(text: str, day_first: bool) -> datetime:
    if re.fullmatch(r"\d+([.,]\d+)?", text):
        number = float(text.replace(",", "."))
        if _SERIAL_DAYS[0] < number < _SERIAL_DAYS[1]:
            return _SERIAL_START + timedelta(seconds=round(number * 86_400))
        return datetime.fromtimestamp(number / 1000 if number >= _MILLISECONDS_FROM else number, UTC)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if len(text) > _MAX_DATE_LENGTH or not (parts := _DATE_AND_CLOCK.fullmatch(text)):
        raise ValueError("not a date")
    # dateutil is slow, but a history repeats the same dates and the same times of day, so each is cached by itself.
    return datetime.combine(_parse_date(parts["date"], day_first), _parse_clock(parts["clock"] or "0:00"))


@lru_cache(maxsize=4096)
def _parse_date(text: str, day_first: bool) -> date:
    """Parse a complete date. Raise ValueError where dateutil would fill in a part, or swap the day and the month."""
    year_last = _YEAR_LAST.fullmatch(text)
    # A date with dots is always day-first.
    day_first = year_last is not None and (day_first or year_last["separator"] == ".")
    parsed, again = (parser.parse(text, default=default, dayfirst=day_first, ignoretz=True) for default in _DEFAULTS)
    if again - parsed != timedelta(hours=1):
        raise ValueError("not a complete date")
    if year_last and int(year_last["first"]) != (parsed.day if day_first else parsed.month):
        raise ValueError("the day and the month are in the other order")
    return parsed.date()


@lru_cache(maxsize=4096)
def _parse_clock(text: str) -> time:
    return parser.parse(text, default=_DEFAULTS[0]).time()
