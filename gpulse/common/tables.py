"""Lays out the plain-text tables that commands print."""

from collections.abc import Collection, Iterable, Sequence


def printable(text: str) -> str:
    """Return `text` as one line without control characters, which could move the cursor or reverse the text."""
    line = " ".join(text.split())
    return line if line.isprintable() else "".join(character if character.isprintable() else "?" for character in line)


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], right_aligned: Collection[str] = ()) -> str:
    """Align the cells in columns. Each row is one line of plain text, however wide, so that it can be piped.

    `right_aligned` holds the headings of the columns to align on the right.
    """
    # Imported here, because the agent and the benchmark load this module and must start quickly.
    from rich.cells import cell_len

    columns = []
    for heading, *values in zip(header, *rows, strict=True):
        cells = [printable(value) for value in (heading, *values)]
        lengths = [len(cell) if cell.isascii() else cell_len(cell) for cell in cells]
        width, is_right = max(lengths), heading in right_aligned
        padded = zip(cells, (" " * (width - length) for length in lengths), strict=True)
        columns.append([padding + cell if is_right else cell + padding for cell, padding in padded])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
