"""Updates the rollups of many series at once.

A day's windows are in one block, except that the day's newest three-hour part has a small block of its own. So a new
window rewrites 2 KB and not the whole day. Each window is in exactly one of the two blocks.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import compress

import numpy as np

from gpulse.core.models import Block
from gpulse.core.timeseries import blocks
from gpulse.core.timeseries.blocks import Key
from gpulse.core.timeseries.codec import Table
from gpulse.core.timeseries.units import AT, DAY_MS, WINDOW_MS

_PART_MS = 3 * 3_600_000


def by_day(windows: Iterable[Key]) -> dict[Key, list[int]]:
    """Group the windows' start times by series and day."""
    days = defaultdict(list)
    for series, start_ms in windows:
        days[series, start_ms // DAY_MS * DAY_MS].append(start_ms)
    return days


class RollupUpdate:
    """A pending change to the given windows. For each day call `stored` and `replace`; then `save` in a transaction."""

    def __init__(self, windows: Collection[Key]) -> None:
        days = by_day(windows)
        parts = {day: (day[0], part_ms) for day, starts in days.items() if (part_ms := _part_of(starts)) is not None}
        self._data = blocks.load(WINDOW_MS, parts.values())
        self._parts = {day: part for day, part in parts.items() if part in self._data}
        self._data |= blocks.load(WINDOW_MS, (key for day in days if day not in self._parts for key in _keys(day)))
        self._changed: list[Block] = []
        self._emptied: dict[int, list[str]] = defaultdict(list)

    def stored(self, day: Key) -> Table:
        """Return the day's stored rows that this update may rewrite. They include all of the update's own windows."""
        keys = [self._parts[day]] if day in self._parts else _keys(day)
        return Table.joined([blocks.read(self._data[key]) for key in keys if key in self._data])

    def replace(self, day: Key, stored: Table, rows: Table) -> None:
        """Merge `rows` over what `stored` returned for the day, and prepare the blocks to write."""
        table = Table.joined([rows, stored])
        times, firsts = np.unique(table.integers(AT), return_index=True)
        if day in self._parts:
            pieces = {self._parts[day]: firsts}
        else:
            cut_ms = _part_of([int(times[-1])]) or day[1]
            pieces = {day: firsts[times < cut_ms]} | {(day[0], cut_ms): firsts[times >= cut_ms]}
            for key in _keys(day):
                if key in self._data and not len(pieces.get(key, ())):
                    self._emptied[key[1]].append(key[0])
        self._changed += [
            blocks.block(WINDOW_MS, key, _without_empty_columns(table.take(kept)))
            for key, kept in pieces.items()
            if len(kept)
        ]

    def save(self) -> None:
        blocks.delete(WINDOW_MS, self._emptied)
        blocks.save(self._changed)


def _part_of(starts: list[int]) -> int | None:
    """Return the start of the three-hour part that holds these windows.

    Return None if they span several parts, or if they finish the day, which then becomes one block.
    """
    first_ms, last_ms = min(starts), max(starts)
    is_one_part = first_ms // _PART_MS == last_ms // _PART_MS and (last_ms + WINDOW_MS) % DAY_MS
    return first_ms // _PART_MS * _PART_MS if is_one_part else None


def _keys(day: Key) -> list[Key]:
    return [(day[0], start_ms) for start_ms in range(day[1], day[1] + DAY_MS, _PART_MS)]


def _without_empty_columns(table: Table) -> Table:
    used = set(compress(table.names, np.any(table.known, axis=1).tolist()))
    return table if len(used) == len(table.names) else table.only(used)
