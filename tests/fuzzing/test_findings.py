"""The right answers to what fuzzing has found. The inputs in `fuzz/found/` are also tried whole."""

import pytest

from clients.metrics import sums_by_field
from fuzz.targets import FOUND


@pytest.mark.parametrize("name", ["number-too-large-for-a-float", "space-inside-a-name"])
def test_a_bad_line_of_metrics_costs_only_itself(name):
    page = (FOUND / "metrics" / name).read_text() + "tgi_queue_size 2\n"
    assert sums_by_field(page, {"tgi_queue_size": "waiting"}) == {"waiting": 2}
