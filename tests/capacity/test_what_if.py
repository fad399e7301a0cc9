from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity.forecast.fleet import base_forecasts
from gpulse.capacity.forecast.schemas import ReplicaCapacity
from gpulse.capacity.what_if.impact import EndpointBaseline, ReplicaLocation, impact_of
from gpulse.capacity.what_if.planner import WhatIfPlanner
from gpulse.capacity.what_if.schemas import WhatIfScenario
from tests.capacity.fleets import node_with, serve

SWEPT = ReplicaCapacity(basis="sweep", low=10, expected=10, high=10, explanation="")
FLOOR = SWEPT.model_copy(update={"basis": type(SWEPT.basis).AT_LEAST})


def seats(*nodes, **fields):
    return [ReplicaLocation(frozenset(names), **fields) for names in nodes]


@pytest.mark.parametrize(
    ("placed", "known", "asked", "expected"),
    [
        (seats("a", "b", "c"), {}, {"node": "a"}, ("fine", 2, 0, 0)),
        (seats("a", "b"), {}, {"node": "a"}, ("overloaded", 1, 1, 1)),
        (seats("a", "b"), {}, {"growth": 1.5}, ("tight", 2, 1, 1)),
        (seats("a", "b"), {}, {"growth": 1.5, "headroom_percent": 0}, ("fine", 2, 0, 0)),
        (seats("ab", "ac"), {}, {"node": "a"}, ("down", 0, 2, 2)),
        (seats("a", "b", "c"), {"min_ready": 3}, {"node": "a"}, ("below-min-ready", 2, 1, 1)),
        (seats("a") + seats("b", is_ready=False), {"peak": 1}, {"node": "a"}, ("below-min-ready", 1, 0, 0)),
        (seats("b", "c") + seats("a", serves=False, part="router"), {}, {"node": "a"}, ("down", 2, 0, 0)),
        (seats("", "b"), {}, {"node": "a"}, ("cannot-tell", 2, 0, 0)),
        (seats("a", "b"), {"capacity": FLOOR}, {"node": "a"}, ("cannot-tell", 1, 0, 1)),
        (seats("a", "b"), {"capacity": FLOOR}, {"growth": 1.5}, ("fine", 2, 0, 0)),
        (seats("a"), {"capacity": None, "peak": None}, {"node": "a"}, ("down", 0, 1, None)),
    ],
)
def test_an_endpoint_in_a_scenario(placed, known, asked, expected):
    known = {"peak": 12, "capacity": SWEPT} | known
    found = impact_of(
        EndpointBaseline("chat", sum(seat.serves for seat in placed), placed, **known), WhatIfScenario(**asked)
    )
    assert (found.verdict, found.replicas_left, found.replicas_to_add, found.replicas_to_add_at_most) == expected


@pytest.mark.parametrize("spare", [0, 3, 8])
def test_a_page_is_a_part_of_the_whole_answer(rig, spare):
    for number, sizes in enumerate(([1], [2, 2], [4, 1], [2], [1, 1])):
        node, indexes = node_with(rig, sum(sizes), f"gpu-{number}"), iter(range(8))
        for size in sizes:
            serve(rig, node, list(islice(indexes, size)), f"model-{len(rig.servers)}", probe="passive")
    node_with(rig, spare, "spare")
    rig.run(20, 10)
    planner, scenario = WhatIfPlanner(load_snapshot(rig.now)), WhatIfScenario(node="gpu-1")
    losses, impacts = planner.node_losses(WhatIfScenario()).items, planner.what_if(scenario).items
    crowded = {0: ["gpu-1", "gpu-2", "gpu-4", "gpu-0", "gpu-3"], 3: ["gpu-1", "gpu-2"], 8: []}[spare]
    assert [loss.node for loss in losses if loss.has_room is False] == crowded
    assert [loss.node for loss in losses[: len(crowded)]] == crowded
    for shown in (slice(0, 1), slice(1, 3), slice(4, 9)):
        assert planner.node_losses(WhatIfScenario(), shown).items == losses[shown]
        assert planner.what_if(scenario, shown).items == impacts[shown]


def test_the_table_of_nodes_agrees_with_each_nodes_own_scenario(rig, monkeypatch):
    nodes = [node_with(rig, count, f"gpu-{number}") for number, count in enumerate((4, 4, 3))]
    for number, (node, indexes) in enumerate(((0, [0]), (0, [1, 2]), (1, [0]), (1, [1]), (2, [0, 1]))):
        serve(rig, nodes[node], indexes, f"model-{number}", probe="passive")
    rig.run(20, 10)
    snapshot = load_snapshot(rig.now)
    forecasts = base_forecasts(snapshot)
    monkeypatch.setattr("gpulse.capacity.what_if.planner.base_forecasts", lambda snapshot: forecasts)
    endpoint = st.fixed_dictionaries(
        {
            "peak": st.none() | st.integers(0, 40),
            "capacity": st.sampled_from([None, SWEPT, FLOOR]),
            "nodes": st.lists(st.sampled_from([node.name for node in nodes]), min_size=1, max_size=3),
        }
    )

    @settings(max_examples=25, deadline=None)
    @given(st.lists(endpoint, min_size=5, max_size=5), st.sampled_from([0.5, 1, 2]), st.integers(0, 4))
    def check(endpoints, growth, offset):
        baselines = (
            EndpointBaseline(
                f"model-{number}",
                len(drawn["nodes"]),
                seats(*([name] for name in drawn["nodes"])),
                peak=drawn["peak"],
                capacity=drawn["capacity"],
            )
            for number, drawn in enumerate(endpoints)
        )
        monkeypatch.setattr("gpulse.capacity.what_if.planner._baseline", lambda *_: next(baselines))
        planner = WhatIfPlanner(snapshot)
        for loss in planner.node_losses(WhatIfScenario(growth=growth)).items:
            scenario = WhatIfScenario(node=loss.node, growth=growth)
            detail = planner.what_if(scenario).items
            assert [impact for impact in detail if impact.replicas_left != impact.replicas] == loss.endpoints
            assert planner.what_if(scenario, shown := slice(offset, offset + 2)).items == detail[shown]
            places = [place for impact in detail for place in impact.places]
            assert len(places) == len(set(places))

    check()
