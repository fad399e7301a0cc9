"""Text layout for the commands' output: indented paragraphs and tables."""

import textwrap
from collections.abc import Iterable, Sequence
from datetime import datetime

from gpulse.common.tables import format_table

_PARAGRAPH_WIDTH = 110


def hanging_indent(label: str, text: str, width: int = 9) -> str:
    """Wrap `text` into a paragraph to the right of `label`, which is padded to `width`."""
    head = f"  {label:<{width}}"
    wrapper = textwrap.TextWrapper(
        _PARAGRAPH_WIDTH, head, " " * len(head), break_on_hyphens=False, break_long_words=False
    )
    return wrapper.fill(text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print stored values as a table, with times to the minute and "-" for an empty value."""
    print(format_table(header, ([_format_value(value) for value in row] for row in rows)))


def _format_value(value: object) -> str:
    return f"{value:%Y-%m-%d %H:%M}Z" if isinstance(value, datetime) else str(value or "-")
