"""Encodes and decodes blocks. Released blocks must stay readable, so a new layout gets a new first byte.

In layout 1 the rest is a zlib stream. It holds a JSON header (column names, row count) and a newline, one bit per cell
that says whether the cell is known, and then each column's deltas, zigzag-coded and split into eight byte planes.
"""

import json
import logging
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

logger = logging.getLogger(__name__)

_LAYOUT = b"\x01"
_COMPRESSION = 3  # half the time of the default, and 4% larger
# One day of a node with eight GPUs has 17,000 cells. One day of GPU allocation at 10,000 GPUs has a few million.
MAX_CELLS = 2**23
MAX_ROWS = 2**17
MAX_HEADER_BYTES = 2**23
_MAX_CACHED_HEADER_BYTES = 2**14
_NAMES_THAT_SURELY_FIT = 500
Row = Mapping[str, int | None]


@dataclass(frozen=True)
class Table:
    """Named integer columns. `cells[i]` has the values of `names[i]`, and `known[i]` says which of them are present."""

    names: list[str]
    cells: NDArray[np.int64]
    known: NDArray[np.bool_]

    @classmethod
    def from_rows(cls, rows: Sequence[Row]) -> "Table":
        names = sorted({name for row in rows for name, value in row.items() if value is not None})
        shape = (len(names), len(rows))
        cells = np.array([[row.get(name) or 0 for row in rows] for name in names], np.int64).reshape(shape)
        known = np.array([[row.get(name) is not None for row in rows] for name in names], np.bool_).reshape(shape)
        return cls(names, cells, known)

    @classmethod
    def joined(cls, tables: Sequence["Table"]) -> "Table":
        """Concatenate the tables' rows. If there are more columns than a block can hold, drop the emptiest."""
        tables = [table for table in tables if table.length]
        is_uniform = bool(tables) and all(table.names == tables[0].names for table in tables)
        names = tables[0].names if is_uniform else sorted({name for table in tables for name in table.names})
        length = sum(table.length for table in tables)
        if len(names) > _NAMES_THAT_SURELY_FIT or len(names) * length > MAX_CELLS:
            names = _fullest_columns(tables, names, length)
        if is_uniform and names == tables[0].names:
            return cls(
                names, np.hstack([table.cells for table in tables]), np.hstack([table.known for table in tables])
            )
        positions = {name: index for index, name in enumerate(names)}
        cells, known = np.zeros((len(names), length), np.int64), np.zeros((len(names), length), np.bool_)
        end = 0
        for table in tables:
            begin, end = end, end + table.length
            kept = [index for index, name in enumerate(table.names) if name in positions]
            into = [positions[table.names[index]] for index in kept]
            cells[into, begin:end], known[into, begin:end] = table.cells[kept], table.known[kept]
        return cls(names, cells, known)

    @property
    def length(self) -> int:
        return int(self.cells.shape[1])

    def take(self, rows: NDArray[np.intp] | NDArray[np.bool_]) -> "Table":
        return Table(self.names, self.cells[:, rows], self.known[:, rows])

    def only(self, names: Collection[str]) -> "Table":
        kept = [index for index, name in enumerate(self.names) if name in names]
        return Table([self.names[index] for index in kept], self.cells[kept], self.known[kept])

    def integers(self, name: str) -> NDArray[np.int64]:
        """Return a column that has a value in every row."""
        return self.cells[self.names.index(name)] if self.length else np.zeros(0, np.int64)

    def rows(self) -> list[dict[str, int]]:
        return [
            {name: value for name, value, is_known in zip(self.names, cells, known, strict=True) if is_known}
            for cells, known in zip(self.cells.T.tolist(), self.known.T.tolist(), strict=True)
        ]

    def column(self, name: str) -> NDArray[np.float64]:
        """Return a column as floats, with NaN for unknown cells."""
        if name not in self.names:
            return np.full(self.cells.shape[1], np.nan)
        index = self.names.index(name)
        return np.where(self.known[index], self.cells[index], np.nan)


