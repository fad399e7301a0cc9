import random
import tracemalloc
import zlib
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from hypothesis import given
from hypothesis import strategies as st

from gpulse.core.db import bulk
from gpulse.core.models import Block, Sample
from gpulse.core.tasks import run_throttled
from gpulse.core.timeseries import codec, packing, rollups, store
from gpulse.core.timeseries.codec import Table, decode, encode
from gpulse.core.timeseries.points import table_of
from gpulse.core.timeseries.query import MAX_POINTS, SeriesReader
from gpulse.core.timeseries.units import RAW, WINDOW_MS

NOON = datetime(2026, 1, 5, 12, tzinfo=UTC)
TEN_SECONDS = timedelta(seconds=10)


def add(*points):
    store.add(store.sample("s", NOON + step * TEN_SECONDS, {"v": value}, "run", step) for step, value in points)


def values(span=timedelta(hours=1)):
    return SeriesReader("s", NOON, NOON + span, TEN_SECONDS).line("v", metric="v", subject="").values


def stored_rows(step_ms):
    return [
        row for block in Block.objects.filter(step_ms=step_ms).order_by("start_ms") for row in decode(block.data).rows()
    ]


@given(st.lists(st.dictionaries(st.sampled_from(["a", "b", "é\n"]), st.integers(-(2**63), 2**63 - 1))))
def test_a_block_gives_back_exactly_what_went_in(rows):
    assert decode(encode(Table.from_rows(rows))).rows() == rows


def test_a_block_in_the_first_layout_stays_readable():
    stored = bytes.fromhex("01789c8b8e564a54d2514a528ad5318ae57a1011cec8c4c4c480130000bb2e04e6")
    assert decode(stored).rows() == [{"a": 300, "b": -1}, {"a": 0}]


def block_of(inflated):
    return b"\x01" + zlib.compress(inflated, 1)


_WHOLE = encode(Table.from_rows([{"a": 1}, {"a": 2}]))
_DAMAGED = {
    "empty": lambda: b"",
    "another layout": lambda: b"\x07" + _WHOLE[1:],
    "cut short": lambda: _WHOLE[:-3],
    "more after its end": lambda: _WHOLE + b"x",
    "a wrong checksum": lambda: _WHOLE[:-1] + bytes([_WHOLE[-1] ^ 1]),
    "no list": lambda: block_of(b"7\n"),
    "names that are numbers": lambda: block_of(b"[[1],0]\n"),
    "a name twice": lambda: block_of(b'[["a","a"],0]\n'),
    "a negative length": lambda: block_of(b"[[],-1]\n"),
    "a length that is no integer": lambda: block_of(b"[[],true]\n"),
    "too few cells": lambda: block_of(b'[["a"],2]\n' + bytes(9)),
    "deep nesting": lambda: block_of(b"[" * 100_000 + b"\n"),
    "endless rows": lambda: block_of(b"[[],1000000000000]\n"),
    "endless cells": lambda: block_of(b'[["a"],1]\n' + bytes(2**26)),
    "an endless header": lambda: block_of(b" " * 2**26),
}


@pytest.mark.parametrize("fault", _DAMAGED)
def test_a_damaged_or_huge_block_is_refused_in_little_memory(fault):
    data = _DAMAGED[fault]()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="history block"):
            decode(data)
        assert tracemalloc.get_traced_memory()[1] < 40 * 2**20
    finally:
        tracemalloc.stop()


def values_of(data):
    (row,) = table_of([(0, 0, 0, data)]).rows()
    return {name: value for name, value in row.items() if not name.startswith("_")}


def test_a_point_keeps_whole_numbers_and_drops_what_is_unknown_or_absurd():
    given = {"a\n": 2.5, "b": -(2**53) + 1, "c": 0, "d": None, "e": float("nan"), "f": float("inf"), "g": 10**400}
    assert values_of(store.sample("s", NOON, given).data) == {"a\n": 2, "b": -(2**53) + 1, "c": 0}


def test_a_point_in_the_first_layout_stays_readable():
    stored = b'[[["x","y"],["v"]],[null,["w"]]]\n' + bytes.fromhex("000000000000f03f 000000000000f87f 0000000000000040")
    assert values_of(stored) == {"x v": 1, "w": 2}


