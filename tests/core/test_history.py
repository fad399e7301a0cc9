from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.history import store
from core.history.codec import Table, decode, encode
from core.history.query import MOST_POINTS, Stretch
from core.models import Block, Sample

NOON = datetime(2026, 1, 5, 12, tzinfo=UTC)
TEN_SECONDS = timedelta(seconds=10)


def add(*points):
    store.add(store.sample("s", NOON + step * TEN_SECONDS, {"v": value}, "run", step) for step, value in points)


def values(span=timedelta(hours=1)):
    return Stretch("s", NOON, NOON + span, TEN_SECONDS).line("v", metric="v", subject="").values


@given(st.lists(st.dictionaries(st.sampled_from(["a", "b", "é\n"]), st.integers(-(2**63), 2**63 - 1))))
def test_a_block_gives_back_exactly_what_went_in(rows):
    assert decode(encode(Table.from_rows(rows))).rows() == rows


def test_a_block_in_the_first_layout_stays_readable():
    stored = bytes.fromhex("01789c8b8e564a54d2514a528ad5318ae57a1011cec8c4c4c480130000bb2e04e6")
    assert decode(stored).rows() == [{"a": 300, "b": -1}, {"a": 0}]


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
        assert values(timedelta(hours=6)) == [1] * MOST_POINTS
