"""Copies the history around each incident into the incident, so that its charts outlive retention and removals."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from statistics import fmean

from django.db.models import Q
from django.db.models.fields.json import KeyTransform
from django.utils import timezone

from endpoints import history as endpoint_history
from endpoints.gpu_history import node_lines
from endpoints.latency.chart_lines import PERCENTILE_METRICS, PHASE_METRICS, ServedCharts
from endpoints.snapshot import EndpointView, FleetSnapshot
from endpoints.snapshot_loader import load_snapshot
from fleet import history as node_history
from gpulse.alerts.models import Incident
from gpulse.alerts.rule_kinds import LOAD_RULES
from gpulse.core.db.locks import exclusive
from gpulse.core.timeseries.query import History, HistoryLine, HistoryMark, LabelledHistory
from gpulse.core.timeseries.store import to_ms

BEFORE = timedelta(minutes=30)
AFTER = timedelta(minutes=2)
POINTS_BEFORE = 60
POINTS_SINCE = 120
MAX_SUBJECTS = 8
_GIVE_UP_AFTER = timedelta(days=1)
_MIN_REFRESH_MS = 30_000
_MAX_REFRESH_MS = 3_600_000
_MAX_PER_RUN = _MAX_MARKS = 20
# The lookup "charts__end_ms" would make Django keep an exception, whose traceback would keep the fleet snapshot alive.
_COPIED_UNTIL = KeyTransform("end_ms", "charts")

Point = tuple[int, float | None]


@dataclass(frozen=True)
class IncidentChart:
    metric: str
    title: str
    unit: str = ""


CHARTS = [
    IncidentChart("ttft_ms", "Probe TTFT", "ms"),
    IncidentChart("served_ttft_ms", "Mean TTFT of all requests", "ms"),
    IncidentChart("running", "Requests running"),
    IncidentChart("waiting", "Requests waiting"),
    IncidentChart("tokens_per_second", "Tokens generated", "/s"),
    IncidentChart("kv_usage_percent", "KV cache in use", "%"),
    IncidentChart("billed_workers", "Workers billed"),
    IncidentChart("memory_used_bytes", "GPU memory used", "GiB"),
    IncidentChart("utilization_percent", "GPU utilization", "%"),
    IncidentChart("temperature_celsius", "GPU temperature", "°C"),
    IncidentChart("host_memory_available_bytes", "Host RAM available", "GiB"),
]
_CHARTED_METRICS = {chart.metric for chart in CHARTS} | PERCENTILE_METRICS | PHASE_METRICS
# (incident id, opening time) -> the time at which the incident's stored charts end.
_copied_ms: dict[tuple[int, datetime], int | None] = {}


def copy_of(incident: Incident) -> LabelledHistory:
    """Return the chart history that is stored in the incident. It has no lines until the first copy is made."""
    began_ms = to_ms(incident.began_at)
    return LabelledHistory.model_validate(incident.charts or {"start_ms": began_ms, "end_ms": began_ms, "lines": []})


def zoomed_copy(incident: Incident, start: datetime, end: datetime, now: datetime) -> LabelledHistory:
    """Return the incident's chart lines from `start` to `end`.

    Each line comes from the live history or from the incident's stored copy, whichever has more points in that span.
    """
    copy = copy_of(incident)
    fresh = {(line.metric, line.subject): line for line in _read(incident, load_snapshot(now), start, end)}
    start_ms, end_ms = to_ms(start), to_ms(end)

    def known(line: HistoryLine) -> int:
        points = zip(line.times_ms, line.values, strict=True)
        return sum(start_ms <= at <= end_ms and value is not None for at, value in points)

    lines = [max(fresh.get((line.metric, line.subject), line), line, key=known) for line in copy.lines]
    return LabelledHistory(start_ms=start_ms, end_ms=end_ms, lines=lines, marks=copy.marks, labels=copy.labels)


def charts_in(copy: History) -> list[IncidentChart]:
    metrics = {line.metric for line in copy.lines}
    return [chart for chart in CHARTS if chart.metric in metrics]


def is_about_slowness(incident: Incident) -> bool:
    """Return whether the incident's page and stored charts show the percentiles of users' requests."""
    return incident.rule in LOAD_RULES


def has_percentiles(copy: History) -> bool:
    return any(line.metric in PERCENTILE_METRICS for line in copy.lines)


def keep_incident_charts() -> None:
    with exclusive("incident-charts") as held:
        if held:
            copy_charts(timezone.now())


def copy_charts(now: datetime) -> None:
    if not (due := _due(now)):
        return
    snapshot = load_snapshot(now)
    for incident in Incident.objects.filter(pk__in=due):
        incident.charts = _copy(incident, snapshot).model_dump()
        incident.save(update_fields=["charts"])
        _copied_ms[incident.pk, incident.opened_at] = incident.charts["end_ms"]
    snapshot.release_references()


def _due(now: datetime) -> list[int]:
    """Return the ids of the incidents whose stored charts should be copied again now.

    Reading a copy's end time out of its JSON is slow, so that time is cached, and read again only when the copy seems
    due.
    """
    global _copied_ms
    recent = Incident.objects.filter(Q(resolved_at=None) | Q(resolved_at__gte=now - _GIVE_UP_AFTER))
    # Sorted here, since SQLite would read every past incident to return these in order.
    rows = sorted(recent.order_by().values_list("pk", "opened_at", "resolved_at"))
    _copied_ms = known = {(pk, opened_at): _copied_ms.get((pk, opened_at)) for pk, opened_at, _ in rows}
    due: list[int] = []
    for pk, opened_at, resolved_at in rows:
        if len(due) < _MAX_PER_RUN and _is_due(opened_at, resolved_at, known[pk, opened_at], now):
            known[pk, opened_at] = Incident.objects.filter(pk=pk).values_list(_COPIED_UNTIL, flat=True).first()
            due += [pk] * _is_due(opened_at, resolved_at, known[pk, opened_at], now)
    return due


def _is_due(opened_at: datetime, resolved_at: datetime | None, copied_ms: int | None, now: datetime) -> bool:
    """Return whether to copy now: at once, then each time the incident's age has doubled, and once after it closes."""
    if copied_ms is None:
        return True
    if resolved_at and now >= resolved_at + AFTER:
        return copied_ms < to_ms(resolved_at + AFTER)
    return to_ms(now) - copied_ms >= min(max(copied_ms - to_ms(opened_at), _MIN_REFRESH_MS), _MAX_REFRESH_MS)