@pytest.mark.usefixtures("db")
class TestStoredSeries:
    def test_packing_changes_no_chart(self):
        add(*((step, step % 7) for step in range(150)))
        before = values()
        store.pack(NOON + timedelta(minutes=25))
        assert (values(), Sample.objects.count(), len(before)) == (before, 30, 150)

    def test_unknown_is_a_gap_and_zero_is_zero(self):
        add((0, 0), (1, None), (2, 5), (3, 5), (40, 6), (41, 6))
        assert values() == [0, None, 5, 5, None, 6, 6]

    def test_shortening_the_interval_leaves_earlier_history_joined_and_outages_as_gaps(self):
        add(*((step, 1) for step in (0, 6, 12, 18, 60, 66, 72, 78, *range(84, 104), 110, 111, 118, 119)))
        assert values() == [*[1] * 4, None, *[1] * 24, None, 1, 1, None, 1, 1]

    def test_after_packing_a_duplicate_changes_nothing_and_a_late_point_fills_its_place(self):
        add((0, 1), (2, 3))
        store.pack(NOON + timedelta(hours=1))
        add((0, 99), (1, 2))
        assert values() == [1, 2, 3]
        store.pack(NOON + timedelta(hours=1))
        assert (values(), Sample.objects.count()) == ([1, 2, 3], 0)

    def test_a_long_range_reads_rollups_which_outlive_the_raw_points(self):
        add((0, 10), (1, 30), (400, 7))
        store.pack(NOON + timedelta(hours=2))
        store.expire(NOON + timedelta(days=8))
        assert (values(timedelta(minutes=30)), values(timedelta(days=7))) == ([20], [20, 7])
        assert decode(bytes(Block.objects.get().data)).rows()[0]["v:max"] == 30
        store.expire(NOON + timedelta(days=400))
        assert not Block.objects.exists()

    def test_a_chart_is_thinned_without_gaining_gaps(self):
        add(*((step, 1) for step in range(2160)))
        assert values(timedelta(hours=6)) == [1] * MAX_POINTS

    def test_a_duplicate_that_is_dated_into_the_next_window_is_stored_once(self):
        add((59, 1))
        store.pack(NOON + timedelta(minutes=10))
        again = store.sample("s", NOON + 61 * TEN_SECONDS, {"v": 1}, "run", 59)
        assert store.contains(again)
        store.add([again])
        store.pack(NOON + timedelta(hours=1))
        assert (len(stored_rows(RAW)), len(stored_rows(WINDOW_MS)), Sample.objects.count()) == (1, 1, 0)

    def test_a_point_that_comes_after_its_windows_points_expired_leaves_the_rollup_alone(self):
        add((0, 10), (1, 30))
        store.pack(NOON + timedelta(hours=1))
        store.expire(NOON + timedelta(days=8))
        add((1, 30))
        store.pack(NOON + timedelta(days=8))
        assert ([row["v"] for row in stored_rows(WINDOW_MS)], stored_rows(RAW)) == ([20], [])

    def test_a_new_window_rewrites_only_the_newest_hours_and_a_finished_day_is_one_block(self):
        def pack_window(number):
            add((60 * number, number))
            store.pack(NOON + timedelta(days=1))
            return dict(Block.objects.filter(step_ms=WINDOW_MS).order_by("start_ms").values_list("start_ms", "data"))

        before = [pack_window(number) for number in (0, 1, 20)][-1]
        after = pack_window(21)
        assert [before[start] == after[start] for start in after] == [True, False]
        assert len(pack_window(71)) == 1
        assert [row["v"] for row in stored_rows(WINDOW_MS)] == [0, 1, 20, 21, 71]

    @pytest.mark.parametrize("seed", range(3))
    def test_the_order_of_arrival_and_the_size_of_a_batch_change_nothing(self, seed, monkeypatch):
        monkeypatch.setattr(packing, "POINTS_PER_BATCH", 7)
        dice = random.Random(seed)
        steps = [60 * window + step for window in (0, 1, 17, 18, 19, 40, 71, 72, 73, 100) for step in (0, 5, 59)]
        arrivals = dice.sample(steps + dice.sample(steps, 10), len(steps) + 10)
        for index in range(0, len(arrivals), size := (2, 5, 20)[seed]):
            add(*((step, step) for step in arrivals[index : index + size]))
            store.pack(NOON + timedelta(days=2))
        assert [row["v"] for row in stored_rows(RAW)] == steps
        rolled = [(row["v"], row["v:max"], row["_first"], row["_last"]) for row in stored_rows(WINDOW_MS)]
        assert rolled == [(first + 21, first + 59, 0, 590) for first in steps[::3]]

    def test_a_batch_that_dies_as_it_writes_leaves_its_points(self, monkeypatch):
        add((0, 1), (1, 2))
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(bulk, "delete", lambda *_: 1 / 0)
            store.pack(NOON + timedelta(hours=1))
        assert (Block.objects.count(), values()) == (0, [1, 2])

    def test_forty_series_are_packed_in_as_many_queries_as_two(self):
        def queries(count, at):
            store.add(store.sample(f"node:{number}", at, {"a power_watts": 1}) for number in range(count))
            with CaptureQueriesContext(connection) as captured:
                store.pack(at + timedelta(hours=1))
            return len(captured)

        queries(1, NOON)
        assert queries(2, NOON + timedelta(days=1)) == queries(40, NOON + timedelta(days=2))

    def test_packing_and_expiry_stop_when_their_time_is_up_and_go_on_next_time(self, monkeypatch):
        monkeypatch.setattr(packing, "POINTS_PER_BATCH", 2)
        monkeypatch.setattr(store, "BLOCKS_PER_DELETE", 2)
        add(*((60 * window, window) for window in range(5)))
        run_throttled(packing.steps(store.to_ms(NOON + timedelta(hours=1))), seconds=0)
        assert (Sample.objects.count(), values()) == (3, [0, 1, 2, 3, 4])
        run_throttled(packing.steps(store.to_ms(NOON + timedelta(hours=1))), seconds=60)
        run_throttled(store.expiry_steps(NOON + timedelta(days=8)), seconds=0)
        assert (Sample.objects.count(), [row["v"] for row in stored_rows(RAW)]) == (0, [2, 3, 4])

    def test_what_is_stored_levels_off_at_the_retention_that_is_set(self, settings):
        settings.RAW_RETENTION, settings.ROLLUP_RETENTION, counts = timedelta(days=2), timedelta(days=4), []
        for day in range(9):
            add((8640 * day, day))
            store.pack(now := NOON + timedelta(days=day, hours=1))
            store.expire(now)
            counts.append((len(stored_rows(RAW)), len(stored_rows(WINDOW_MS))))
        assert counts[4:] == [(2, 5)] * 5

    def test_damage_is_a_gap_and_does_not_stop_packing(self):
        add((0, 1), (60, 2))
        store.pack(NOON + timedelta(hours=1))
        Block.objects.filter(step_ms=RAW, start_ms=store.to_ms(NOON)).update(data=b"\x01junk")
        add((1, 3), (2, 4))
        Sample.objects.filter(sequence=2).update(data=b"[[null,[]]]\n12345678")
        assert values() == [3, 2]
        store.pack(NOON + timedelta(hours=1))
        assert (values(), Sample.objects.count()) == ([3, 2], 0)

    def test_a_series_that_keeps_inventing_columns_keeps_its_steady_ones(self, monkeypatch):
        monkeypatch.setattr(codec, "MAX_CELLS", 200)
        store.add(store.sample("s", NOON + step * TEN_SECONDS, {"v": step, f"a{step}": 1}) for step in range(20))
        store.pack(NOON + timedelta(hours=1))
        assert values() == list(range(20))


def test_packing_and_expiry_write_nothing_while_no_points_arrive(db):
    add((0, 1))
    store.pack(NOON + timedelta(minutes=10))
    with CaptureQueriesContext(connection) as queries:
        store.pack(NOON + timedelta(hours=1))
        store.expire(NOON + timedelta(hours=1))
    assert {query["sql"].split()[0] for query in queries} == {"SELECT"}


def test_a_window_counts_as_packed_even_if_packing_stopped_after_its_last_batch(db):
    add((0, 1))
    end = NOON + timedelta(minutes=10)
    next(packing.steps(store.to_ms(end)))
    store.pack(end)
    assert packing.packed_until_ms() == store.to_ms(end)


def test_rollups_are_read_from_any_window_of_a_day_that_is_in_two_blocks(db):
    times_ms = store.to_ms(NOON) + WINDOW_MS * np.arange(-3, 3)
    rollups.write("s", times_ms, {"v": np.arange(6.0)})
    assert Block.objects.count() == 2
    for first, start_ms in enumerate(times_ms.tolist()):
        rollup = rollups.RollupReader(["s"], ["v"], start_ms, start_ms + 6 * WINDOW_MS).of("s")
        assert rollup.columns["v"].tolist() == list(range(first, 6))
