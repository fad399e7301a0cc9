"""The right answers to what fuzzing has found. The inputs in `tools/fuzz/found/` are also tried whole."""

import gzip

import pytest

from gpulse.clients.metrics import sums_by_field
from gpulse.diagnosis.logs.decoding import decode
from tools.fuzz.targets import FOUND


@pytest.mark.parametrize("name", ["number-too-large-for-a-float", "space-inside-a-name"])
def test_a_bad_line_of_metrics_costs_only_itself(name):
    page = (FOUND / "metrics" / name).read_text() + "tgi_queue_size 2\n"
    assert sums_by_field(page, {"tgi_queue_size": "waiting"}) == {"waiting": 2}


def texts_when_cut_near_the_end(data):
    """Past the first 8 KiB, which are read as one to tell the format."""
    assert len(data) > 9000
    return {"".join(decode([data[:cut], data[cut:]])) for cut in range(len(data) - 60, len(data))}


def test_dockers_frame_is_removed_where_it_lies_across_two_pieces():
    assert texts_when_cut_near_the_end(b"\2\0\0\0\0\0\0\6error\n" * 700) == {"error\n" * 700}


def test_zeros_after_a_gzip_member_are_not_damage_where_a_piece_begins_with_them():
    assert texts_when_cut_near_the_end((gzip.compress(b"error\n") + bytes(4)) * 400) == {"error\n" * 400}
