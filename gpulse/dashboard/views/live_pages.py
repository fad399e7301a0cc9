"""Serves live pages, and defines the pages of one node, one endpoint and one incident."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlencode

from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.template.loader import render_to_string
from django.utils import timezone
from django.utils.safestring import SafeString

from endpoints.api.changes import change_detail
from endpoints.latency.slo.budgets import Slo, slos_of
from endpoints.latency.summary import endpoint_latency
from endpoints.losses import has_acceptable_loss
from endpoints.models import Endpoint
from endpoints.snapshot_loader import retired_view
from endpoints.state.uptime import uptimes
from gpulse.alerts.incidents.acknowledgements import MAX_NOTE_LENGTH
from gpulse.alerts.incidents.charts import charts_in, copy_of, has_percentiles, is_about_slowness
from gpulse.alerts.incidents.subjects import about_row
from gpulse.alerts.incidents.timeline import timeline_of
from gpulse.alerts.models import Incident
from gpulse.alerts.settings import AlertSettings
from gpulse.alerts.silences import matcher_for, silences_that_are
from gpulse.capacity.benchmarks.results import latest_runs
from gpulse.capacity.benchmarks.target import refusal_reason
from gpulse.capacity.right_sizing.fleet import recent_sizing
from gpulse.core.middleware.auth_middleware import principal_of
from gpulse.dashboard.context_processors import permissions
from gpulse.dashboard.gpu_rows import gpu_rows
from gpulse.dashboard.incident_groups import LIST_COLUMNS, IncidentGroup, group_incidents
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.query_params import RANGES, range_length
from gpulse.dashboard.silence_scope import describe_scope
from gpulse.diagnosis.launch import format_command
from gpulse.protocol.change_table import figure_rows
from gpulse.protocol.changes import ChangeDetail

Context = dict[str, Any]
Query = Mapping[str, str]

_MAX_RECENT = 8
_MAX_TIMELINE = 300
_LARGE_FIELDS = ("log_lines", "charts")
_LARGE_DEPLOY_FIELDS = ("deploy__chart_json", "deploy__state_json")
_BUDGET_PERIOD = timedelta(days=30)
_BUDGET_SECONDS = 15
_MAX_CACHED_BUDGETS = 500
_budget_cache: dict[tuple[int, int], list[Slo]] = {}


@dataclass(frozen=True)
class LivePage:
    """A template and the function that builds its context, used for both the page load and its websocket updates."""

    template: str
    context: Callable[..., Context]

    def render(
        self, fleet: Presenter, query: Query, arguments: Mapping[str, Any], user_permissions: Mapping[str, bool]
    ) -> tuple[str, SafeString]:
        """Return the title and the content. Many browsers share the content, so it must hold no per-user data."""
        context = self.context(fleet, query, **arguments)
        return context["title"], render_to_string(self.template, {**context, **user_permissions})


def show(request: HttpRequest, live_page: LivePage, **arguments: Any) -> HttpResponse:
    """Serve a live page's first rendering inside live.html, whose script then opens the websocket."""
    fleet, user_permissions = Presenter(timezone.now()), permissions(principal_of(request))
    evaluated_ms = fleet.evaluated_ms
    title, content = live_page.render(fleet, request.GET.dict(), arguments, user_permissions)
    return render(request, "live.html", {"title": title, "content": content, "evaluated_ms": evaluated_ms})


def _node(fleet: Presenter, query: Query, name: str) -> Context:
    if (node := fleet.nodes.get(name)) is None:
        raise Http404
    panel = fleet.node_panel(node)
    running = fleet.engines_on(node)
    incidents = _open_and_recent(fleet, "node", node.pk, name)
    return {
        "title": name,
        "panel": panel,
        "rows": gpu_rows(fleet, panel),
        "node": node,
        "has_missing_gpus": any(tile.reading is None for tile in panel.tiles),
        "engines": [
            (engine, format_command(engine.launch), fleet.replicas_by_engine.get(engine.pk)) for engine in running
        ],
        "events": node.events.all()[:_MAX_RECENT],
        "incidents": [group for group in incidents if not group.incident.resolved_at],
        "resolved_incidents": [group for group in incidents if group.incident.resolved_at],
        "is_cloned": name in fleet.cloned_node_names,
        "lacks_agent_broker": bool(settings.REDIS_URL and not settings.AGENT_BROKER_URL),
        **_range(query),
    }


