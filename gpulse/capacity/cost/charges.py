"""Turns noted holdings and endpoints' history into charges: hours in each window, with a class, a payer and a price."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from endpoints.snapshot import EndpointView, FleetSnapshot
from gpulse.capacity.allocation.types import GpuUse
from gpulse.capacity.cost.holdings import Holding
from gpulse.capacity.cost.prices import Prices
from gpulse.capacity.load import LoadHistory, Values

NO_OWNER = "(no owner)"
Hours = NDArray[np.floating]


@dataclass(frozen=True)
class Charge:
    hours: Hours
    use: GpuUse
    card: str
    per_hour: float | None
    endpoint: str | None
    owner: str | None  # None for a card that nobody holds
    is_estimated: bool = False


class ChargeBuilder:
    """Labels and prices are today's."""

    def __init__(self, picture: FleetSnapshot, prices: Prices) -> None:
        self._prices = prices
        self._of_nodes = {node.name: node.labels for node in picture.nodes}
        self._of_endpoints = {view.row.name: view.row.spec.labels for view in picture.endpoints}

    def of(self, holding: Holding, hours: Hours, *, is_estimated: bool = False) -> Charge:
        of_node = {**self._of_nodes.get(holding.node, {}), "node": holding.node}
        of_endpoint = self._of_endpoints.get(holding.endpoint, {})
        owner = self._prices.owner_in(of_endpoint) or holding.user or self._prices.owner_in(of_node) or NO_OWNER
        # A card's price is its node's matter first, or it would change with who holds it.
        per_hour = self._prices.per_hour(holding.card, {**of_endpoint, **of_node})
        payer = (holding.endpoint or None, owner if holding.is_held else None)
        return Charge(hours, GpuUse(holding.use), holding.card, per_hour, *payer, is_estimated)

    def estimated(self, endpoint: EndpointView, load: LoadHistory, unnoted_hours: Values) -> Iterator[Charge]:
        """Where only its history is known, each replica that was up is taken to have had what one has now."""
        replicas = np.nan_to_num(
            np.where(load.is_imported & np.isnan(load.replicas_up), len(endpoint.replicas), load.replicas_up)
        )
        for (node, card), count in _gpus_per_replica(endpoint).items():
            for use, hours in _by_use(load, replicas * count * unnoted_hours):
                yield self.of(Holding(node, card, use, endpoint.row.name, is_held=True), hours, is_estimated=True)

    def of_workers(self, endpoint: EndpointView, load: LoadHistory, window_hours: Hours) -> Iterator[Charge]:
        spec = endpoint.row.spec
        owner, price = (
            self._prices.owner_in(spec.labels) or NO_OWNER,
            spec.runpod.price_per_hour if spec.runpod else None,
        )
        billed = np.nan_to_num(load.replicas_up) * window_hours
        is_idle = (load.running == 0) & (load.waiting_peak == 0)
        for use, hours in ((GpuUse.IDLE, billed * is_idle), (GpuUse.SERVING, billed * ~is_idle)):
            yield Charge(hours, use, f"RunPod workers of {spec.name}", price, spec.name, owner)


def _by_use(load: LoadHistory, hours: Values) -> Sequence[tuple[GpuUse, Values]]:
    traffic = np.fmax.reduce([load.output_tokens_per_second, load.prompt_tokens_per_second, load.requests_per_second])
    masks = {GpuUse.SERVING: traffic > 0, GpuUse.IDLE: traffic == 0, GpuUse.UNKNOWN: np.isnan(traffic)}
    return [(use, hours * mask) for use, mask in masks.items() if (hours * mask).any()]


def _gpus_per_replica(endpoint: EndpointView) -> Mapping[tuple[str, str], float]:
    """On average, by node and type. Of a shared card it has its share of the engines' memory."""
    placed = [replica for replica in endpoint.replicas if replica.gpus]
    shares: dict[tuple[str, str], float] = defaultdict(float)
    for replica in placed:
        own = {engine.launch_id for engine in replica.engines}
        for gpu in replica.gpus:
            engines = [one for one in (gpu.reading and gpu.reading.processes) or [] if one.engine_id]
            held = sum(one.memory_used_bytes or 1 for one in engines if one.engine_id in own)
            share = held / sum(one.memory_used_bytes or 1 for one in engines) if held else 1
            shares[gpu.node.name, gpu.name] += share / len(placed)
    return shares
