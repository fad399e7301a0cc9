import json
import os
import subprocess
import sys

import pytest

from fleet.ingest.queue import unwrap
from gpulse.protocol.envelope import Envelope
from gpulse.protocol.report import Report
from gpulse.protocol.report_size import report_json
from tests.support.services import redis_server
from tools.perf.load import usage
from tools.perf.load.browsers import MIX, delays, kinds_of_pages
from tools.perf.load.exporters import series_of
from tools.perf.load.figures import Figure, growth_a_minute, percentile
from tools.perf.load.nodes import Node, Server, mark_of
from tools.perf.load.reporters import Messages


def test_a_figure_on_its_bound_or_without_a_value_misses():
    met = [Figure("x", value, "s", ("under", 2)).is_met for value in (1.99, 2, None)]
    assert met == [True, False, False]
    assert Figure("x", 1, "", ("at most", 1)).is_met
    assert Figure("x", 1).is_met is None
    assert "MISSED: under 2 s" in Figure("x", 3, "s", ("under", 2)).as_text()


def test_percentiles_go_by_nearest_rank():
    assert [percentile(range(40, 0, -1), percent) for percent in (50, 95, 100)] == [20, 38, 40]
    assert percentile([], 95) is None


def test_a_leak_is_growth_and_a_single_step_is_not():
    times = range(0, 601, 10)
    assert growth_a_minute([(at, 100 + at / 20) for at in times]) == pytest.approx(3)
    assert growth_a_minute([(at, 100 + 30 * (at > 300)) for at in times]) == 0


def test_a_report_waits_until_its_mark_or_a_later_one_is_shown():
    sent = [(100, 7), (110, 8), (120, 9), (130, 10)]
    seen = [(99, mark_of(6)), (101, mark_of(7)), (122, mark_of(9))]
    assert delays(sent, seen, until=135) == [1, 12, 2, 5]


def test_fifty_browsers_are_the_stated_mix():
    kinds = kinds_of_pages(50)
    assert {kind: kinds.count(kind) for kind in kinds} == MIX


def test_the_cpu_of_a_child_that_has_ended_is_counted():
    before = usage.cpu_seconds(os.getpid())
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.2: pass"], check=True)
    assert usage.cpu_seconds(os.getpid()) - before >= 0.15


@pytest.mark.parametrize("number", range(6))
def test_a_report_is_the_text_that_the_agent_would_write(number):
    node = Node(number, Server(8000, 1e9) if number < 2 else None)
    for text in (node.report(1.8e9 + 0.5 + step) for step in range(5)):
        assert report_json(Report.model_validate_json(text)) == text


def test_prometheus_is_given_the_readings_of_the_report():
    gpu = json.loads(Node(0).report(1.8e9))["gpus"][5]
    readings = (node := Node(0)).read(1.8e9)
    values = {series: float(str(value) % readings) for series, value in series_of(node.form(as_sent=False))}
    for field in ("power_watts", "memory_used_bytes", "pcie_width", "ecc_enabled"):
        assert values[f'node_gpus_{field}{{gpus="{gpu["uuid"]}"}}'] == gpu[field]


def test_a_message_is_one_that_the_worker_takes():
    envelope = Envelope.seal("sim-00000", "key", Node(0).report(1.8e9))
    with redis_server() as url:
        assert unwrap(Messages.learn(url).of(envelope, "id", "tag")) == envelope
