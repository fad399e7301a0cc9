"""Plays a scenario over the whole fleet, and shares out the free GPUs among the endpoints that need them."""

from collections.abc import Iterable
from functools import cached_property
from itertools import islice

from endpoints.linking.node_names import NodesByName
from endpoints.models import State
from endpoints.snapshot import EndpointView, FleetSnapshot, ReplicaView
from endpoints.state.status import READY_STATES
from gpulse.capacity.forecast.endpoint import ForecastInputs
from gpulse.capacity.forecast.inputs import load_inputs, serving_replicas
from gpulse.capacity.placement.request import PlacementRequest
from gpulse.capacity.placement.schemas import Placement, ReplicaPlacement
from gpulse.capacity.placement.search import PlacementSearch
from gpulse.capacity.what_if.impact import EndpointBaseline, ReplicaLocation, impact_of
from gpulse.capacity.what_if.schemas import EndpointImpact, NodeLoss, WhatIf, WhatIfScenario, WhatIfVerdict
from gpulse.common.errors import InputError
from gpulse.diagnosis.memory import fit

_SATURATED = "Requests queued last week, so its real peak is higher than the one that it served."


class WhatIfPlanner:
    """Loaded once, to be asked several questions."""

    def __init__(self, picture: FleetSnapshot) -> None:
        self._picture = picture
        self._views = {view.row.name: view for view in picture.endpoints}
        self._wishes: dict[str, PlacementRequest | Placement] = {}
        self._places: dict[str, list[ReplicaPlacement]] = {}
        nodes, subjects = NodesByName.of(picture.nodes), load_inputs(picture.endpoints, picture.now)
        self._standings = [_baseline(view, one, nodes) for view, one in zip(picture.endpoints, subjects, strict=True)]
        named = {node for standing in self._standings for seat in standing.seats for node in seat.nodes}
        self.nodes = sorted(named | nodes.keys())

    def what_if(self, scenario: WhatIfScenario) -> WhatIf:
        self._check_node(scenario)
        outcomes = self._play(self._standings, scenario)
        return WhatIf(items=outcomes, count=len(outcomes), scenario=scenario, assumptions=_assumptions(scenario))

    def node_losses(self, scenario: WhatIfScenario) -> list[NodeLoss]:
        """The scenario's node, or else each node in turn, the worst first."""
        self._check_node(scenario)
        nodes = [scenario.node] if scenario.node else self.nodes
        losses = [self._loss(scenario.model_copy(update={"node": node})) for node in nodes]
        return sorted(losses, key=lambda one: (one.verdict.rank, one.has_room is not False, -one.replicas_lost))

    def _check_node(self, scenario: WhatIfScenario) -> None:
        if scenario.node and scenario.node not in self.nodes:
            raise InputError(f"there is no node called {scenario.node}")

    def _loss(self, scenario: WhatIfScenario) -> NodeLoss:
        outcomes = self._play((one for one in self._standings if one.is_on(scenario.node)), scenario)
        rooms = {one.has_room(one.replicas_to_add) for one in outcomes if one.replicas_to_add}
        return NodeLoss(
            node=scenario.node,
            verdict=outcomes[0].verdict if outcomes else WhatIfVerdict.FINE,
            replicas_lost=sum((one.replicas or 0) - (one.replicas_left or 0) for one in outcomes),
            replicas_to_add=sum(one.replicas_to_add for one in outcomes),
            has_room=False if False in rooms else True if rooms == {True} else None,
            endpoints=outcomes,
        )

    def _play(self, standings: Iterable[EndpointBaseline], scenario: WhatIfScenario) -> list[EndpointImpact]:
        outcomes = [impact_of(one, scenario) for one in standings]
        outcomes.sort(key=lambda one: (one.verdict.rank, not one.peak))
        promised: dict[str, str] = {}  # a GPU -> the endpoint that it went to
        # Every certain need comes before any possible one.
        for outcome in outcomes:
            self._find_room(outcome, outcome.replicas_to_add, scenario.node, promised)
        for outcome in outcomes:
            if outcome.wanted > outcome.replicas_to_add == len(outcome.places):
                self._find_room(outcome, outcome.wanted - outcome.replicas_to_add, scenario.node, promised)
        return outcomes

    @cached_property
    def _room(self) -> PlacementSearch:
        return PlacementSearch(self._picture)

    def _find_room(self, outcome: EndpointImpact, wanted: int, lost: str, promised: dict[str, str]) -> None:
        if not wanted:
            return
        name = outcome.endpoint
        if name not in self._wishes:
            self._wishes[name] = self._room.request_like(self._views[name])
        if isinstance(wish := self._wishes[name], Placement):
            outcome.notes += [note for note in wish.assumptions if note not in outcome.notes]
            return
        empty = (
            one
            for one in self._room.empty_placements(wish)
            if one.node != lost and promised.keys().isdisjoint(one.gpus)
        )
        if len(given := list(islice(empty, wanted))) < wanted:
            given = self._search(outcome, wish, wanted, lost, promised)
        promised |= {gpu: name for place in given for gpu in place.gpus}
        outcome.places += [f"{place.node} {', '.join(place.labels)}" for place in given]
        outcome.room_for = len(outcome.places)

    def _search(
        self, outcome: EndpointImpact, wish: PlacementRequest, wanted: int, lost: str, promised: dict[str, str]
    ) -> list[ReplicaPlacement]:
        """Beside other holders too."""
        name = outcome.endpoint
        if name not in self._places:
            self._places[name] = self._room.places(wish)
        offered = [place for place in self._places[name] if place.node != lost]
        free = [place for place in offered if promised.keys().isdisjoint(place.gpus)]
        if len(_certain(free)) < wanted and len(free) < len(offered):  # what is left of them may group in another way
            free = self._room.places(wish, [lost], promised.keys())
        given = _certain(free)[:wanted]
        if len(given) < wanted:
            rivals = {promised.get(gpu, name) for place in _certain(offered) for gpu in place.gpus} - {name}
            outcome.notes += [f"GPUs that would take it went to {', '.join(sorted(rivals))}."] * bool(rivals)
            outcome.might_fit = min(len(free), wanted) - len(given)
        return given