def _endpoint(fleet: Presenter, query: Query, name: str) -> Context:
    if (view := fleet.endpoints.get(name) or retired_view(name)) is None:
        raise Http404
    row = fleet.endpoint_row(view)
    return {
        "title": name,
        "endpoint": view,
        "row": row,
        "budgets": _budgets(view.row, fleet.now),
        "has_acceptable_loss": has_acceptable_loss(view.row),
        "is_serverless": bool(view.row.spec.runpod),
        "leads_with_probes": row.latency.basis_of("ttft").source != "served",
        "uptime": uptimes(fleet.now, range_length(_range(query)["range"]), view.row)[view.row.pk],
        "replicas": [fleet.replica_panel(replica) for replica in view.replicas],
        "gateway": fleet.replica_panel(view.gateway) if view.gateway else None,
        "changes": view.row.changes.exclude(kind="benchmark")
        .select_related("deploy")
        .defer(*_LARGE_DEPLOY_FIELDS)[:_MAX_RECENT],
        "sizing": None if view.row.spec.runpod else recent_sizing(fleet.snapshot, view),
        "runs": latest_runs(view.row),
        "benchmark_refusal": refusal_reason(view),
        "incidents": _open_and_recent(fleet, "endpoint", view.row.pk, name),
        **_range(query),
    }


def _budgets(endpoint: Endpoint, now: datetime) -> list[Slo]:
    """Return the endpoint's SLOs over 30 days. They move slowly, so a result is reused for a few seconds."""
    key = (endpoint.row_version, int(now.timestamp() // _BUDGET_SECONDS))
    if (slos := _budget_cache.get(key)) is None:
        if len(_budget_cache) >= _MAX_CACHED_BUDGETS:
            _budget_cache.clear()
        slos = _budget_cache[key] = slos_of([endpoint], now - _BUDGET_PERIOD, now)
    return slos


def _incident(fleet: Presenter, query: Query, id: int) -> Context:
    incident = get_object_or_404(Incident, pk=id)
    node, timeline = fleet.nodes.get(incident.node or ""), timeline_of(incident)
    node = node if node and incident.is_about_node(node.pk, node.name) else None
    endpoint = next(
        (view for name, view in fleet.endpoints.items() if incident.is_about_endpoint(view.row.pk, name)), None
    )
    gpus = [gpu for gpu in node.known_gpus if gpu.uuid == incident.gpu] if node else []
    copy, shows_latency = copy_of(incident), is_about_slowness(incident)
    figures = {name: value for name, value in incident.figures.items() if value is not None}
    change = change_detail(figures.pop("change_id")) if "change_id" in figures else None
    return {
        "title": incident.title,
        "incident": incident,
        "node": node,
        "endpoint": endpoint,
        "tiles": [fleet.tile(gpu) for gpu in gpus or (endpoint.gpus if endpoint else [])],
        "figures": None if change else figures.items(),
        "timeline": timeline[-_MAX_TIMELINE:],
        "earlier_entries": len(timeline[:-_MAX_TIMELINE]),
        "max_note_length": MAX_NOTE_LENGTH,
        "charts": charts_in(copy),
        "has_latency_charts": has_percentiles(copy),
        "latency": endpoint_latency(endpoint, fleet.now)
        if endpoint and shows_latency and incident.is_ongoing
        else None,
        "parent": Incident.objects.defer(*_LARGE_FIELDS).filter(pk=incident.parent_id).first()
        if incident.parent_id
        else None,
        "children": incident.children.only(*LIST_COLUMNS).order_by("pk"),
        **_silence_context(incident, fleet),
        **(verdict_context(change) if change else {}),
    }


def verdict_context(change: ChangeDetail) -> Context:
    has_points = bool(change.chart.before or change.chart.after)
    return {
        "change": change,
        "figure_rows": figure_rows(change.figures),
        "load_chart": change.chart.model_dump_json() if has_points else None,
    }


def _silence_context(incident: Incident, fleet: Presenter) -> Context:
    alert_settings, matcher, now = AlertSettings.load(), matcher_for(incident), fleet.now
    silences = [silence for silence in silences_that_are("active", now) if silence.matcher.matches(incident)]
    windows = [window for window in alert_settings.maintenance if window.matches(incident)]
    return {
        "settings": alert_settings,
        "silences": [(silence, describe_scope(silence, incident, fleet.open_incidents)) for silence in silences],
        "windows": [(window, until) for window in windows if (until := window.ends_at(now))],
        "matcher": matcher,
        "silence_lengths": ["1h", "4h", "1d"],
        "silence_query": urlencode(matcher.model_dump(exclude_defaults=True)),
    }


def _open_and_recent(fleet: Presenter, field: str, pk: int, name: str) -> list[IncidentGroup]:
    resolved = Incident.objects.filter(about_row(field, pk, name)).exclude(resolved_at=None).only(*LIST_COLUMNS)
    return group_incidents([*fleet.incidents_with(field, name), *resolved[:3]])


def _range(query: Query) -> Context:
    return {"ranges": RANGES, "range": query["range"] if query.get("range") in RANGES else "1h"}


NODE = LivePage("live/node.html", _node)
ENDPOINT = LivePage("live/endpoint.html", _endpoint)
INCIDENT = LivePage("live/incident.html", _incident)
