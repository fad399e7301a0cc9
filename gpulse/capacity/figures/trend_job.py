"""The job that adds a point to the overview's trends."""

from datetime import datetime, timedelta
from itertools import count

from django.utils import timezone

from endpoints.latency.summary import endpoint_latency
from endpoints.models import Endpoint
from endpoints.snapshot import EndpointView, FleetSnapshot
from endpoints.snapshot_loader import load_snapshot
from fleet.models import Gpu
from gpulse.capacity.allocation.classify import IDLE_AFTER
from gpulse.capacity.allocation.types import GpuUse
from gpulse.capacity.cost.charges import ChargeBuilder
from gpulse.capacity.cost.gpu_time import sample_interval_seconds
from gpulse.capacity.cost.hourly import hourly_cost
from gpulse.capacity.cost.prices import Prices
from gpulse.capacity.figures import trends
from gpulse.capacity.figures.slos import BUDGET_WINDOW
from gpulse.capacity.figures.trend_history import fill_from_history
from gpulse.capacity.figures.trends import EndpointPoint, GpuPoint, TrendPoint
from gpulse.core import heartbeats

EVERY_SECONDS = 15  # twice a step, so that no step is missed
_RATE_WINDOW = timedelta(minutes=2)  # the current minute and the one before it
# The runs of a new process that also read history. There are several, since an import often follows the first start.
_FILLING_RUNS = (0, 1, 2, 4, 8, 16)
_runs = count()


def store_trend_point() -> None:
    now = timezone.now()
    is_evaluating = heartbeats.is_recent(heartbeats.last_beat(heartbeats.EVALUATION), now)
    if is_evaluating and (Endpoint.objects.exists() or Gpu.objects.exists()):
        record_if_due(now)
        if next(_runs) in _FILLING_RUNS:
            snapshot = load_snapshot(now)
            fill_from_history(snapshot.endpoints, now)
            snapshot.release_references()


def record_if_due(now: datetime) -> None:
    """Store this step's point, unless it is stored already, or the fleet is idle and has not changed."""
    last_at, last = next(reversed(trends.stored_points(now).items()), (None, None))
    steps_since = trends.step_of(now) - trends.step_of(last_at) if last_at else trends.IDLE_STEPS
    if not steps_since:
        return
    snapshot = load_snapshot(now)
    try:
        endpoints, gpus = _endpoint_points(snapshot), _gpu_point(snapshot)
    finally:
        snapshot.release_references()
    point = TrendPoint(endpoints=endpoints, gpus=gpus, is_warming_up=_is_warming_up(now))
    if not (point.is_idle and point == last and steps_since < trends.IDLE_STEPS):
        trends.save_point(point, now)


def _is_warming_up(now: datetime) -> bool:
    """Return whether evaluation began too recently for every GPU's use to be known. Idleness takes the longest."""
    evaluation = heartbeats.read_all().get(heartbeats.EVALUATION)
    return evaluation is None or now - evaluation.since < IDLE_AFTER


def _endpoint_points(snapshot: FleetSnapshot) -> dict[int, EndpointPoint]:
    budgets = {
        row.pk: round(100 * min(slos.budgets_left.values()), 2)
        for row, slos in BUDGET_WINDOW.of(snapshot)
        if slos.budgets_left
    }
    return {view.row.pk: _endpoint_point(view, budgets.get(view.row.pk), snapshot.now) for view in snapshot.endpoints}


def _endpoint_point(view: EndpointView, budget_left_percent: float | None, now: datetime) -> EndpointPoint:
    # A replica that cannot be read now is left out, since its last rate says nothing about the present.
    windows = [replica.observation.recent for replica in view.probed if replica.observation.current_metrics]
    served = [window.total_of((), now, _RATE_WINDOW) for window in windows]
    latency, is_serving = endpoint_latency(view, now), trends.is_serving(view)
    return EndpointPoint(
        serving=None if is_serving is None else int(is_serving),
        requests=trends.total_rate(served, "completed"),
        tokens=trends.total_rate(served, "generation_tokens"),
        ttft_p95_ms=latency.value_ms("ttft", "p95") if latency.basis_of("ttft").source == "served" else None,
        budget_left_percent=budget_left_percent,
    )


def _gpu_point(snapshot: FleetSnapshot) -> GpuPoint | None:
    prices = Prices.load()
    cost = hourly_cost(snapshot, ChargeBuilder(snapshot, prices), sample_interval_seconds(snapshot.now))
    lines = {line.name: line for line in cost.classes}
    if not (known := round(cost.total.gpus - lines[GpuUse.UNKNOWN].gpus, 2)):
        return None
    return GpuPoint(
        in_use=lines[GpuUse.SERVING].gpus + lines[GpuUse.OTHER_WORK].gpus,
        idle=lines[GpuUse.IDLE].gpus,
        idle_unpriced=lines[GpuUse.IDLE].unpriced_gpus,
        idle_per_hour=lines[GpuUse.IDLE].per_hour,
        currency=prices.currency,
        known=known,
    )