def _certain(places: list[ReplicaPlacement]) -> list[ReplicaPlacement]:
    return [place for place in places if place.verdict is fit.FitVerdict.STARTS]


def _baseline(view: EndpointView, subject: ForecastInputs, nodes: NodesByName) -> EndpointBaseline:
    serving, usage = {one.row.pk for one in serving_replicas(view)}, subject.usage
    seats = [
        ReplicaLocation(
            nodes=_nodes_of(one, nodes),
            is_ready=one.row.state in (*READY_STATES, State.DEGRADED),
            serves=one.row.pk in serving,
            part=one.instance.part if one.instance else None,
        )
        for one in view.replicas
        if one.row.state != State.DRAINING and not subject.is_serverless
    ]
    return EndpointBaseline(
        name=subject.name,
        replicas=subject.replicas,
        seats=seats,
        min_ready=subject.min_ready,
        unit=usage.unit if usage else None,
        peak=usage.peak if usage else None,
        capacity=subject.ceiling.capacity,
        warnings=subject.ceiling.warnings + [_SATURATED] * bool(usage and usage.saturated_days()),
    )


def _nodes_of(replica: ReplicaView, nodes: NodesByName) -> frozenset[str]:
    """A node that has no agent is known only by the name that the settings or the platform give it."""
    names = {engine.node.name for engine in replica.engines}
    for member in replica.instance.members if replica.instance else []:
        names.add(node.name if (node := nodes.of_member(member)) else member.node or "")
    return frozenset(names - {""} or {replica.node.name if replica.node else replica.row.node_name} - {""})


def _assumptions(scenario: WhatIfScenario) -> list[str]:
    return [
        f"Each endpoint gets its peak of the last seven days, times {scenario.growth:g}, with requests as long as now.",
        "A replica's capacity is the one on the Demand page. The load spreads evenly over the replicas that are left.",
        "A replica with any part on the lost node is lost whole. A gateway is taken to survive.",
        "Nothing restarts or scales by itself. A replica that is not ready counts for capacity, not for min_ready.",
        f"The replicas to add restore min_ready, and keep {scenario.headroom_percent:g}% of capacity spare.",
        "Room is as on the Placement page, counting only sure starts. A GPU goes to one endpoint, the worst off first.",
        "In the table of nodes, only the endpoints on a node compete for room.",
    ]
