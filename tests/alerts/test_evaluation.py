"""When rules run, and what a new rule needs."""

import random
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise

import pytest
from django.db import OperationalError, connection
from django.test.utils import CaptureQueriesContext

from endpoints import tasks as endpoint_tasks
from gpulse.alerts import tasks
from gpulse.alerts.evaluation import evaluate as evaluation
from gpulse.alerts.evaluation.evaluate import evaluate
from gpulse.alerts.incidents.charts import copy_charts, copy_of
from gpulse.alerts.models import Incident, PendingAlert, RuleState, Severity
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules import RULES
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext
from gpulse.common.sizes import GIB
from gpulse.core import heartbeats
from gpulse.protocol import report as schema
from tests.support.rig import gpu, process


class RackPower:
    """A rule about a reading that changes all the time, with a kind of subject that no other rule has."""

    name = "rack-power"
    waits_for_pending = True
    thresholds = {"limit_watts": Threshold(1000, "What a rack may draw")}

    def __init__(self):
        self.runs = []

    def evaluate(self, context):
        self.runs.append(context.now)
        racks = {}
        for node in context.snapshot.nodes:
            racks.setdefault(node.labels["rack"], []).append(node)
        return {f"rack:{rack}": self._verdict(rack, nodes, context) for rack, nodes in racks.items()}

    def _verdict(self, rack, nodes, context):
        watts = sum(reading.power_watts or 0 for node in nodes for reading in node.listed_gpus)
        if watts <= context.limit(self, "limit_watts"):
            return NoFinding.CLEAR
        return AlertFinding(
            "over-limit",
            Severity.WARNING,
            f"Rack {rack} draws too much",
            [f"It draws {watts:g} W."],
            "Move work to another rack.",
            figures={"power_watts": watts},
            node=nodes[0].name,
        )


@pytest.fixture
def new_rule():
    RULES.append(rule := RackPower())
    yield rule
    RULES.remove(rule)


def fleet(rig, count):
    for number in range(count):
        node = rig.node(f"n{number}", uptime_seconds=86_400)
        node.gpus, node.labels = [gpu(f"GPU-{number}-0", pcie_width=16)], {"rack": "r1"}
    return rig.nodes


def draw(nodes, watts):
    for number, node in enumerate(nodes):
        node.gpus = [gpu(f"GPU-{number}-0", power_watts=watts)]
        node.send()


def test_a_rule_needs_only_its_line_in_the_registry_to_page_be_shown_and_be_tuned(rig, pager, new_rule, as_role):
    nodes, viewer = fleet(rig, 2), as_role("viewer")
    rig.run(10)
    draw(nodes, 600)
    assert rig.seconds_until(rig.open, step=5) == 35
    rig.run(10)
    assert pager.heard() == [("rack-power", "open")]
    assert pager.last["labels"]["rack"] == "r1"

    copy_charts(rig.now)
    [incident] = rig.open()
    assert copy_of(incident).lines
    assert "Rack r1 draws too much" in viewer.get("/incidents").text
    assert "Power, W" in viewer.get(f"/incidents/{incident.pk}").text
    assert "What a rack may draw" in viewer.get("/api/v1/rules").text

    rig.configure(rules={"rack-power": {"limit_watts": 2000}})
    rig.run(20)
    assert pager.heard()[1:] == [("rack-power", "resolved")]


@pytest.mark.parametrize("tick_seconds", [1, 1.07])
def test_every_rule_runs_at_least_every_ten_seconds(rig, new_rule, tick_seconds):
    for tick in range(30):
        rig.evaluator.run(rig.now + timedelta(seconds=tick * tick_seconds))
    gaps = [(later - earlier).total_seconds() for earlier, later in pairwise(new_rule.runs)]
    assert len(gaps) >= 2 and all(9 < gap <= 10 for gap in gaps)


@pytest.mark.parametrize("phase", [1, 8])
def test_an_alert_fires_its_pending_time_after_the_report_wherever_that_falls_between_full_passes(rig, phase):
    [node] = fleet(rig, 1)
    rig.configure(pending="13s")
    rig.run(1 + phase, step=1)
    node.gpus = [gpu("GPU-0-0", remap_pending=True)]
    node.send()
    node.is_reporting = False
    assert rig.seconds_until(rig.open) == 13


@pytest.mark.parametrize("phase", [2, 7])
def test_an_alert_about_load_fires_its_pending_time_after_the_check_that_showed_it(rig, phase):
    rig.configure(rules={"saturation": {"pending": "13s"}})
    rig.run(phase, step=1)
    server = rig.endpoint(stuck_after="30s")
    server.running, server.waiting, server.tokens_per_second = 1, 40, 10
    rig.seconds_until(lambda: rig.state() == "saturated")
    assert rig.seconds_until(rig.open) == 13


def test_a_lost_gpu_is_seen_with_its_report_and_opens_when_it_has_lasted(rig):
    node = fleet(rig, 2)[0]
    rig.run(10)
    node.gpus = [gpu("GPU-0-0", status="lost")]
    node.send()
    assert rig.seconds_until(PendingAlert.objects.exists) == 1
    assert rig.seconds_until(rig.open) == 30


