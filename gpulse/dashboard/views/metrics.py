"""/metrics: the fleet and gpulse's own health, in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from django.conf import settings
from django.db.models import Min
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from endpoints.models import State
from fleet.ingest.backlog import ingest_lags, queue_depth
from fleet.ingest.reports import REFUSED_COUNTERS, RefusalReason
from fleet.report_summary import gpus_with_readings
from gpulse.alerts.api.receivers import receivers_with_backlog
from gpulse.alerts.models import Notification
from gpulse.core import heartbeats
from gpulse.dashboard.presenter import Presenter

_GPU_GAUGES = {
    "memory_total_bytes": "The GPU's total memory.",
    "memory_reserved_bytes": "Memory that the driver reserves.",
    "memory_used_bytes": "Memory in use, without the reserved part.",
    "utilization_percent": "Share of the time in which a kernel ran.",
    "temperature_celsius": "Core temperature.",
    "power_watts": "Power draw.",
}
_LATENCY_GAUGES = {"ttft": "Time to first token", "itl": "Inter-token latency", "total": "Total time"}


def metrics(request: HttpRequest) -> HttpResponse:
    fleet = Presenter(timezone.now())
    page = b"".join([generate_latest(_FleetCollector(fleet)), *_gpu_gauges(fleet)])
    return HttpResponse(page, CONTENT_TYPE_PLAIN_0_0_4)


def _gpu_gauges(fleet: Presenter) -> Iterator[bytes]:
    """Yield the per-GPU gauges, which are most of the response.

    They are formatted here because prometheus-client is far slower. Node names and GPU UUIDs need no escaping.
    """
    readings = [
        (f'{{gpu="{gpu.uuid}",node="{node.name}"}}', reading)
        for node in fleet.snapshot.nodes
        if node.is_live(fleet.now)
        for gpu, reading in gpus_with_readings(node)
        if reading
    ]
    for field, description in _GPU_GAUGES.items():
        name = f"gpulse_gpu_{field}"
        lines = [
            f"{name}{labels} {value}\n"
            for labels, reading in readings
            if (value := getattr(reading, field)) is not None
        ]
        yield f"# HELP {name} {description}\n# TYPE {name} gauge\n{''.join(lines)}".encode()


def _gauge(name: str, description: str, labels: list[str], values: Mapping[Any, float | None]) -> Metric:
    """Return a gauge with a series for each value that is known."""
    family = GaugeMetricFamily(f"gpulse_{name}", description, labels=labels)
    for label_values, value in values.items():
        if value is not None:
            family.add_metric(label_values, value)
    return family


def _timestamp(at: datetime | None) -> float | None:
    return at.timestamp() if at else None


class _FleetCollector(Collector):
    def __init__(self, fleet: Presenter) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        fleet = self._fleet
        yield from self._nodes(fleet)
        yield from self._endpoints(fleet)
        incidents = Counter((incident.rule, incident.severity) for incident in fleet.open_incidents)
        yield _gauge("incidents_open", "Open incidents.", ["rule", "severity"], incidents)
        evaluated_at = _timestamp(heartbeats.last_beat(heartbeats.EVALUATION))
        yield _gauge("last_evaluation_timestamp_seconds", "When the rules last ran.", [], {(): evaluated_at})
        yield from self._ingest(fleet.now)
        yield from self._delivery(fleet.now)

    def _nodes(self, fleet: Presenter) -> Iterator[Metric]:
        nodes = fleet.snapshot.nodes
        yield _gauge(
            "node_up",
            "Whether the node is reporting.",
            ["node"],
            {(node.name,): node.is_live(fleet.now) for node in nodes},
        )
        last_seen = {(node.name,): _timestamp(node.last_seen) for node in nodes}
        yield _gauge(
            "node_last_report_timestamp_seconds", "When the node's newest report was taken.", ["node"], last_seen
        )

    def _endpoints(self, fleet: Presenter) -> Iterator[Metric]:
        endpoints = {view.row.name: view for view in fleet.snapshot.endpoints}
        states = {(name, state): view.row.state == state for name, view in endpoints.items() for state in State.values}
        yield _gauge("endpoint_state", "1 for the endpoint's current state.", ["endpoint", "state"], states)
        for kind, words in _LATENCY_GAUGES.items():
            times = {name: view.latency(f"{kind}_ms") for name, view in endpoints.items()}
            seconds = {(name,): value / 1000 for name, value in times.items() if value is not None}
            yield _gauge(f"endpoint_probe_{kind}_seconds", f"{words} of the last probe.", ["endpoint"], seconds)
        for kind in ("waiting", "running"):
            counts = {(name,): view.total(kind) for name, view in endpoints.items()}
            yield _gauge(f"endpoint_requests_{kind}", f"Requests {kind}.", ["endpoint"], counts)

    def _ingest(self, now: datetime) -> Iterator[Metric]:
        lags = {(transport,): lag.total_seconds() for transport, lag in ingest_lags(now).items()}
        yield _gauge("ingest_lag_seconds", "Time since ingest was last up to date.", ["transport"], lags)
        depth = queue_depth()
        yield _gauge("report_queue_depth", "Reports that wait in Redis.", [], {(): depth})
        if settings.REDIS_URL:
            yield _gauge("redis_up", "Whether Redis responds.", [], {(): depth is not None})
        refused = CounterMetricFamily("gpulse_reports_refused", "Reports that were refused.", labels=["reason"])
        counts = heartbeats.read_counters(REFUSED_COUNTERS)
        for reason in RefusalReason:
            refused.add_metric([reason], counts.get(reason, 0))
        yield refused

    def _delivery(self, now: datetime) -> Iterator[Metric]:
        receivers = list(receivers_with_backlog().values_list("name", "unsent", "refused"))  # type: ignore[misc]
        unsent = {(name,): count for name, count, _ in receivers}
        yield _gauge("notifications_unsent", "Notifications not yet sent to a receiver.", ["receiver"], unsent)
        refused = {(name,): count for name, _, count in receivers}
        yield _gauge("notifications_refused", "Notifications that were given up.", ["receiver"], refused)
        overdue = Notification.objects.filter(Notification.WAITING, due_at__lte=now)
        yield _gauge("delivery_backlog", "Notifications that are due and not sent.", [], {(): overdue.count()})
        age = now - (overdue.aggregate(oldest=Min("due_at"))["oldest"] or now)
        yield _gauge("delivery_backlog_age_seconds", "How long the oldest has been due.", [], {(): age.total_seconds()})
