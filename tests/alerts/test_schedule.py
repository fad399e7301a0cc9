import random
from collections import Counter
from datetime import timedelta

import pytest
from django.db import OperationalError

from gpulse.alerts.evaluation import evaluate as evaluation
from gpulse.alerts.evaluation import schedule
from gpulse.alerts.evaluation.evaluate import evaluate
from gpulse.alerts.models import Incident, PendingAlert, RuleState
from gpulse.common.sizes import GIB
from gpulse.protocol import report as schema
from tests.support.rig import gpu, process


@pytest.fixture
def looks(monkeypatch):
    """The names of the nodes that each pass gave to the rules."""

    class Onlooker:
        name, waits_for_pending = "onlooker", False

        def evaluate(self, context):
            passes.append([node.name for node in context.snapshot.nodes])
            return {}

    passes = []
    monkeypatch.setattr(evaluation, "RULES", [*evaluation.RULES, Onlooker()])
    return passes


def fleet(rig, count):
    for number in range(count):
        node = rig.node(f"n{number}", uptime_seconds=86_400)
        node.gpus = [gpu(f"GPU-{number}-0", pcie_width=16)]
    return rig.nodes


def test_quiet_nodes_take_turns_however_their_gauges_move(rig, looks):
    nodes = fleet(rig, 4)
    rig.run(10)
    looks.clear()
    for step in range(2 * schedule.QUIET_NODE_SECONDS // 10):
        for number, node in enumerate(nodes):
            readings = {"utilization_percent": step, "power_watts": 100 + step, "temperature_celsius": 40 + step}
            node.gpus = [gpu(f"GPU-{number}-0", [process(step, name="train", pid=step)], pcie_width=16, **readings)]
        rig.run(10, step=10)
    assert Counter(name for one in looks for name in one) == {node.name: 2 for node in nodes}


def test_a_fault_is_seen_with_its_report_and_opens_when_it_has_lasted(rig):
    node = fleet(rig, 2)[0]
    rig.run(10)
    node.gpus = [gpu("GPU-0-0", status="lost")]
    node.send()
    assert rig.seconds_until(PendingAlert.objects.exists) == 1
    assert rig.seconds_until(rig.open) == 30


def test_more_than_a_pass_can_take_is_left_for_the_next(rig, looks, monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_PER_PASS", 2)
    fleet(rig, 5)
    rig.run(3, step=1)
    assert looks[:2] == [["n0", "n1"], ["n2", "n3"]]
    assert "n4" in looks[2] and len(looks[2]) <= 2  # another node's turn in the round may fall on that second


def test_a_pass_that_the_database_broke_off_is_made_again(rig, monkeypatch):
    node = fleet(rig, 1)[0]
    rig.run(10)
    node.events = [schema.XidEvent(id="x", at=rig.now.timestamp(), xid=79, gpu_uuid="GPU-0-0")]
    node.send()

    def fail(*arguments):
        raise OperationalError

    with monkeypatch.context() as patch, pytest.raises(OperationalError):
        patch.setattr(evaluation, "notify", fail)
        evaluate(rig.now)
    evaluate(rig.now)
    assert [incident.rule for incident in rig.open()] == ["xid"]


def test_a_node_that_is_not_looked_at_keeps_its_incident_and_memory_and_a_removed_one_loses_them(rig, looks):
    kept, removed = fleet(rig, 2)
    rig.run(10)
    kept.gpus, removed.gpus = [gpu("GPU-0-0", status="lost")], [gpu("GPU-1-0", status="lost")]
    rig.run(60)
    rig.nodes.pop().row.delete()
    evaluate(rig.now)
    assert looks[-1] == []
    assert [incident.node for incident in rig.open()] == ["n0"]
    assert set(RuleState.objects.values_list("subject", flat=True)) == {f"node:{kept.row.pk}"}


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
            node.gpus = [node.gpus[0].model_copy(update={field: chance.choice(values)})]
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
def test_judging_the_whole_fleet_finds_nothing_that_the_agenda_missed(rig, seed):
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
        evaluate(rig.now, everything=True)
        assert _judgements() == found
        rules |= {rule for rule, *_ in found[0]}
        rig.now += timedelta(seconds=chance.random())
    assert len(rules) >= 4
