"""Lays out the plain-text tables that commands print."""

import io
from collections.abc import Collection, Iterable, Sequence

_UNLIMITED_WIDTH = 10**9


def printable(text: str) -> str:
    """Return `text` as one line without control characters, which could move the cursor or reverse the text."""
    return "".join(character if character.isprintable() else "?" for character in " ".join(text.split()))


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], right_aligned: Collection[str] = ()) -> str:
    """Align the cells in columns. Each row is one line of plain text, however wide, so that it can be piped.

    `right_aligned` holds the headings of the columns to align on the right.
    """
    # Imported here, because the agent and the benchmark load this module and must start quickly.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(justify="right" if heading in right_aligned else "left") for heading in header)
    table = Table.grid(*columns, padding=(0, 2))
    # Each column is one multi-line cell, which Rich lays out several times faster than a cell for each row.
    # Text objects are never parsed as markup.
    table.add_row(*(Text("\n".join(map(printable, column))) for column in zip(header, *rows, strict=True)))
    output = io.StringIO()
    Console(file=output, width=_UNLIMITED_WIDTH, height=1, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
