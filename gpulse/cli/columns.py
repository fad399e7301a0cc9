"""Plain tables for the commands that list something."""

from collections.abc import Iterable, Sequence
from datetime import datetime


def print_columns(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [[_shown(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def _shown(cell: object) -> str:
    return f"{cell:%Y-%m-%d %H:%M}Z" if isinstance(cell, datetime) else str(cell or "-")
