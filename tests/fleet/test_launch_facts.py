import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from fleet.models import Engine
from gpulse.protocol.report import LaunchFacts


@pytest.fixture
def node(rig):
    return rig.node()


@pytest.fixture
def facts(node):
    facts = LaunchFacts(engine_id=node.launch(kind="sglang").id, config_json="{}", weight_bytes=9, startup_lines=["a"])
    node.send(node.report(launch_facts=[facts]))
    return facts


def test_facts_are_kept_on_the_engine_and_out_of_the_nodes_report(node, facts):
    assert node.row.report.launch_facts == []
    node.send()
    assert (Engine.objects.get().facts, Engine.objects.get().launch.engine) == (facts, "sglang")


def test_repeated_facts_write_nothing(node, facts):
    with CaptureQueriesContext(connection) as queries:
        node.send(node.report(launch_facts=[facts]))
    assert not [query for query in queries if query["sql"].startswith('UPDATE "fleet_engine"')]


def test_emptier_facts_take_nothing_away(node, facts):
    node.send(node.report(launch_facts=[LaunchFacts(engine_id=facts.engine_id, startup_lines=["b"])]))
    assert Engine.objects.get().facts == facts.model_copy(update={"startup_lines": ["a", "b"]})


def test_a_node_cannot_give_facts_about_anothers_engine(rig, facts):
    other = rig.node("gpu-2")
    other.send(other.report(launch_facts=[LaunchFacts(engine_id=facts.engine_id, weight_bytes=1)]))
    assert Engine.objects.get().facts == facts
