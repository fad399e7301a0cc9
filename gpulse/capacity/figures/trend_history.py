"""Fills in the trends' traffic and serving endpoints from stored history, for the steps that the job did not record."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from endpoints.latency.history import TrafficHistory, serving_replicas
from endpoints.latency.prefill import with_prefill
from endpoints.latency.served import ServedTraffic
from endpoints.models import UptimeInterval
from endpoints.snapshot import EndpointView
from gpulse.capacity.figures import trends
from gpulse.capacity.figures.trends import POINTS, STEP, EndpointPoint, TrendPoint
from gpulse.core.timeseries.store import to_ms

_RATE_STEPS = 4  # about as long as the window of a live rate
_UNKNOWN = EndpointPoint(None, None, None, None, None)


def fill_from_history(endpoints: Sequence[EndpointView], now: datetime) -> None:
    """Add points before the first that was recorded, and give recorded points the rates that they lack."""
    last_step = trends.step_of(now)
    steps = range(last_step - POINTS + 1, last_step + 1)
    stored = {trends.step_of(at): (at, point) for at, point in trends.stored_points(now).items()}
    recorded = [step for step, (_, point) in stored.items() if step > steps[0] - POINTS and not point.is_from_history]
    first_recorded = min(recorded, default=last_step)
    oldest = stored[steps[0]][1].endpoints if steps[0] in stored else {}
    lacking = [view for view in endpoints if oldest.get(view.row.pk, _UNKNOWN).requests is None]
    traffic, serving = _read(lacking, steps), _read_serving(endpoints, range(steps[0], first_recorded))
    for step in traffic.keys() | serving.keys():
        if step in stored or step < first_recorded:
            at, point = stored.get(step) or (_start_of(step), TrendPoint(endpoints={}, gpus=None, is_from_history=True))
            if (filled := _filled(point, traffic.get(step, {}), serving.get(step, {}))) != point:
                # Readers cache a point by its time, so a changed point needs a new one.
                trends.save_point(filled, at + timedelta(microseconds=1))


def _start_of(step: int) -> datetime:
    return datetime.fromtimestamp(step * STEP.total_seconds(), UTC)


def _filled(point: TrendPoint, traffic: dict[int, EndpointPoint], serving: dict[int, int]) -> TrendPoint:
    endpoints = dict(point.endpoints)
    for pk, count in serving.items():
        endpoints[pk] = endpoints.get(pk, _UNKNOWN)._replace(serving=count)
    for pk, past in traffic.items():
        known = endpoints.get(pk, _UNKNOWN)
        if known.requests is None and known.serving != 0:
            endpoints[pk] = past._replace(serving=known.serving, budget_left_percent=known.budget_left_percent)
    return point.model_copy(update={"endpoints": endpoints})


def _read_serving(endpoints: Sequence[EndpointView], steps: range) -> dict[int, dict[int, int]]:
    """Return whether each endpoint was serving, by step and endpoint id, for the steps at which all were observed."""
    if not steps:
        return {}
    ids, times_ms = {view.row.pk for view in endpoints}, {step: to_ms(_start_of(step)) for step in steps}
    intervals = UptimeInterval.objects.filter(end_ms__gte=times_ms[steps[0]], start_ms__lte=times_ms[steps[-1]])
    found: dict[int, dict[int, int]] = defaultdict(dict)
    for pk, kind, start_ms, end_ms in intervals.values_list("endpoint_id", "kind", "start_ms", "end_ms"):
        for step, at_ms in times_ms.items():
            if pk in ids and start_ms <= at_ms <= end_ms:
                found[step][pk] = int(kind == "up")
    return {step: serving for step, serving in found.items() if len(serving) == len(ids)}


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
