"""Our reading of a metrics page, held against prometheus_client's."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from gpulse.clients.metrics import samples_named
from tests.support.scripted_server import recorded


def read(page, *names):
    return [(sample.name, sample.labels, sample.value) for sample in samples_named(page, names)]


def test_every_series_of_a_recorded_page_is_read_as_the_library_reads_it():
    page = recorded("metrics-loaded.txt")
    theirs = [sample[:3] for family in text_string_to_metric_families(page) for sample in family.samples]
    assert len(theirs) > 300
    assert read(page, *(name for name, _, _ in theirs)) == theirs


@settings(max_examples=60)
@given(st.lists(st.text('ab n\\"\n{},=#é'), min_size=2, max_size=2), st.floats(-1e15, 1e15))
def test_whatever_the_library_writes_is_read_back(values, number):
    registry = CollectorRegistry()
    Gauge("load", "", ["a", "b"], registry=registry).labels(*values).set(number)
    [(_, labels, value)] = read(generate_latest(registry).decode(), "load")
    assert labels == dict(zip("ab", values, strict=True)) and math.isclose(value, number)


@pytest.mark.parametrize(
    "line", ['up{a="1",} 2', 'up { a = "1" }\t2 1700000000', 'up{a="1"}2', 'up{a="1"} 2 # {b="c"} 3']
)
def test_the_rarer_spellings_are_read(line):
    assert read(line, "up") == [("up", {"a": "1"}, 2)]


@pytest.mark.parametrize("line", ['up{a="1" 2', "up{a=1} 2", 'up{a="1" b="2"} 2', 'up{a="1"}', "up +Inf", "upper 2"])
def test_a_line_that_is_broken_or_of_another_name_is_passed_over(line):
    assert read(f"{line}\nup 5", "up", "up_time") == [("up", {}, 5)]
