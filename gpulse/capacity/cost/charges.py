"""Turns the record of who held each GPU, and endpoints' history, into charges.

A charge is the hours in each ten-minute window, with a GpuUse, an owner and a price.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from endpoints.snapshot import EndpointView, FleetSnapshot
from gpulse.capacity.allocation.types import GpuUse
from gpulse.capacity.cost.gpu_time import Holding
from gpulse.capacity.cost.prices import Prices
from gpulse.capacity.load import LoadHistory, Values

NO_OWNER = "(no owner)"
Hours = NDArray[np.floating]


@dataclass(frozen=True)
class Charge:
    hours: Hours
    use: GpuUse
    gpu_type: str
    per_hour: float | None
    endpoint: str | None
    owner: str | None  # None for a GPU that nobody holds
    is_estimated: bool = False


class ChargeBuilder:
    """Builds charges from the current labels and prices, even for past hours."""

    def __init__(self, snapshot: FleetSnapshot, prices: Prices) -> None:
        self._prices = prices
        self._node_labels = {node.name: node.labels for node in snapshot.nodes}
        self._endpoint_labels = {view.row.name: view.row.spec.labels for view in snapshot.endpoints}

    def of(self, holding: Holding, hours: Hours, *, is_estimated: bool = False) -> Charge:
        node_labels = {**self._node_labels.get(holding.node, {}), "node": holding.node}
        endpoint_labels = self._endpoint_labels.get(holding.endpoint, {})
        owner = self._prices.owner_in(endpoint_labels) or holding.user or self._prices.owner_in(node_labels) or NO_OWNER
        # The node's labels take precedence, so that a GPU's price does not depend on who holds it.
        per_hour = self._prices.per_hour(holding.gpu_type, {**endpoint_labels, **node_labels})
        payer = (holding.endpoint or None, owner if holding.is_held else None)
        return Charge(hours, GpuUse(holding.use), holding.gpu_type, per_hour, *payer, is_estimated)

    def estimated(self, endpoint: EndpointView, load: LoadHistory, unrecorded_hours: Values) -> Iterator[Charge]:
        """Yield estimated charges for windows with no recorded holdings.

        Each replica that was up is assumed to have had the GPUs that a replica has now.
        """
        replicas = np.nan_to_num(
            np.where(load.is_imported & np.isnan(load.replicas_up), len(endpoint.replicas), load.replicas_up)
        )
        for (node, gpu_type), count in _gpus_per_replica(endpoint).items():
            for use, hours in _by_use(load, replicas * count * unrecorded_hours):
                yield self.of(Holding(node, gpu_type, use, endpoint.row.name, is_held=True), hours, is_estimated=True)

    def of_workers(self, endpoint: EndpointView, load: LoadHistory, window_hours: Hours) -> Iterator[Charge]:
        """Yield the idle and serving charges of a RunPod endpoint's billed workers."""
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
    """Return the mean number of GPUs per replica, by node and GPU type.

    A GPU that several engines share counts as a fraction: this replica's memory over that of all the engines on it.
    """
    placed = [replica for replica in endpoint.replicas if replica.gpus]
    shares: dict[tuple[str, str], float] = defaultdict(float)
    for replica in placed:
        launch_ids = {engine.launch_id for engine in replica.engines}
        for gpu in replica.gpus:
            processes = [process for process in (gpu.reading and gpu.reading.processes) or [] if process.engine_id]
            held = sum(process.memory_used_bytes or 1 for process in processes if process.engine_id in launch_ids)
            share = held / sum(process.memory_used_bytes or 1 for process in processes) if held else 1
            shares[gpu.node.name, gpu.name] += share / len(placed)
    return shares
