"""Lays out a command's answer for a terminal."""

import textwrap


def hanging_indent(label: str, text: str, width: int = 9) -> str:
    head = f"  {label:<{width}}"
    return textwrap.TextWrapper(110, head, " " * len(head), break_on_hyphens=False, break_long_words=False).fill(text)
