"""The `agents` kind of rule: each engine that an agent reports on a selected node is an endpoint."""

from collections import defaultdict
from datetime import datetime, timedelta

from endpoints.discovery.departure import was_stopped, why_departed
from endpoints.discovery.findings import Findings
from endpoints.discovery.sync import Listing, Target, name_stem, read_every_endpoint, sync_endpoints
from endpoints.discovery.unwatched import Discovery
from endpoints.models import DiscoveryRule, Endpoint
from endpoints.snapshot import EndpointView, FleetSnapshot
from endpoints.snapshot_loader import load_stored_snapshot
from fleet.models import Engine, Node

RETIRE_AFTER = timedelta(minutes=10)  # since a stop on purpose, which may be the start of a restart
# An engine in a container may be a pod, which a Kubernetes rule needs this long to find and to poll.
_KUBERNETES_FIRST = timedelta(seconds=90)
_PREFIX = "agents/"


def store_engines(rule: DiscoveryRule, _: None, now: datetime) -> Findings:
    fleet = load_stored_snapshot(now)
    try:
        rows = read_every_endpoint()
        own = {row.discovery_key: row for row in rows.values() if row.discovery_key.startswith(_PREFIX)}
        return sync_endpoints(rule, _listing(rule, fleet, own), rows, now)
    finally:
        fleet.release_references()


def _listing(rule: DiscoveryRule, fleet: FleetSnapshot, rows: dict[str, Endpoint]) -> Listing:
    assert rule.spec.agents
    wanted, listing, watchers = rule.spec.agents.labels.items(), Listing(), _OtherWatchers(fleet)
    nodes = {node.name: node for node in fleet.nodes if wanted <= node.labels.items()}
    running = {
        _key(engine): engine
        for engine in fleet.engines
        if engine.node.name in nodes and engine.ended_at is None and engine.details.routes
    }
    vacant = defaultdict(list)
    for key, known in rows.items():
        if key not in running:
            vacant[known.settings.get("node")].append(known)
    waits = DiscoveryRule.objects.filter(settings__has_key="kubernetes").exists()
    for key, engine in running.items():
        found = Discovery(engine)
        row = rows.get(key) or _take_predecessor(found, vacant[engine.node.name])
        is_new = row is None or row.retired_at is not None
        may_be_pod = waits and engine.details.container_id and fleet.now - engine.started_at < _KUBERNETES_FIRST
        if is_new and (may_be_pod or not engine.node.is_live(fleet.now)):
            continue
        if other := watchers.of(found):
            reason = f"the endpoint {other} already watches it"
        else:
            reason = "" if found.url or not is_new else "neither gpulse nor the node's agent can reach it"
        settings = _settings(found.url or (row.spec.url if row else None), engine.node)
        listing.targets.append(Target(key, found.name, engine.node.name, settings, row, reason))
    seen = {target.row.pk for target in listing.targets if target.row}
    for view in fleet.endpoints:
        if view.row.discovery_rule_id == rule.pk and view.row.pk not in seen:
            _add_ended(listing, view, nodes.get(view.row.spec.node or ""), fleet, watchers)
    return listing


def _key(engine: Engine) -> str:
    return f"{_PREFIX}{engine.node.name}/{engine.slot}"


def _settings(url: str | None, node: Node) -> dict[str, object]:
    return {"url": url, "node": node.name, "labels": node.labels}


def _take_predecessor(found: Discovery, vacant: list[Endpoint]) -> Endpoint | None:
    """Return the node's endpoint for the same model whose engine has ended, as this one may be it on a new port."""
    stem = name_stem(found.name)
    qualified = f"{stem}.{name_stem(found.engine.node.name)}"
    row = next((row for row in vacant if row.name == stem or row.name.startswith(qualified)), None)
    if row:
        vacant.remove(row)
    return row


def _add_ended(
    listing: Listing, view: EndpointView, node: Node | None, fleet: FleetSnapshot, watchers: "_OtherWatchers"
) -> None:
    """Retire an endpoint that has no running engine, unless that engine crashed or may be restarting."""
    row = view.row
    if node is None:
        listing.gone[row.pk] = "its node is gone, or no longer has the rule's labels"
        return
    linked = [launch for replica in view.replicas for launch in replica.launches]
    launches = linked or [engine for engine in fleet.engines_on(node) if _key(engine) == row.discovery_key]
    last = launches[-1] if launches else None
    is_stopped = why_departed(view) if linked else last and was_stopped(last)
    if last and last.ended_at and fleet.now - last.ended_at >= RETIRE_AFTER and is_stopped:
        listing.gone[row.pk] = "its engine was stopped on purpose"
        return
    other = watchers.of_url(row.spec.url, node.name)
    reason = f"the endpoint {other} already watches it" if other else ""
    listing.targets.append(Target(row.discovery_key, row.name, node.name, _settings(row.spec.url, node), row, reason))


class _OtherWatchers:
    """Finds the endpoint, written by hand or found in Kubernetes, that already watches an engine."""

    def __init__(self, fleet: FleetSnapshot) -> None:
        self._names: dict[object, str] = {}
        for view in fleet.endpoints:
            for replica in [] if view.row.discovery_key.startswith(_PREFIX) else view.replicas:
                members = replica.instance.members if replica.instance else []
                ids: set[object] = {
                    (replica.row.url, replica.row.node_name),
                    *(launch.pk for launch in replica.launches),
                    *(member.container_id for member in members if member.container_id),
                }
                self._names |= dict.fromkeys(ids, view.row.name)

    def of(self, found: Discovery) -> str | None:
        engine = found.engine
        linked = self._names.get(engine.pk) or self._names.get(engine.details.container_id)
        return linked or self.of_url(found.url, engine.node.name)

    def of_url(self, url: str | None, node: str) -> str | None:
        return self._names.get((url, node)) or self._names.get((url, ""))
