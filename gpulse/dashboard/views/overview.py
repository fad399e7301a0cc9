"""The overview page: incidents, then endpoints, then the GPU grid. Each list is capped, and has the worst first."""

from typing import get_args

from django.conf import settings

from fleet.ingest.reports import REFUSED_COUNTERS
from gpulse.alerts.api.receivers import receivers_with_backlog
from gpulse.alerts.matchers import has_labels
from gpulse.alerts.models import Incident, Severity
from gpulse.core import heartbeats
from gpulse.dashboard.gpu_grid import GpuGrid
from gpulse.dashboard.health import HealthLevel, count_levels
from gpulse.dashboard.incident_groups import SEVERITY_RANKS, IncidentGroup, group_incidents
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.query_params import (
    RANGES,
    Colour,
    FleetParams,
    HealthFilter,
    RangeName,
    parse_params,
    range_length,
)
from gpulse.dashboard.views.live_pages import Context, LivePage, Query

MAX_INCIDENTS = 15
MAX_ENDPOINTS = 15
MAX_NODES = 10
MAX_DISCOVERIES = 3
_MAX_ON_WALL = 6


class OverviewParams(FleetParams):
    colour: Colour = "health"
    range: RangeName = "24h"
    wall: bool = False


def _overview(fleet: Presenter, query: Query) -> Context:
    parsed = parse_params(OverviewParams, query)
    params = parsed.params
    endpoints = fleet.health.endpoints(params.labels, params.state)
    nodes = fleet.health.nodes(params.labels, params.state)
    shown = sorted(endpoints, key=lambda endpoint: endpoint.urgency)[: _MAX_ON_WALL if params.wall else MAX_ENDPOINTS]
    unhealthy = sorted((node for node in nodes if node.level != "ok"), key=lambda node: node.level.rank)
    uptime = fleet.uptimes(range_length(params.range))
    endpoint_marks = "".join([endpoint.level[0] for endpoint in endpoints])
    gpu_marks = "".join([node.marks for node in nodes])
    receivers = list(receivers_with_backlog())
    node_ids = {node.pk for node in nodes}
    discoveries = [discovery for discovery in fleet.discoveries if discovery.engine.node_id in node_ids]
    return {
        **parsed.context,
        **_incidents(fleet, params),
        "is_filtered": bool(params.label or params.state),
        "states": get_args(HealthFilter),
        "colours": get_args(Colour),
        "ranges": RANGES,
        "known_labels": fleet.health.known_labels,
        # Each entry: a noun, the URL name of its list, the total, and the count at each health level.
        "health_counts": [
            ("endpoint", "endpoints", len(endpoints), count_levels(endpoint_marks)),
            ("node", "nodes", len(nodes), count_levels("".join([node.level[0] for node in nodes]))),
            ("GPU", "", len(gpu_marks), count_levels(gpu_marks)),
        ],
        "endpoints": [
            (fleet.endpoint_row(endpoint.view), endpoint.level, uptime[endpoint.view.row.pk]) for endpoint in shown
        ],
        "endpoint_count": len(endpoints),
        "are_the_rest_ok": bool(shown) and shown[-1].level == "ok",
        "has_endpoints": bool(fleet.snapshot.endpoints),
        "has_nodes": bool(fleet.snapshot.nodes),
        "discoveries": discoveries[:MAX_DISCOVERIES],
        "discovery_count": len(discoveries),
        "grid": GpuGrid(fleet, nodes, params.colour),
        "unhealthy_nodes": unhealthy[:MAX_NODES],
        "unhealthy_node_count": len(unhealthy),
        "has_no_receiver": not receivers and not settings.DEMO,
        "failing_receivers": [receiver for receiver in receivers if receiver.last_error],
        "refused": heartbeats.read_counters(REFUSED_COUNTERS).items(),
    }


def _incidents(fleet: Presenter, params: OverviewParams) -> Context:
    labels = params.labels
    matching = fleet.open_incidents
    if labels or params.state:
        severities = {
            severity
            for severity in SEVERITY_RANKS
            if HealthLevel("ok" if severity == Severity.INFO else severity).matches(params.state)
        }
        matching = [
            incident for incident in matching if incident.severity in severities and has_labels(incident.labels, labels)
        ]
    groups = sorted(group_incidents(matching), key=_urgency)
    major, minor = [group for group in groups if not group.is_minor], [group for group in groups if group.is_minor]
    return {
        "title": f"({len(major)}) Overview" if major else "Overview",
        "incidents": major[: _MAX_ON_WALL if params.wall else MAX_INCIDENTS],
        "incident_count": len(major),
        "ended_count": sum(group.is_over for group in major),
        "worst": major[0].severity if major and not major[0].is_over else None,
        "minor": minor[:MAX_INCIDENTS],
        "minor_count": len(minor),
        "hidden_count": _count_major(fleet.open_incidents) - _count_major(matching),
    }


def _count_major(incidents: list[Incident]) -> int:
    return sum(incident.severity != "info" for incident in incidents)


def _urgency(group: IncidentGroup) -> tuple[bool, int, bool, int]:
    """Return a sort key for a group of incidents.

    Ongoing groups come first. Ties go to the worse severity, then to a group that is neither acknowledged nor silenced,
    then to the group with more inhibited incidents.
    """
    is_handled = bool(group.incident.acknowledged_at or group.incident.silenced_until)
    return group.is_over, -SEVERITY_RANKS[group.severity], is_handled, -len(group.children)


OVERVIEW = LivePage("live/overview.html", _overview)
