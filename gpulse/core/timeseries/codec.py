"""The stored form of a block. Released blocks must stay readable: a new layout gets a new first byte.

Layout 1, after the first byte and inside zlib: a JSON header (column names, row count) and a newline, one bit per
cell saying whether it is known, then each column's differences, zigzag-coded and split into eight byte planes.
"""

import json
import logging
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

logger = logging.getLogger(__name__)

_LAYOUT = b"\x01"
_COMPRESSION = 3  # half the time of the default, and 4% larger
# A day of a node with eight GPUs has 17,000 cells, and of who holds 10,000 GPUs a few million.
MAX_CELLS, MAX_ROWS, MAX_HEADER_BYTES = 2**23, 2**17, 2**23
_NAMES_THAT_SURELY_FIT = 500
Row = Mapping[str, int | None]


@dataclass(frozen=True)
class Table:
    """`cells` and `known` hold one row of the array for each name."""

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
        """Their rows in turn. Of more columns than a block can hold, the emptiest are left out."""
        tables = [table for table in tables if table.length]
        is_uniform = bool(tables) and all(table.names == tables[0].names for table in tables)
        names = tables[0].names if is_uniform else sorted({name for table in tables for name in table.names})
        length = sum(table.length for table in tables)
        if len(names) > _NAMES_THAT_SURELY_FIT or len(names) * length > MAX_CELLS:
            names = _fullest_columns(tables, names, length)
        if is_uniform and names == tables[0].names:
            return cls(names, np.hstack([one.cells for one in tables]), np.hstack([one.known for one in tables]))
        places = {name: place for place, name in enumerate(names)}
        cells, known = np.zeros((len(names), length), np.int64), np.zeros((len(names), length), np.bool_)
        end = 0
        for table in tables:
            begin, end = end, end + table.length
            kept = [index for index, name in enumerate(table.names) if name in places]
            into = [places[table.names[index]] for index in kept]
            cells[into, begin:end], known[into, begin:end] = table.cells[kept], table.known[kept]
        return cls(names, cells, known)

    @property
    def length(self) -> int:
        return int(self.cells.shape[1])

    def take(self, rows: NDArray[np.intp] | NDArray[np.bool_]) -> "Table":
        return Table(self.names, self.cells[:, rows], self.known[:, rows])

    def only(self, names: Collection[str]) -> "Table":
        kept = [place for place, name in enumerate(self.names) if name in names]
        return Table([self.names[place] for place in kept], self.cells[kept], self.known[kept])

    def integers(self, name: str) -> NDArray[np.int64]:
        """For a column that every row has."""
        return self.cells[self.names.index(name)] if self.length else np.zeros(0, np.int64)

    def rows(self) -> list[dict[str, int]]:
        return [
            {name: value for name, value, is_known in zip(self.names, cells, known, strict=True) if is_known}
            for cells, known in zip(self.cells.T.tolist(), self.known.T.tolist(), strict=True)
        ]

    def column(self, name: str) -> NDArray[np.float64]:
        """Unknown cells are NaN."""
        if name not in self.names:
            return np.full(self.cells.shape[1], np.nan)
        index = self.names.index(name)
        return np.where(self.known[index], self.cells[index], np.nan)


def _fullest_columns(tables: Sequence[Table], names: list[str], length: int) -> list[str]:
    room = MAX_HEADER_BYTES - 100
    if len(names) * length <= MAX_CELLS and len(json.dumps(names)) <= room:
        return names
    counts = Counter[str]()
    for table in tables:
        counts.update(dict(zip(table.names, table.known.sum(axis=1).tolist(), strict=True)))
    # Ours begin with an underscore, and say which row is which.
    ranked = sorted(names, key=lambda name: (not name.startswith("_"), -counts[name]))[: MAX_CELLS // length]
    kept = ranked[: np.searchsorted(np.cumsum([len(json.dumps(name)) + 1 for name in ranked]), room)]
    logger.warning("History keeps %d of the %d columns of one block, such as %.80r", len(kept), len(names), kept[-1])
    return sorted(kept)


def encode(table: Table) -> bytes:
    steps = np.diff(table.cells, axis=1, prepend=0)
    zigzag = ((steps << 1) ^ (steps >> 63)).astype("<i8")
    planes = zigzag.reshape(-1).view(np.uint8).reshape(-1, 8).T
    header = json.dumps([table.names, table.cells.shape[1]], separators=(",", ":")).encode()
    body = header + b"\n" + np.packbits(table.known).tobytes() + planes.tobytes()
    return _LAYOUT + zlib.compress(body, _COMPRESSION)


def decode(data: bytes, only: Collection[str] | None = None) -> Table:
    """Raises ValueError for a block that is damaged, or larger than any that we write."""
    if data[:1] != _LAYOUT:
        raise ValueError("this history block is damaged, or was written by a newer gpulse")
    names, length, body = _inflate(data[1:])
    shape = (len(names), length)
    size = len(names) * length
    raw = np.frombuffer(body, np.uint8)
    mask_bytes = (size + 7) // 8
    known = np.unpackbits(raw[:mask_bytes], count=size).astype(np.bool_).reshape(shape)
    planes = raw[mask_bytes:].reshape(8, *shape)
    if only is not None:
        kept = [index for index, name in enumerate(names) if name in only]
        names, known, planes = [names[index] for index in kept], known[kept], planes[:, kept]
    zigzag = np.ascontiguousarray(planes.reshape(8, known.size).T).view("<u8").reshape(known.shape)
    steps = (zigzag >> np.uint64(1)).astype(np.int64) ^ -(zigzag & np.uint64(1)).astype(np.int64)
    return Table(names, np.cumsum(steps, axis=1, dtype=np.int64), known)


def _inflate(data: bytes) -> tuple[list[str], int, bytes]:
    """No more is inflated than the header says that there is."""
    stream = zlib.decompressobj()
    try:
        header, newline, body = stream.decompress(data, MAX_HEADER_BYTES).partition(b"\n")
        names, length = json.loads(header)
    except (zlib.error, ValueError, TypeError, RecursionError):
        raise ValueError("this history block is damaged") from None
    is_sound = isinstance(names, list) and set(map(type, names)) <= {str} and len(set(names)) == len(names)
    if not (newline and is_sound and type(length) is int and length >= 0):
        raise ValueError("this history block's header is damaged")
    if length > MAX_ROWS or (size := len(names) * length) > MAX_CELLS:
        raise ValueError(f"this history block has more than {MAX_ROWS} rows or {MAX_CELLS} cells")
    expected = (size + 7) // 8 + 8 * size
    try:
        if not stream.eof and len(body) <= expected:
            body += stream.decompress(stream.unconsumed_tail, expected - len(body) + 1)
    except zlib.error:
        raise ValueError("this history block is damaged") from None
    if len(body) != expected or not stream.eof or stream.unused_data:
        raise ValueError("this history block is not as long as its header says")
    return names, length, body
