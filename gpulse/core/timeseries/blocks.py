"""Reads and writes the blocks of many series at once."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from gpulse.core.models import Block
from gpulse.core.timeseries.codec import Table, decode, encode
from gpulse.core.timeseries.units import AT

logger = logging.getLogger(__name__)

Key = tuple[str, int]  # a series, and a start
Data = bytes | memoryview
EMPTY = Table.from_rows([])
_ROWS_PER_STATEMENT = 200


def read(data: Data, only: Collection[str] | None = None) -> Table:
    """A damaged block is a gap, so that it stops neither a chart nor the packing of everything else."""
    try:
        table = decode(bytes(data), None if only is None else {AT, *only})
    except ValueError as error:
        logger.warning("Passed over a block: %s", error)
        return EMPTY
    return table if AT in table.names else EMPTY


def load(step_ms: int, keys: Iterable[Key]) -> dict[Key, Data]:
    """Those that exist. Series that want the same starts share a query."""
    starts: dict[str, set[int]] = defaultdict(set)
    for series, start_ms in keys:
        starts[series].add(start_ms)
    alike: dict[frozenset[int], list[str]] = defaultdict(list)
    for series, wanted in starts.items():
        alike[frozenset(wanted)].append(series)
    found: dict[Key, Data] = {}
    for shared, names in alike.items():
        rows = Block.objects.filter(series__in=names, step_ms=step_ms, start_ms__in=shared)
        found |= {(name, start_ms): data for name, start_ms, data in rows.values_list("series", "start_ms", "data")}
    return found


def block(step_ms: int, key: Key, table: Table) -> Block:
    return Block(series=key[0], step_ms=step_ms, start_ms=key[1], data=encode(table))


def save(blocks: Iterable[Block]) -> None:
    unique = ["series", "step_ms", "start_ms"]
    Block.objects.bulk_create(
        blocks, _ROWS_PER_STATEMENT, update_conflicts=True, update_fields=["data"], unique_fields=unique
    )


def delete(step_ms: int, series_by_start: Mapping[int, Collection[str]]) -> None:
    for start_ms, names in series_by_start.items():
        Block.objects.filter(series__in=names, step_ms=step_ms, start_ms=start_ms).delete()
