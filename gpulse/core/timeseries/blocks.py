"""Reads and writes the blocks of many series at once."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from gpulse.core.db import bulk
from gpulse.core.models import Block
from gpulse.core.timeseries.codec import Table, decode, encode
from gpulse.core.timeseries.units import AT

logger = logging.getLogger(__name__)

Key = tuple[str, int]  # (series, start_ms)
Data = bytes | memoryview
EMPTY = Table.from_rows([])


def read(data: Data, only: Collection[str] | None = None) -> Table:
    """Decode a block. A damaged block reads as empty, so that it breaks neither a chart nor packing."""
    try:
        table = decode(bytes(data), None if only is None else {AT, *only})
    except ValueError as error:
        logger.warning("Skipped a history block: %s", error)
        return EMPTY
    return table if AT in table.names else EMPTY


def load(step_ms: int, keys: Iterable[Key]) -> dict[Key, Data]:
    """Return the data of the blocks that exist. Series that need the same start times share a query."""
    starts: dict[str, set[int]] = defaultdict(set)
    for series, start_ms in keys:
        starts[series].add(start_ms)
    series_by_starts: dict[frozenset[int], list[str]] = defaultdict(list)
    for series, wanted in starts.items():
        series_by_starts[frozenset(wanted)].append(series)
    found: dict[Key, Data] = {}
    for shared, names in series_by_starts.items():
        rows = Block.objects.filter(series__in=names, step_ms=step_ms, start_ms__in=shared)
        for name, start_ms, data in bulk.read(rows.values_list("series", "start_ms", "data")):
            found[name, start_ms] = data
    return found


def block(step_ms: int, key: Key, table: Table) -> Block:
    return Block(series=key[0], step_ms=step_ms, start_ms=key[1], data=encode(table))


def save(blocks: Iterable[Block]) -> None:
    bulk.upsert(list(blocks), ["series", "step_ms", "start_ms"], "data")


def delete(step_ms: int, series_by_start: Mapping[int, Collection[str]]) -> None:
    for start_ms, names in series_by_start.items():
        Block.objects.filter(series__in=names, step_ms=step_ms, start_ms=start_ms).delete()
