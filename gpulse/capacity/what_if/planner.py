"""Applies a scenario to every endpoint, and assigns the free GPUs to the endpoints that need more replicas."""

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
    """Evaluates scenarios on one snapshot of the fleet. Building it reads all load history, so reuse it."""

    def __init__(self, snapshot: FleetSnapshot) -> None:
        self._snapshot = snapshot
        self._views = {view.row.name: view for view in snapshot.endpoints}
        self._requests: dict[str, PlacementRequest | Placement] = {}
        self._places: dict[str, list[ReplicaPlacement]] = {}
        nodes, all_inputs = NodesByName.of(snapshot.nodes), load_inputs(snapshot.endpoints, snapshot.now)
        self._baselines = [
            _baseline(view, inputs, nodes) for view, inputs in zip(snapshot.endpoints, all_inputs, strict=True)
        ]
        named = {node for baseline in self._baselines for location in baseline.locations for node in location.nodes}
        self.nodes = sorted(named | nodes.keys())

    def what_if(self, scenario: WhatIfScenario) -> WhatIf:
        self._check_node(scenario)
        impacts = self._evaluate(self._baselines, scenario)
        return WhatIf(items=impacts, count=len(impacts), scenario=scenario, assumptions=_assumptions(scenario))

    def node_losses(self, scenario: WhatIfScenario) -> list[NodeLoss]:
        """Return the impact of losing the scenario's node or, if it names none, each node in turn.

        The worst is first.
        """
        self._check_node(scenario)
        nodes = [scenario.node] if scenario.node else self.nodes
        losses = [self._loss(scenario.model_copy(update={"node": node})) for node in nodes]
        return sorted(losses, key=lambda loss: (loss.verdict.rank, loss.has_room is not False, -loss.replicas_lost))

    def _check_node(self, scenario: WhatIfScenario) -> None:
        if scenario.node and scenario.node not in self.nodes:
            raise InputError(f"there is no node called {scenario.node}")

    def _loss(self, scenario: WhatIfScenario) -> NodeLoss:
        impacts = self._evaluate((baseline for baseline in self._baselines if baseline.is_on(scenario.node)), scenario)
        rooms = {impact.has_room(impact.replicas_to_add) for impact in impacts if impact.replicas_to_add}
        return NodeLoss(
            node=scenario.node,
            verdict=impacts[0].verdict if impacts else WhatIfVerdict.FINE,
            replicas_lost=sum((impact.replicas or 0) - (impact.replicas_left or 0) for impact in impacts),
            replicas_to_add=sum(impact.replicas_to_add for impact in impacts),
            has_room=False if False in rooms else True if rooms == {True} else None,
            endpoints=impacts,
        )

    def _evaluate(self, baselines: Iterable[EndpointBaseline], scenario: WhatIfScenario) -> list[EndpointImpact]:
        """Return each endpoint's impact, the worst first, with GPUs assigned in that order."""
        impacts = [impact_of(baseline, scenario) for baseline in baselines]
        impacts.sort(key=lambda impact: (impact.verdict.rank, not impact.peak))
        assigned: dict[str, str] = {}  # GPU UUID -> the endpoint that got it
        # First place every endpoint's certainly needed replicas, and only then those that may be needed.
        for impact in impacts:
            self._find_room(impact, impact.replicas_to_add, scenario.node, assigned)
        for impact in impacts:
            if impact.wanted > impact.replicas_to_add == len(impact.places):
                self._find_room(impact, impact.wanted - impact.replicas_to_add, scenario.node, assigned)
        return impacts

    @cached_property
    def _placement_search(self) -> PlacementSearch:
        return PlacementSearch(self._snapshot)

    def _find_room(self, impact: EndpointImpact, wanted: int, lost_node: str, assigned: dict[str, str]) -> None:
        """Assign GPUs for up to `wanted` more replicas, and record them in `impact` and `assigned`."""
        if not wanted:
            return
        name = impact.endpoint
        if name not in self._requests:
            self._requests[name] = self._placement_search.request_like(self._views[name])
        if isinstance(request := self._requests[name], Placement):
            impact.notes += [note for note in request.assumptions if note not in impact.notes]
            return
        empty = (
            place
            for place in self._placement_search.empty_placements(request)
            if place.node != lost_node and assigned.keys().isdisjoint(place.gpus)
        )
        if len(given := list(islice(empty, wanted))) < wanted:
            given = self._search(impact, request, wanted, lost_node, assigned)
        assigned |= {gpu: name for place in given for gpu in place.gpus}
        impact.places += [f"{place.node} {', '.join(place.labels)}" for place in given]
        impact.room_for = len(impact.places)

    def _search(
        self, impact: EndpointImpact, request: PlacementRequest, wanted: int, lost_node: str, assigned: dict[str, str]
    ) -> list[ReplicaPlacement]:
        """Return placements for up to `wanted` replicas, including those on GPUs that are partly in use."""
        name = impact.endpoint
        if name not in self._places:
            self._places[name] = self._placement_search.places(request)
        offered = [place for place in self._places[name] if place.node != lost_node]
        free = [place for place in offered if assigned.keys().isdisjoint(place.gpus)]
        # Search again, because without the GPUs already assigned, the rest may form different groups.
        if len(_certain(free)) < wanted and len(free) < len(offered):
            free = self._placement_search.places(request, [lost_node], assigned.keys())
        given = _certain(free)[:wanted]
        if len(given) < wanted:
            competitors = {assigned.get(gpu, name) for place in _certain(offered) for gpu in place.gpus} - {name}
            impact.notes += [f"GPUs that would fit it went to {', '.join(sorted(competitors))}."] * bool(competitors)
            impact.might_fit = min(len(free), wanted) - len(given)
        return given


