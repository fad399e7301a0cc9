import pytest

from gpulse.capacity.forecast.schemas import ReplicaCapacity
from gpulse.capacity.what_if.impact import EndpointBaseline, ReplicaLocation, impact_of
from gpulse.capacity.what_if.schemas import WhatIfScenario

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
