"""The overview page: headline figures, incidents, the GPU grid and endpoints. Each list has the worst first."""

from typing import get_args
from urllib.parse import urlencode

from django.conf import settings

from endpoints.state.status import OUTAGE_STATES
from fleet.ingest.reports import REFUSED_COUNTERS
from gpulse.alerts.api.receivers import receivers_with_backlog
from gpulse.alerts.matchers import has_labels
from gpulse.alerts.models import Incident, Severity
from gpulse.capacity.figures.trends import load_trends
from gpulse.core import heartbeats
from gpulse.dashboard.gpu_grid import GpuGrid
from gpulse.dashboard.headline_figures import headline_figures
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
MAX_NODES = 5
MAX_DISCOVERIES = 3
_WALL_ROWS = 16  # in the wall screen's left column, where an endpoint takes one row and an incident two
_MAX_WORST_INCIDENTS = 5  # as many as fit the first screen


class OverviewParams(FleetParams):
    colour: Colour = "health"
    range: RangeName = "24h"
    wall: bool = False


def _overview(fleet: Presenter, query: Query) -> Context:
    parsed = parse_params(OverviewParams, query)
    params = parsed.params
    labelled = fleet.health.endpoints(params.labels)
    endpoints = [endpoint for endpoint in labelled if endpoint.level.matches(params.state)]
    nodes = fleet.health.nodes(params.labels, params.state)
    incidents = _incidents(fleet, params)
    max_shown = _WALL_ROWS - 2 * len(incidents["incidents"]) if params.wall else MAX_ENDPOINTS
    shown = sorted(endpoints, key=lambda endpoint: endpoint.urgency)[:max_shown]
    unhealthy = sorted((node for node in nodes if node.level != "ok"), key=lambda node: node.level.rank)
    uptime = fleet.uptimes(range_length(params.range))
    endpoint_marks = "".join([endpoint.level[0] for endpoint in endpoints])
    gpu_marks = "".join([node.marks for node in nodes])
    trends = load_trends(fleet.now)
    receivers = list(receivers_with_backlog())
    node_ids = {node.pk for node in nodes}
    discoveries = [discovery for discovery in fleet.discoveries if discovery.engine.node_id in node_ids]
    return {
        **parsed.context,
        **incidents,
        "is_filtered": bool(params.label or params.state),
        "trends": trends,
        "figures": headline_figures(trends, [endpoint.view for endpoint in labelled]),
        "fleet_gpu_count": sum([len(node.gpus) for node in fleet.health.nodes({})]),
        "label_query": f"?{urlencode({'label': params.label})}" if params.label else "",
        "states": get_args(HealthFilter),
        "colours": get_args(Colour),
        "ranges": RANGES,
        "known_labels": fleet.health.known_labels,
        # Each entry: a noun, the URL name of its list, the total, and the count at each health level.
        "endpoint_counts": [("endpoint", "endpoints", len(endpoints), count_levels(endpoint_marks))],
        "grid_counts": [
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
        "is_empty": not (fleet.snapshot.nodes or fleet.snapshot.endpoints or fleet.open_incidents or params.wall),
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
    out_of_service = {name for name, view in fleet.endpoints.items() if view.row.state in OUTAGE_STATES}
    groups = sorted(group_incidents(matching), key=lambda group: _urgency(group, out_of_service))
    major, minor = [group for group in groups if not group.is_minor], [group for group in groups if group.is_minor]
    ongoing = {group.severity for group in major if not group.is_over}
    return {
        "title": f"({len(major)}) Overview" if major else "Overview",
        "incidents": major[:_MAX_WORST_INCIDENTS],
        "more_incidents": [] if params.wall else major[_MAX_WORST_INCIDENTS:MAX_INCIDENTS],
        "incident_count": len(major),
        "ended_count": sum(group.is_over for group in major),
        "worst": max(ongoing, key=SEVERITY_RANKS.__getitem__, default=None),
        "minor": minor[:MAX_INCIDENTS],
        "minor_count": len(minor),
        "hidden_count": _count_major(fleet.open_incidents) - _count_major(matching),
    }


def _count_major(incidents: list[Incident]) -> int:
    return sum(incident.severity != "info" for incident in incidents)


def _urgency(group: IncidentGroup, out_of_service: set[str]) -> tuple[bool, int, bool, bool, bool, int]:
    """Return a sort key for a group of incidents.

    Ongoing groups come first, then the worse severity. Ties go to a group that is neither acknowledged nor silenced,
    to one whose endpoint is out of service now, to a state before a past event, and to more inhibited incidents.
    """
    ongoing = [incident for incident in (group.incident, *group.children) if incident.is_ongoing]
    return (
        not ongoing,
        -SEVERITY_RANKS[group.severity],
        bool(group.incident.acknowledged_at or group.incident.silenced_until),
        not any(incident.endpoint in out_of_service for incident in ongoing),
        all(incident.happened_at for incident in ongoing),
        -len(group.children),
    )


OVERVIEW = LivePage("live/overview.html", _overview)
