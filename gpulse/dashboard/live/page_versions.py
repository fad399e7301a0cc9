"""What a live page is drawn from, in a form that is cheap to compare. While it is the same, so is the page."""

from django.db.models import Count

from endpoints.snapshot import EndpointView, ReplicaView
from fleet.models import Node
from gpulse.alerts.models import Incident
from gpulse.dashboard.presenter import Presenter


def of_node_page(fleet: Presenter, name: str) -> object:
    """What probes add to its engines' ledgers waits for its next report."""
    if (node := fleet.nodes.get(name)) is None:
        return None
    engines = [(engine.row_version, fleet.engine_name(engine)) for engine in fleet.engines_on(node)]
    return _of_node(fleet, node), engines, fleet.incidents_as_shown("node", name)


def of_endpoint_page(fleet: Presenter, name: str) -> object:
    if (view := fleet.endpoints.get(name)) is None:
        return None
    return _of_endpoint(fleet, view), fleet.incidents_as_shown("endpoint", name), fleet.active_runs.get(view.row.pk)


def of_incident_page(fleet: Presenter, id: int) -> object:
    columns = [field.attname for field in Incident._meta.concrete_fields if field.name not in ("charts", "log_lines")]
    row = Incident.objects.filter(pk=id).values(*columns).annotate(Count("timeline_entries")).first()
    if row is None:
        return None
    node, view = fleet.nodes.get(row["node"]), fleet.endpoints.get(row["endpoint"])
    related = fleet.incidents_as_shown("parent_id", id), fleet.incidents_as_shown("id", row["parent_id"])
    return row, related, node and _of_node(fleet, node), view and _of_endpoint(fleet, view)


def of_incident_list(fleet: Presenter) -> object:
    """An incident changes only while it is open."""
    return fleet.open_incidents_as_shown


def _of_node(fleet: Presenter, node: Node) -> object:
    return node.row_version, node.is_live(fleet.now), [gpu.row_version for gpu in node.known_gpus]


def _of_endpoint(fleet: Presenter, view: EndpointView) -> object:
    replicas = [_of_replica(fleet, replica) for replica in (*view.replicas, view.gateway) if replica]
    return view.row.row_version, view.timing, replicas


def _of_replica(fleet: Presenter, replica: ReplicaView) -> object:
    nodes = [*(engine.node for engine in replica.engines), replica.node]
    engines = [engine.row_version for engine in replica.launches]
    return replica.row.row_version, engines, [_of_node(fleet, node) for node in nodes if node]