def _certain(places: list[ReplicaPlacement]) -> list[ReplicaPlacement]:
    return [place for place in places if place.verdict is fit.FitVerdict.STARTS]


def _baseline(view: EndpointView, inputs: ForecastInputs, nodes: NodesByName) -> EndpointBaseline:
    serving, usage = {replica.row.pk for replica in serving_replicas(view)}, inputs.usage
    locations = [
        ReplicaLocation(
            nodes=_nodes_of(replica, nodes),
            is_ready=replica.row.state in (*READY_STATES, State.DEGRADED),
            serves=replica.row.pk in serving,
            part=replica.instance.part if replica.instance else None,
        )
        for replica in view.replicas
        if replica.row.state != State.DRAINING and not inputs.is_serverless
    ]
    return EndpointBaseline(
        name=inputs.name,
        replicas=inputs.replicas,
        locations=locations,
        min_ready=inputs.min_ready,
        unit=usage.unit if usage else None,
        peak=usage.peak if usage else None,
        capacity=inputs.capacity_estimate.capacity,
        warnings=inputs.capacity_estimate.warnings + [_SATURATED] * bool(usage and usage.saturated_days()),
    )


def _nodes_of(replica: ReplicaView, nodes: NodesByName) -> frozenset[str]:
    """Return the names of the replica's nodes.

    For a node with no agent, the name comes from the platform or from the endpoint's settings.
    """
    names = {engine.node.name for engine in replica.engines}
    for member in replica.instance.members if replica.instance else []:
        names.add(node.name if (node := nodes.of_member(member)) else member.node or "")
    return frozenset(names - {""} or {replica.node.name if replica.node else replica.row.node_name} - {""})


def _assumptions(scenario: WhatIfScenario) -> list[str]:
    return [
        f"Each endpoint gets last week's peak, times {scenario.growth:g}, with the same request lengths.",
        "A replica's capacity is the one on the Forecast page. The load spreads evenly over the remaining replicas.",
        "A replica with any part on the lost node is lost whole. A gateway is assumed to survive.",
        "Nothing restarts or scales by itself. A replica that is not ready counts for capacity, but not as ready.",
        f"The replicas to add restore the minimum ready, and keep {scenario.headroom_percent:g}% of capacity spare.",
        "Free GPUs are found as on the Placement page, counting only certain starts. Each goes to one endpoint, the"
        " worst affected first.",
        "In the table of nodes, only the endpoints on a node compete for GPUs.",
    ]
