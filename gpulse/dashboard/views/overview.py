"""The first page: problems, then endpoints, then the GPU grid. Each part is bounded, and has the worst first."""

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

MAX_INCIDENTS, MAX_ENDPOINTS, MAX_NODES, MAX_DISCOVERIES = 15, 15, 10, 3
_MAX_ON_WALL = 6


class OverviewParams(FleetParams):
    colour: Colour = "health"
    range: RangeName = "24h"
    wall: bool = False


def _overview(fleet: Presenter, query: Query) -> Context:
    chosen = parse_params(OverviewParams, query)
    wanted, standings = chosen.wanted, fleet.standings
    endpoints, nodes = standings.endpoints(wanted.labels, wanted.state), standings.nodes(wanted.labels, wanted.state)
    shown = sorted(endpoints, key=lambda one: one.urgency)[: _MAX_ON_WALL if wanted.wall else MAX_ENDPOINTS]
    troubled = sorted((one for one in nodes if one.health != "ok"), key=lambda one: one.health.rank)
    uptime, marks = fleet.uptimes(range_length(wanted.range)), "".join([one.marks for one in nodes])
    receivers = fleet.unhurried("receivers", lambda: list(receivers_with_backlog()))
    hosts = {one.pk for one in nodes}
    found = [one for one in fleet.discoveries if one.engine.node_id in hosts]
    return {
        **chosen.context,
        **_incidents(fleet, wanted),
        "is_filtered": bool(wanted.label or wanted.state),
        "states": get_args(HealthFilter),
        "colours": get_args(Colour),
        "ranges": RANGES,
        "known_labels": fleet.known_labels,
        "tallies": [
            ("endpoint", "endpoints", len(endpoints), count_levels("".join([one.health[0] for one in endpoints]))),
            ("node", "nodes", len(nodes), count_levels("".join([one.health[0] for one in nodes]))),
            ("GPU", "", len(marks), count_levels(marks)),
        ],
        "endpoints": [(fleet.endpoint_row(one.view), one.health, uptime[one.view.row.pk]) for one in shown],
        "endpoint_count": len(endpoints),
        "are_the_rest_ok": bool(shown) and shown[-1].health == "ok",
        "has_endpoints": bool(fleet.snapshot.endpoints),
        "has_nodes": bool(fleet.snapshot.nodes),
        "discoveries": found[:MAX_DISCOVERIES],
        "discovery_count": len(found),
        "grid": GpuGrid(fleet, nodes, wanted.colour),
        "troubled": troubled[:MAX_NODES],
        "troubled_count": len(troubled),
        "has_no_receiver": not receivers and not settings.DEMO,
        "failing_receivers": [receiver for receiver in receivers if receiver.last_error],
        "refused": fleet.unhurried("refused", lambda: heartbeats.read_counters(REFUSED_COUNTERS)).items(),
    }


def _incidents(fleet: Presenter, wanted: OverviewParams) -> Context:
    labels = wanted.labels
    matching = fleet.open_incidents
    if labels or wanted.state:
        fitting = {
            one for one in SEVERITY_RANKS if HealthLevel("ok" if one == Severity.INFO else one).fits(wanted.state)
        }
        matching = [one for one in matching if one.severity in fitting and has_labels(one.labels, labels)]
    folds = sorted(group_incidents(matching), key=_urgency)
    major, minor = [one for one in folds if not one.is_minor], [one for one in folds if one.is_minor]
    return {
        "title": f"({len(major)}) Overview" if major else "Overview",
        "incidents": major[: _MAX_ON_WALL if wanted.wall else MAX_INCIDENTS],
        "incident_count": len(major),
        "over_count": sum(one.is_over for one in major),
        "worst": major[0].severity if major and not major[0].is_over else None,
        "minor": minor[:MAX_INCIDENTS],
        "minor_count": len(minor),
        "hidden_count": _count_major(fleet.open_incidents) - _count_major(matching),
    }


def _count_major(incidents: list[Incident]) -> int:
    return sum(one.severity != "info" for one in incidents)


def _urgency(one: IncidentGroup) -> tuple[bool, int, bool, int]:
    """What is still happening comes first. Among equals, what nobody has seen to, and then what inhibits most."""
    is_seen_to = bool(one.incident.acknowledged_at or one.incident.silenced_until)
    return one.is_over, -SEVERITY_RANKS[one.severity], is_seen_to, -len(one.children)


OVERVIEW = LivePage("screens/overview.html", _overview)
