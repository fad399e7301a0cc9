"""Fuzzes the time series codec: decoding arbitrary bytes, and a round trip of arbitrary integers."""

import random
import zlib

import numpy as np

from gpulse.core.timeseries import points
from gpulse.core.timeseries.codec import Row, Table, decode, encode
from tools.fuzz.mutations import with_odd_numbers


def seeds() -> list[bytes]:
    tables: list[list[Row]] = [
        [],
        [{"_at": 1_767_225_600_000 + 10_000 * row, "GPU-0 power_watts": row % 3 or None} for row in range(6)],
        [{"a": -(2**63), "é\n": 0}, {"a": 2**63 - 1}],
    ]
    blocks = [encode(Table.from_rows(rows)) for rows in tables]
    point = points.encode([(["GPU-0", "GPU-1"], ["power_watts"]), (None, ["up"])], [350.5, np.nan, 1])
    return [point, *blocks, *(zlib.decompress(block[1:]) for block in blocks)]


def mutate(data: bytes, choices: random.Random) -> bytes | None:
    return with_odd_numbers(data, choices) if choices.random() < 0.1 else None


def check(data: bytes) -> None:
    _check_reading(data)
    _check_reading(b"\x01" + zlib.compress(data, 1))  # chance seldom gets past zlib's checksum
    _check_round_trip(points.table_of([(0, 0, 0, data)]))  # as a fresh point, which is passed over if it is damaged
    width = 1 + len(data) % 8
    cells = np.frombuffer(data, "<i8", len(data) // 8 // width * width).reshape(width, -1)
    _check_round_trip(Table([f"column {index}" for index in range(width)], cells, cells % 3 > 0))


def _check_reading(block: bytes) -> None:
    try:
        table = decode(block)
    except ValueError as refusal:
        assert "history block" in str(refusal), f"the error does not name its cause: {refusal}"
        return
    _check_round_trip(table)


def _check_round_trip(table: Table) -> None:
    block = encode(table)
    assert decode(block).rows() == table.rows()
    for name in table.names[-2:]:
        assert np.array_equal(decode(block, only=[name]).column(name), table.column(name), equal_nan=True)
