"""The rows of a change's table of figures, as text, for the dashboard and `gpulse verdict`."""

from typing import NamedTuple

from gpulse.common.durations import describe_ms
from gpulse.protocol.changes import FIGURE_TITLES, Figure, Figures


class FigureRow(NamedTuple):
    """A cell is empty if its value is not known."""

    title: str
    before: str
    after: str
    change: str
    interval: str
    verdict: str
    reason: str


def figure_rows(figures: Figures) -> list[FigureRow]:
    """Return a row for each figure, or no rows if nothing has been measured or ruled out."""
    rows = [_row(FIGURE_TITLES[name], figure) for name, figure in figures.by_name().items()]
    return rows if any(row.before or row.after or row.change or row.reason for row in rows) else []


def _row(title: str, figure: Figure) -> FigureRow:
    unit = " points" if figure.unit == "%" else "%"
    change, low, high = figure.change_percent, figure.low_percent, figure.high_percent
    return FigureRow(
        title,
        _amount(figure.before, figure.unit),
        _amount(figure.after, figure.unit),
        "" if change is None else _signed(change) + unit,
        "" if low is None or high is None or low == high else f"{_signed(low)} to {_signed(high)}{unit}",
        figure.verdict,
        figure.reason or "",
    )


def _amount(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    if unit == "ms":
        return describe_ms(value)
    return f"{round(value, 2):g}%" if unit == "%" else f"{value:,.0f} {unit}"


def _signed(value: float) -> str:
    rounded = round(value, 0 if abs(value) >= 10 else 1)
    return f"{rounded:+,.10g}" if rounded else "0"
