"""Every endpoint and every node: filtered, sorted and paged by the page's address."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, get_args

from django.core.paginator import Page, Paginator
from pydantic import field_validator

from endpoints.models import State
from gpulse.alerts.api.incidents import IncidentFilter
from gpulse.alerts.matchers import has_labels
from gpulse.common.names import TextLine
from gpulse.dashboard.health import EndpointHealth, NodeHealth, natural_key
from gpulse.dashboard.incident_groups import LIST_COLUMNS, paginate_groups
from gpulse.dashboard.live import page_versions
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.query_params import (
    RANGES,
    FleetParams,
    HealthFilter,
    LabelParams,
    RangeName,
    parse_params,
    range_length,
)
from gpulse.dashboard.views.live_pages import Context, LivePage, Query

PAGE_SIZE = 50
_ENDPOINT_STATES = [*get_args(HealthFilter), *(s for s in State.values if s not in (State.DRAINING, State.UNKNOWN))]
T = TypeVar("T")


class EndpointListParams(LabelParams):
    state: str | None = None
    sort: Literal["state", "name", "uptime", "ttft", "itl", "running", "waiting", "kv", "gpus"] = "state"
    order: Literal["asc", "desc"] = "asc"
    range: RangeName = "24h"

    @field_validator("state")
    @classmethod
    def _is_a_state(cls, state: str) -> str:
        if state not in _ENDPOINT_STATES:
            raise ValueError(f"must be one of {', '.join(_ENDPOINT_STATES)}")
        return state


class NodeListParams(FleetParams):
    sort: Literal["state", "name", "gpus", "memory", "utilization", "temperature", "driver", "seen"] = "state"
    order: Literal["asc", "desc"] = "asc"


def _endpoints(fleet: Presenter, query: Query) -> Context:
    chosen = parse_params(EndpointListParams, query)
    wanted = chosen.wanted
    uptime = fleet.uptimes(range_length(wanted.range))
    keys: dict[str, Callable[[EndpointHealth], Any]] = {
        "state": lambda one: one.urgency,
        "name": lambda one: natural_key(one.view.row.name),
        "uptime": lambda one: uptime[one.view.row.pk].percent,
        "ttft": lambda one: one.view.latency("ttft_ms"),
        "itl": lambda one: one.view.latency("itl_ms"),
        "running": lambda one: one.view.total("running"),
        "waiting": lambda one: one.view.total("waiting"),
        "kv": lambda one: fleet.endpoint_row(one.view).kv_percent,
        "gpus": lambda one: len(one.view.gpus),
    }
    labelled = fleet.standings.endpoints(wanted.labels)
    matching = [one for one in labelled if one.health.fits(wanted.state) or one.view.row.state == wanted.state]
    page, found = _page(matching, keys[wanted.sort], wanted.order, query), fleet.discoveries
    return {
        **chosen.context,
        "title": "Endpoints",
        "page": page,
        "endpoints": [(fleet.endpoint_row(one.view), one.health, uptime[one.view.row.pk]) for one in page],
        "has_endpoints": bool(fleet.snapshot.endpoints),
        "discoveries": found[:PAGE_SIZE],
        "discovery_count": len(found),
        "states": _ENDPOINT_STATES,
        "ranges": RANGES,
        "known_labels": fleet.known_labels,
    }


def _nodes(fleet: Presenter, query: Query) -> Context:
    chosen = parse_params(NodeListParams, query)
    wanted = chosen.wanted
    keys: dict[str, Callable[[NodeHealth], Any]] = {
        "state": lambda one: one.health.rank,
        "name": lambda one: one.order,
        "gpus": lambda one: len(one.gpus),
        "driver": lambda one: natural_key(one.driver or "") or None,
        "seen": lambda one: fleet.nodes[one.name].last_seen,
    }
    matching = fleet.standings.nodes(wanted.labels, wanted.state)
    page = _page(matching, keys.get(wanted.sort, lambda one: one.figure(wanted.sort)), wanted.order, query)
    return {
        **chosen.context,
        "title": "Nodes",
        "page": page,
        "nodes": [(one, fleet.nodes[one.name]) for one in page],
        "has_nodes": bool(fleet.snapshot.nodes),
        "states": get_args(HealthFilter),
        "known_labels": fleet.known_labels,
    }


def _page(items: Sequence[T], key: Callable[[T], Any], order: str, query: Query) -> "Page[T]":
    """Unknown comes last in either order."""
    keyed = [(key(item), item) for item in items]
    known = sorted((pair for pair in keyed if pair[0] is not None), key=lambda pair: pair[0], reverse=order == "desc")
    ordered = [*(item for _, item in known), *(item for value, item in keyed if value is None)]
    return Paginator(ordered, PAGE_SIZE).get_page(query.get("page"))


ENDPOINTS = LivePage("board/endpoints.html", _endpoints)
NODES = LivePage("board/nodes.html", _nodes)


class IncidentListParams(LabelParams):
    state: Literal["open", "resolved"] | None = None
    rule: TextLine | None = None
    endpoint: TextLine | None = None
    node: TextLine | None = None
    min_severity: Literal["info", "warning", "critical"] | None = None


def _incidents(fleet: Presenter, query: Query) -> Context:
    chosen = parse_params(IncidentListParams, query)
    wanted, labels = IncidentFilter(**chosen.wanted.model_dump(exclude={"label"})), chosen.wanted.labels
    rows = wanted.incidents().only(*LIST_COLUMNS)
    if labels:
        # SQLite cannot look inside JSON as PostgreSQL can, and there are far fewer sets of labels than incidents.
        sets = rows.order_by().values_list("labels", flat=True).distinct()
        rows = rows.filter(labels__in=[one for one in sets if has_labels(one, labels)])
    page, folds = paginate_groups(rows, query.get("page"))
    return {**chosen.context, "title": "Incidents", "page": page, "incidents": folds, "subject": wanted.subject}


INCIDENTS = LivePage("screens/incidents.html", _incidents, page_versions.of_incident_list)