def _fullest_columns(tables: Sequence[Table], names: list[str], length: int) -> list[str]:
    """Return as many column names as one stored block can hold, preferring those with the fewest missing values."""
    room = MAX_HEADER_BYTES - 100
    if len(names) * length <= MAX_CELLS and len(json.dumps(names)) <= room:
        return names
    counts = Counter[str]()
    for table in tables:
        counts.update(dict(zip(table.names, table.known.sum(axis=1).tolist(), strict=True)))
    # Names that start with an underscore identify the rows, so they are always kept.
    ranked = sorted(names, key=lambda name: (not name.startswith("_"), -counts[name]))[: MAX_CELLS // length]
    kept = ranked[: np.searchsorted(np.cumsum([len(json.dumps(name)) + 1 for name in ranked]), room)]
    logger.warning("History keeps %d of the %d columns of one block, such as %.80r", len(kept), len(names), kept[-1])
    return sorted(kept)


def encode(table: Table) -> bytes:
    deltas = np.diff(table.cells, axis=1, prepend=0)
    zigzag = ((deltas << 1) ^ (deltas >> 63)).astype("<i8")
    planes = zigzag.reshape(-1).view(np.uint8).reshape(-1, 8).T
    header = json.dumps([table.names, table.cells.shape[1]], separators=(",", ":")).encode()
    body = header + b"\n" + np.packbits(table.known).tobytes() + planes.tobytes()
    return _LAYOUT + zlib.compress(body, _COMPRESSION)


def decode(data: bytes, only: Collection[str] | None = None) -> Table:
    """Decode a block, or only the named columns.

    Raise ValueError if it is damaged, or larger than gpulse ever writes.
    """
    if data[:1] != _LAYOUT:
        raise ValueError("this history block is damaged, or was written by a newer gpulse")
    stream = isal_zlib.decompressobj()
    text, newline, body = _inflate(stream, data[1:], MAX_HEADER_BYTES).partition(b"\n")
    if not newline:
        raise ValueError("this history block's header is damaged")
    read_header = _read_short_header if len(text) <= _MAX_CACHED_HEADER_BYTES else _read_header
    shape, names, kept = read_header(text, None if only is None else frozenset(only))
    size = shape[0] * shape[1]
    mask_bytes = (size + 7) // 8
    # No more is decompressed than the header declares.
    expected = mask_bytes + 8 * size
    if not stream.eof and len(body) <= expected:
        body += _inflate(stream, stream.unconsumed_tail, expected - len(body) + 1)
    if len(body) != expected or not stream.eof or stream.unused_data:
        raise ValueError("this history block is not as long as its header says")

    raw = np.frombuffer(body, np.uint8)
    known = np.unpackbits(raw[:mask_bytes], count=size).view(np.bool_).reshape(shape)
    planes = raw[mask_bytes:].reshape(8, *shape)
    if only is not None:
        known, planes = known.take(kept, axis=0), planes.take(kept, axis=1)
    zigzag = np.ascontiguousarray(planes.reshape(8, known.size).T).view("<u8").reshape(known.shape)
    deltas = ((zigzag >> 1) ^ -(zigzag & 1)).view(np.int64)
    return Table(names, deltas.cumsum(axis=1), known)


def _inflate(stream: Any, data: bytes, max_bytes: int) -> bytes:
    try:
        inflated: bytes = stream.decompress(data, max_bytes)
    except isal_zlib.error:  # type: ignore[misc]  # its stub declares the class as an instance
        raise ValueError("this history block is damaged") from None
    return inflated


def _read_header(text: bytes, only: frozenset[str] | None) -> tuple[tuple[int, int], list[str], NDArray[np.intp]]:
    """Return the shape of a block's cells, and the names and positions of the wanted columns."""
    try:
        names, length = json.loads(text)
    except (ValueError, TypeError, RecursionError):
        raise ValueError("this history block is damaged") from None
    is_valid = isinstance(names, list) and set(map(type, names)) <= {str} and len(set(names)) == len(names)
    if not (is_valid and type(length) is int and length >= 0):
        raise ValueError("this history block's header is damaged")
    if length > MAX_ROWS or len(names) * length > MAX_CELLS:
        raise ValueError(f"this history block has more than {MAX_ROWS} rows or {MAX_CELLS} cells")
    kept = [index for index, name in enumerate(names) if only is None or name in only]
    return (len(names), length), [names[index] for index in kept], np.array(kept, np.intp)


# Most blocks of a series have the same header.
_read_short_header = lru_cache(maxsize=32)(_read_header)