def _copy(incident: Incident, snapshot: FleetSnapshot) -> LabelledHistory:
    start = incident.began_at - BEFORE
    end = min(snapshot.now, incident.resolved_at + AFTER) if incident.resolved_at else snapshot.now
    earlier = copy_of(incident)
    # Keep the lines of the earlier copy, since their replica, endpoint or history may have been removed since.
    lines = {(line.metric, line.subject): line for line in earlier.lines}
    subjects = Counter(metric for metric, _ in lines)
    for line in _read(incident, snapshot, start, end):
        key = (line.metric, line.subject)
        if line.metric not in _CHARTED_METRICS or all(value is None for value in line.values):
            continue
        if key in lines or subjects[line.metric] < MAX_SUBJECTS:
            subjects[line.metric] += key not in lines
            lines[key] = _merged(lines.get(key), line, to_ms(incident.began_at))
    marks = _marks(incident, earlier, snapshot, start, end)
    view = _endpoint_of(incident, snapshot)
    known = earlier.labels | (view.replica_labels if view else {})
    labels = {subject: known[subject] for _, subject in lines if subject in known}
    return LabelledHistory(
        start_ms=to_ms(start), end_ms=to_ms(end), lines=list(lines.values()), marks=marks, labels=labels
    )


def _endpoint_of(incident: Incident, snapshot: FleetSnapshot) -> EndpointView | None:
    return next((view for view in snapshot.endpoints if incident.is_about_endpoint(view.row.pk, view.row.name)), None)


