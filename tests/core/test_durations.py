from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulse.common.durations import format_duration, parse_duration


@pytest.mark.parametrize("typed", ["90s", "90", 90, "1m30s", "1.5m", " 90 S ", "1 min 30 seconds", "90000ms"])
def test_a_duration_means_the_same_however_it_is_typed(typed):
    assert parse_duration(typed) == timedelta(seconds=90)


@pytest.mark.parametrize("typed", ["", "soon", "-5s", "1,5m", "5 parsecs", "1m30", "999999999d", True])
def test_anything_else_is_refused(typed):
    with pytest.raises(ValueError, match="must be"):
        parse_duration(typed)


@given(st.integers(0, 10**10))
def test_a_formatted_duration_reads_back_the_same(milliseconds):
    assert parse_duration(format_duration(timedelta(milliseconds=milliseconds))) == timedelta(milliseconds=milliseconds)
