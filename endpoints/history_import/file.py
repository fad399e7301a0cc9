"""Parses a file of an endpoint's load history: CSV, JSON points, or the response to a Prometheus range query."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from endpoints.history_import.csv_values import Cell, is_number, read_numbers, read_times_ms
from gpulse.common.errors import InputError
from gpulse.common.json_limits import JsonOverLimit, check_json_limits
from gpulse.common.text import decode_text

TIME = "time"
# Column name in the file -> column name in the stored series.
COLUMNS = {
    "requests_per_second": "requests_per_second",
    "prompt_tokens_per_second": "prompt_tokens_per_second",
    "output_tokens_per_second": "tokens_per_second",
    "running": "running",
    "waiting": "waiting",
    "replicas": "replicas",
}
MAX_POINTS = 200_000
_DELIMITERS = ",;\t"
_MAX_SNIFFED_LENGTH = 1000
_HEADER = re.compile(rf'(?:^|[{_DELIMITERS}])[ "]*+{TIME}[ "]*+(?:[{_DELIMITERS}]|$)', re.IGNORECASE)
_MAX_LINES_ABOVE_HEADER = 20
_TOTALS = ("total", "grand total")
_Point = tuple[str, Mapping[str, object]]  # where it is in the file, and its cells


@dataclass(frozen=True)
class ParsedHistory:
    times_ms: NDArray[np.int64]  # ascending
    columns: dict[str, NDArray[np.float64]]  # by the file's column names; NaN is unknown


def parse_history(data: bytes, metric: str | None = None) -> ParsedHistory:
    """Parse a history file, or raise InputError. `metric` names the column that a Prometheus response holds."""
    text = decode_text(data).strip()
    if "\0" in text:
        raise InputError("the history is not CSV or JSON text")
    all_points = _json_points(text, metric) if text.startswith(("{", "[")) else _csv_points(text)
    if len(points := list(islice(all_points, MAX_POINTS + 1))) > MAX_POINTS:
        raise InputError(f"the history has over {MAX_POINTS:,} points; send it in parts")
    names = {name for _, cells in points for name in cells}
    if len(points) < 2:
        raise InputError("the history needs at least two points")
    # An unknown column of text is ignored. An unknown column of numbers is probably misspelt, so it is refused.
    unknown = (
        name
        for _, cells in points
        for name, cell in cells.items()
        if name not in (TIME, *COLUMNS) and any(map(str.isdigit, _text_of(cell))) and is_number(_text_of(cell))
    )
    if (name := next(unknown, None)) is not None:
        raise InputError(f"{name[:40]!r} is not a known column; they are {TIME}, {', '.join(COLUMNS)}")
    times_ms = np.array(read_times_ms(_cells(points, [TIME])), np.int64)
    order = np.argsort(times_ms, kind="stable")
    if len(repeats := np.flatnonzero(np.diff(times_ms[order]) == 0)):
        raise InputError(f"{points[order[repeats[0] + 1]][0]} repeats a time; sum the replicas into one point")
    given = [name for name in COLUMNS if name in names]
    if metric and given != [metric]:
        raise InputError(
            f"metric= says that the history holds {metric[:40]!r}, but it names other columns; leave it out"
        )
    table = np.array(read_numbers(_cells(points, given))).reshape(len(points), len(given))[order]
    columns = dict(zip(given, table.T, strict=True))
    if not any(np.isfinite(values).any() for values in columns.values()):
        raise InputError(f"the history has no values; give any of {', '.join(COLUMNS)}")
    return ParsedHistory(times_ms[order], columns)


def _cells(points: list[_Point], names: list[str]) -> list[Cell]:
    return [Cell(place, name, _text_of(cells.get(name))) for place, cells in points for name in names]


def _text_of(cell: object) -> str:
    return "" if cell is None else str(cell).strip()


def _csv_points(text: str) -> Iterator[_Point]:
    """Yield the data rows. Lines above the header, such as a title or Grafana's `sep=` for Excel, are skipped."""
    lines = io.StringIO(text, newline=None).readlines()
    above = next((index for index, line in enumerate(lines[:_MAX_LINES_ABOVE_HEADER]) if _HEADER.search(line)), None)
    if above is None:
        if lines:
            raise InputError(f"the history is neither JSON, nor CSV whose header names a column {TIME}")
        return
    rows = csv.reader(lines[above:], delimiter=_delimiter_of(lines[above]))
    try:
        header = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in next(rows)]
        if len(named := [name for name in header if name]) > len(set(named)):
            raise InputError("the header names a column twice; sum the replicas into one")
        expected = {0, *(index for index, name in enumerate(header) if name)}  # pandas's index has no name
        for row in rows:
            place = f"line {above + rows.line_num}"
            if any(cell.strip() for index, cell in enumerate(row) if index not in expected):
                raise InputError(f"{place} has more cells than the header has names")
            cells = {name: cell for name, cell in zip(header, row, strict=False) if name}
            if any(map(str.isdigit, "".join(row))) and cells.get(TIME, "").strip().lower() not in _TOTALS:
                yield place, cells
    except csv.Error:
        raise InputError(f"line {above + rows.line_num} is not valid CSV") from None


def _delimiter_of(header: str) -> str:
    """Detect the delimiter from the header alone, since the rows may hold decimal commas."""
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(_DELIMITERS, key=header.count, reverse=True)
    try:
        return sniffer.sniff(header[:_MAX_SNIFFED_LENGTH], _DELIMITERS).delimiter
    except csv.Error:  # a single column
        return ","


def _json_points(text: str, metric: str | None) -> Iterator[_Point]:
    try:
        check_json_limits(text.encode())
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"the history is not valid JSON, at line {error.lineno}, column {error.colno}") from None
    except JsonOverLimit as error:
        raise InputError(f"the history {error}") from None
    except ValueError:
        raise InputError("the history holds a number that is too long") from None
    match document:
        case {"points": list(points)} | list(points):
            pass
        case {"data": {"resultType": "matrix", "result": [{"values": list(pairs)}]}}:
            if metric not in COLUMNS:
                raise InputError(f"say what this Prometheus response holds, with metric= one of {', '.join(COLUMNS)}")
            points = [
                {TIME: pair[0], metric: pair[1]} if isinstance(pair, list) and len(pair) == 2 else pair
                for pair in pairs
            ]
        case {"data": {"resultType": "matrix", "result": list(series)}}:
            raise InputError(f"this Prometheus response has {len(series)} series; it needs one, as sum(...) gives")
        case _:
            raise InputError('the JSON must be {"points": [...]}, or the response to a Prometheus range query')
    for number, point in enumerate(points, 1):
        if not isinstance(point, dict):
            raise InputError(f"point {number} must be a set of `name: value` pairs")
        yield f"point {number}", point
