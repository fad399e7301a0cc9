"""Text layout for the commands' output: indented paragraphs and tables."""

import io
import textwrap
from collections.abc import Iterable, Sequence
from datetime import datetime

_PARAGRAPH_WIDTH = 110
_UNLIMITED_WIDTH = 10**9


def hanging_indent(label: str, text: str, width: int = 9) -> str:
    """Wrap `text` into a paragraph to the right of `label`, which is padded to `width`."""
    head = f"  {label:<{width}}"
    wrapper = textwrap.TextWrapper(
        _PARAGRAPH_WIDTH, head, " " * len(head), break_on_hyphens=False, break_long_words=False
    )
    return wrapper.fill(text)


def printable(text: str) -> str:
    """Return `text` as one line without control characters, which could move the cursor or reverse the text."""
    return "".join(character if character.isprintable() else "?" for character in " ".join(text.split()))


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Align the cells in columns. Each row is one line of plain text, however wide, so that it can be piped."""
    # Imported here, because the agent loads this module and has no use for Rich.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    # Each column is one multi-line cell, which Rich lays out several times faster than a cell for each row.
    # Text objects are never parsed as markup.
    table.add_row(*(Text("\n".join(map(printable, column))) for column in zip(header, *rows, strict=True)))
    output = io.StringIO()
    Console(file=output, width=_UNLIMITED_WIDTH, height=1, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print stored values as a table, with times to the minute and "-" for an empty value."""
    print(format_table(header, ([_format_value(value) for value in row] for row in rows)))


def _format_value(value: object) -> str:
    return f"{value:%Y-%m-%d %H:%M}Z" if isinstance(value, datetime) else str(value or "-")