def test_a_pass_that_the_database_broke_off_is_made_again(rig, monkeypatch):
    [node] = fleet(rig, 1)
    node.gpus = [gpu("GPU-0-0", ecc_uncorrected_volatile=0)]
    rig.run(10)
    node.gpus = [gpu("GPU-0-0", ecc_uncorrected_volatile=1)]
    node.send()

    def fail(*arguments):
        raise OperationalError

    with monkeypatch.context() as patch, pytest.raises(OperationalError):
        patch.setattr(evaluation, "notify", fail)
        rig.evaluator.run(rig.now)
    rig.evaluator.run(rig.now)
    assert [incident.rule for incident in rig.open()] == ["ecc-errors"]


def test_a_failing_state_job_stops_the_heartbeat(rig, monkeypatch):
    rig.endpoint()
    monkeypatch.setattr(endpoint_tasks, "refresh_states", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tasks.evaluate_fleet()
    assert heartbeats.last_beat(heartbeats.EVALUATION) is None


def test_passes_over_an_unchanged_fleet_write_nothing(rig):
    [node] = fleet(rig, 1)
    node.gpus = [gpu("GPU-0-0", [process(70, node.launch())], pcie_width=16, ecc_uncorrected_volatile=0)]
    rig.endpoint(url="http://n0:8000")
    rig.run(20)
    with CaptureQueriesContext(connection) as queries:
        rig.evaluator.run(rig.now)
        evaluate(rig.now)
    assert not [query for query in queries if query["sql"].startswith(("INSERT", "UPDATE", "DELETE"))]


def test_a_removed_node_loses_its_incident_and_its_rule_state(rig):
    kept, removed = fleet(rig, 2)
    rig.run(10)
    kept.gpus, removed.gpus = [gpu("GPU-0-0", status="lost")], [gpu("GPU-1-0", status="lost")]
    rig.run(60)
    rig.nodes.pop().row.delete()
    evaluate(rig.now)
    assert [incident.node for incident in rig.open()] == ["n0"]
    assert set(RuleState.objects.values_list("subject", flat=True)) == {f"node:{kept.row.pk}"}


def test_a_lost_gpu_that_works_in_another_node_has_recovered(rig):
    first, second = fleet(rig, 2)
    rig.run(10)
    moved, first.gpus = first.gpus, []
    rig.run(60)
    [incident] = rig.open("gpu-lost")
    second.gpus += moved
    rig.run(20)
    assert Incident.objects.get(pk=incident.pk).is_recovered


def _upset(rig, servers, chance):
    number = chance.randrange(len(rig.nodes))
    node, server = rig.nodes[number], servers[number]
    engine = node.engines[0] if node.engines else None
    match chance.randrange(9):
        case 0:
            node.is_reporting = not node.is_reporting
        case 1 if engine:
            node.end(engine, was_ready=True)
            node.gpus = [gpu(f"GPU-{number}-0", pcie_width=16)]
        case 1:
            engine = node.launch(chance.choice([0.5, 0.9, 0.99]), age=0)
            node.gpus = [gpu(f"GPU-{number}-0", [process(70, engine)], pcie_width=16)]
        case 2:
            holders = [process(70, engine), process(chance.choice([0, 9]), name="train", pid=7)]
            node.gpus = [gpu(f"GPU-{number}-0", holders, pcie_width=16)]
        case 3:
            field, values = chance.choice([
                ("status", ["ok", "lost"]),
                ("pcie_width", [8, 16]),
                ("remap_pending", [True, False]),
                ("throttle_reasons", [["software-power-cap"], ["hardware-thermal"]]),
                ("ecc_uncorrected_volatile", range(5)),
            ])  # fmt: skip
            node.gpus = [replace(node.gpus[0], **{field: chance.choice(values)})]
        case 4:
            node.events.append(schema.XidEvent(id=f"x{next(rig.numbers)}", at=rig.now.timestamp(), xid=48))
        case 5:
            disk = schema.Disk(path="/", total_bytes=900 * GIB, free_bytes=chance.choice([2, 800]) * GIB)
            node.host = node.host.model_copy(update={"disks": [disk]})
        case 6:
            server.close_port()
        case 7:
            server.metrics_fields = {"memory_utilization": chance.choice([0.5, 0.99])}
        case _:
            server.health = type(server)().health


def _judgements():
    incidents = Incident.objects.filter(resolved_at=None).values_list("rule", "subject", "cause")
    return sorted(incidents), sorted(PendingAlert.objects.values_list("rule", "subject"))


@pytest.mark.parametrize("seed", range(3))
def test_checking_every_subject_finds_nothing_that_the_cheap_first_tests_left_out(rig, seed, monkeypatch):
    chance, servers, rules = random.Random(seed), [], set()
    for number, node in enumerate(fleet(rig, 4)):
        if number:
            node.gpus = [gpu(f"GPU-{number}-0", [process(70, node.launch(0.9))], pcie_width=16)]
        settings = {} if number else {"node": node.name, "launch": "vllm serve m --gpu-memory-utilization 0.99"}
        servers.append(rig.endpoint(f"e{number}", f"http://n{number}:8000", **settings))
    for _ in range(40):
        _upset(rig, servers, chance)
        rig.run(10, step=10)
        found = _judgements()
        with monkeypatch.context() as patch:
            patch.setattr(RuleContext, "nodes_among", lambda context, *_: context.snapshot.nodes)
            patch.setattr(RuleContext, "endpoints_to_check", lambda context, *_: context.snapshot.endpoints)
            evaluate(rig.now)
        assert _judgements() == found
        rules |= {rule for rule, *_ in found[0]}
        rig.now += timedelta(seconds=chance.random())
    assert len(rules) >= 4
