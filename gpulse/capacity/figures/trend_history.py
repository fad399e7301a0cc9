"""Fills in the trends' traffic from stored history, for the steps that the job did not record."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from endpoints.latency.history import TrafficHistory, serving_replicas
from endpoints.latency.prefill import with_prefill
from endpoints.latency.served import ServedTraffic
from endpoints.snapshot import EndpointView
from gpulse.capacity.figures import trends
from gpulse.capacity.figures.trends import POINTS, STEP, EndpointPoint, TrendPoint

_RATE_STEPS = 4  # about as long as the window of a live rate
_UNKNOWN = EndpointPoint(None, None, None, None, None)


def fill_from_history(endpoints: Sequence[EndpointView], now: datetime) -> None:
    """Add points before the first that was recorded, and give recorded points the rates that they lack."""
    last_step = trends.step_of(now)
    steps = range(last_step - POINTS + 1, last_step + 1)
    stored = {trends.step_of(at): (at, point) for at, point in trends.stored_points(now).items()}
    recorded = [step for step, (_, point) in stored.items() if step > steps[0] - POINTS and _is_recorded(point)]
    first_recorded = min(recorded, default=last_step)
    oldest = stored[steps[0]][1].endpoints if steps[0] in stored else {}
    lacking = [view for view in endpoints if oldest.get(view.row.pk, _UNKNOWN).requests is None]
    for step, found in _read(lacking, steps).items():
        if step in stored or step < first_recorded:
            at, point = stored.get(step) or (_start_of(step), TrendPoint(endpoints={}, gpus=None))
            if (filled := _filled(point, found)) != point:
                # Readers cache a point by its time, so a changed point needs a new one.
                trends.save_point(filled, at + timedelta(microseconds=1))


def _is_recorded(point: TrendPoint) -> bool:
    return point.gpus is not None or any(endpoint.serving is not None for endpoint in point.endpoints.values())


def _start_of(step: int) -> datetime:
    return datetime.fromtimestamp(step * STEP.total_seconds(), UTC)


def _filled(point: TrendPoint, found: dict[int, EndpointPoint]) -> TrendPoint:
    endpoints = dict(point.endpoints)
    for pk, past in found.items():
        known = endpoints.get(pk, _UNKNOWN)
        if known.requests is None and known.serving != 0:
            endpoints[pk] = past._replace(serving=known.serving, budget_left_percent=known.budget_left_percent)
    return TrendPoint(endpoints=endpoints, gpus=point.gpus)


def _read(endpoints: Sequence[EndpointView], steps: range) -> dict[int, dict[int, EndpointPoint]]:
    """Return each endpoint's traffic up to the start of each step, by step and endpoint id."""
    start, end = _start_of(steps[0] - 1), _start_of(steps[-1])
    replica_ids = defaultdict(list)
    for replica in serving_replicas([view.row.pk for view in endpoints], start):
        replica_ids[replica.endpoint_id].append(replica.pk)
    prefill_ids = {view.row.pk: [replica.row.pk for replica in view.added_prefill] for view in endpoints}
    every_id = [pk for ids in (*replica_ids.values(), *prefill_ids.values()) for pk in ids]
    history = TrafficHistory(every_id, start, end, only=["ttft"])
    found: dict[int, dict[int, EndpointPoint]] = defaultdict(dict)
    for view in endpoints:
        counted, prefill = (_by_step(history, ids[view.row.pk], steps) for ids in (replica_ids, prefill_ids))
        for step, served in counted.items():
            if served:
                found[step][view.row.pk] = _point(served, prefill[step])
    return found


def _by_step(history: TrafficHistory, replica_ids: list[int], steps: range) -> dict[int, list[ServedTraffic]]:
    replicas = [_windows(history.steps(STEP, pk)) for pk in replica_ids]
    return {step: [window for window in windows if window] for step, *windows in zip(steps, *replicas, strict=True)}


def _windows(steps: list[ServedTraffic]) -> Iterator[ServedTraffic | None]:
    """Yield the traffic of each step together with the few before it, or None if the step was not observed."""
    for end, step in enumerate(steps, 1):
        yield ServedTraffic.across_time(steps[max(end - _RATE_STEPS, 0) : end]) if step.seconds else None


def _point(served: list[ServedTraffic], prefill: list[ServedTraffic]) -> EndpointPoint:
    traffic = ServedTraffic.across_replicas(served)
    if prefill:
        traffic = with_prefill(traffic, ServedTraffic.across_replicas(prefill))
    p95 = traffic.distribution("ttft").percentile(95)
    return _UNKNOWN._replace(
        requests=trends.total_rate(served, "completed"),
        tokens=trends.total_rate(served, "generation_tokens"),
        ttft_p95_ms=round(1000 * p95.value, 1) if p95 else None,
    )