def _read(incident: Incident, snapshot: FleetSnapshot, start: datetime, end: datetime) -> Iterator[HistoryLine]:
    view = _endpoint_of(incident, snapshot)
    if view:
        yield from endpoint_history.history_of(view.row, start, end).lines
    if view and is_about_slowness(incident):
        yield from ServedCharts(view, start, end).lines()
    gpu_keys = [(gpu.node.name, gpu.uuid) for gpu in view.gpus] if view else []
    gpu_keys = [gpu_key for gpu_key in gpu_keys if incident.node in (None, gpu_key[0])][:MAX_SUBJECTS]
    uuids = {incident.gpu} if incident.gpu else {uuid for _, uuid in gpu_keys}
    gpu_nodes = {name for name, _ in gpu_keys}
    for node in filter(None, map(snapshot.nodes_by_name.get, sorted({*gpu_nodes, incident.node or ""}))):
        if incident.is_about_node(node.pk, node.name) or node.name in gpu_nodes:
            wanted = {node_history.HOST, *(gpu.label for gpu in node.known_gpus if not uuids or gpu.uuid in uuids)}
            yield from node_lines(node, wanted, _CHARTED_METRICS & node_history.METRICS, start, end)


def _marks(
    incident: Incident, earlier: History, snapshot: FleetSnapshot, start: datetime, end: datetime
) -> list[HistoryMark]:
    changes = [
        HistoryMark(at_ms=to_ms(change.at), kind=change.kind, text=change.summary)
        for view in filter(None, [_endpoint_of(incident, snapshot)])
        for change in view.row.changes.filter(at__range=(start, end))[:_MAX_MARKS]
    ]
    ends = {
        "opened": (incident.opened_at, "The incident opened"),
        "resolved": (incident.resolved_at, "The incident resolved"),
        "began": (incident.began_at, "Its impact began"),
        "ended": (incident.ended_at, "Its impact ended"),
    }
    own = [HistoryMark(at_ms=to_ms(at), kind=kind, text=text) for kind, (at, text) in ends.items() if at]
    return own + (changes or [mark for mark in earlier.marks if mark.kind not in ends])


def _merged(old: HistoryLine | None, new: HistoryLine, began_ms: int) -> HistoryLine:
    old_before, old_since = _split(old, began_ms) if old else ([], [])
    before, since = _split(new, began_ms)
    # A longer span is read at a lower resolution, so the earliest copy has the most detail from before the incident.
    if len(before) < len(old_before):
        before = old_before + [point for point in before[-1:] if point[1] is None and point[0] > old_before[-1][0]]
    since = [point for point in old_since if not since or point[0] < since[0][0]] + since
    # A mean of percentiles is not a percentile of anything, so the highest one stands for its neighbours.
    combine = max if new.metric in PERCENTILE_METRICS else fmean
    points = _thinned(before, POINTS_BEFORE, combine) + _thinned(since, POINTS_SINCE, combine)
    return new.model_copy(update={"times_ms": [at for at, _ in points], "values": [value for _, value in points]})


def _split(line: HistoryLine, at_ms: int) -> tuple[list[Point], list[Point]]:
    points = list(zip(line.times_ms, line.values, strict=True))
    return [point for point in points if point[0] < at_ms], [point for point in points if point[0] >= at_ms]


def _thinned(points: list[Point], most: int, combine: Callable[[Iterable[float]], float]) -> list[Point]:
    """Reduce the points to about `most` by combining neighbours. Gaps are kept, which can double the count."""
    size = -(-len(points) // most)
    thinned: list[Point] = []
    for index in range(0, len(points), size or 1):
        group = points[index : index + size]
        known = [(at, value) for at, value in group if value is not None]
        if known:
            thinned.append((round(fmean(at for at, _ in known)), round(combine(value for _, value in known), 2)))
        thinned += [point for point in group if point[1] is None][:1]
    return sorted(thinned, key=lambda point: point[0])
