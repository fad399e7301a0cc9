"""Computes a live page's version: the inputs of the page, in a form that is cheap to compare.

While a page's version is unchanged, its last rendering is reused, for up to `rendering.MAX_REUSE`.
"""

from django.db.models import Count

from endpoints.snapshot import EndpointView, ReplicaView
from fleet.models import Node
from gpulse.alerts.models import Incident
from gpulse.dashboard.presenter import Presenter


def of_node_page(fleet: Presenter, name: str) -> object:
    """Return the version of a node's page.

    The version does not cover probe results, so what they add to a memory breakdown appears only when the node's next
    report changes the version.
    """
    if (node := fleet.nodes.get(name)) is None:
        return None
    engines = [(engine.row_version, fleet.engine_name(engine)) for engine in fleet.engines_on(node)]
    return _of_node(fleet, node), engines, fleet.incident_versions("node", name)


def of_endpoint_page(fleet: Presenter, name: str) -> object:
    if (view := fleet.endpoints.get(name)) is None:
        return None
    return _of_endpoint(fleet, view), fleet.incident_versions("endpoint", name), fleet.active_runs.get(view.row.pk)


def of_incident_page(fleet: Presenter, id: int) -> object:
    columns = [field.attname for field in Incident._meta.concrete_fields if field.name not in ("charts", "log_lines")]
    row = Incident.objects.filter(pk=id).values(*columns).annotate(Count("timeline_entries")).first()
    if row is None:
        return None
    node, view = fleet.nodes.get(row["node"]), fleet.endpoints.get(row["endpoint"])
    related = fleet.incident_versions("parent_id", id), fleet.incident_versions("id", row["parent_id"])
    return row, related, node and _of_node(fleet, node), view and _of_endpoint(fleet, view)


def of_incident_list(fleet: Presenter) -> object:
    """Return the version of the list. Only open incidents count, since a resolved one no longer changes."""
    return fleet.open_incident_versions


def _of_node(fleet: Presenter, node: Node) -> object:
    return node.row_version, node.is_live(fleet.now), [gpu.row_version for gpu in node.known_gpus]


def _of_endpoint(fleet: Presenter, view: EndpointView) -> object:
    replicas = [_of_replica(fleet, replica) for replica in (*view.replicas, view.gateway) if replica]
    return view.row.row_version, view.timing, replicas


def _of_replica(fleet: Presenter, replica: ReplicaView) -> object:
    nodes = [*(engine.node for engine in replica.engines), replica.node]
    engines = [engine.row_version for engine in replica.launches]
    return replica.row.row_version, engines, [_of_node(fleet, node) for node in nodes if node]
