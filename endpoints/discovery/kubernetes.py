"""The `kubernetes` kind of rule: each workload whose pods run an engine is an endpoint."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pydantic import ValidationError

from endpoints.discovery.findings import Findings
from endpoints.discovery.sync import Listing, Target, read_every_endpoint, sync_endpoints
from endpoints.models import DiscoveryRule, Endpoint
from endpoints.spec import Objectives
from endpoints.state.disappearance import doubtful_disappearance
from gpulse.clients.platforms.base import InstancePhase, PlatformError
from gpulse.clients.platforms.kubernetes.discovery import Workload
from gpulse.clients.platforms.kubernetes.selectors import matches
from gpulse.common.errors import describe_validation_error

_ORDINAL = re.compile(r"-\d{1,4}$")
_CLUSTER = ("api_url", "kubeconfig", "context")
_POD_SELECTION = ("namespace", "workload", "selector", "container", "port")


def store_workloads(rule: DiscoveryRule, workloads: list[Workload], now: datetime) -> Findings:
    rows, listing = read_every_endpoint(), Listing()
    # A workload keeps its endpoint when its rule gets a new URL, and when another rule for its cluster takes over.
    known = {row.discovery_key: row for row in rows.values() if row.discovery_rule_id == rule.pk}
    known = {row.discovery_key: row for row in rows.values() if _is_in_cluster_of(rule, row)} | known
    by_hand = _HandWritten(rule, (row for row in rows.values() if not row.discovery_key))
    namesakes = Counter(workload.name for workload in workloads if _key(workload) not in known)
    for workload in workloads:
        row, reason = known.get(key := _key(workload)), ""
        if workload.is_opted_out:
            reason = "an annotation opts it out"
        elif name := by_hand.covering(workload, row):
            reason = f"the endpoint {name}, which was written by hand, watches its pods"
        elif row is None and by_hand.has_name_of(workload, is_unique=namesakes[workload.name] == 1):
            reason = "an endpoint that was written by hand has its name"
        objectives, problems = _objectives(workload)
        settings = _settings(rule, workload) | {"objectives": objectives or None}
        listing.targets.append(Target(key, workload.name, workload.namespace, settings, row, reason))
        listing.notes += [f"{workload.namespace}/{workload.name}: {note}" for note in (*workload.notes, *problems)]
    seen = {target.row.pk for target in listing.targets if target.row}
    for row in rows.values():
        if row.discovery_rule_id == rule.pk and not row.retired_at and row.pk not in seen:
            _add_unlisted(listing, rule, row, now, is_list_empty=not workloads)
    return sync_endpoints(rule, listing, rows, now)


def _key(workload: Workload) -> str:
    return f"kubernetes/{workload.key}"


def _is_in_cluster_of(rule: DiscoveryRule, row: Endpoint) -> bool:
    own, wanted = row.settings.get("kubernetes"), rule.settings["kubernetes"]
    return own is not None and all(own.get(name) == wanted.get(name) for name in _CLUSTER)


def _access(rule: DiscoveryRule) -> dict[str, Any]:
    return {name: value for name, value in rule.settings["kubernetes"].items() if name in (*_CLUSTER, "ca")}


def _settings(rule: DiscoveryRule, workload: Workload) -> dict[str, Any]:
    return {
        "kubernetes": _access(rule) | {name: getattr(workload, name) for name in _POD_SELECTION},
        "url": workload.gateway,
        "labels": {"namespace": workload.namespace} | workload.labels | {"namespace": workload.namespace},
    }


def _objectives(workload: Workload) -> tuple[dict[str, str], list[str]]:
    """Return the annotated objectives that are valid, and what is wrong with the others."""
    valid, problems = {}, []
    for name, text in workload.objectives.items():
        try:
            Objectives.model_validate({name: text})
        except ValidationError as error:
            problems.append(f"The annotation for {name} is ignored: it {describe_validation_error(error.errors()[0])}.")
        else:
            valid[name] = text
    return valid, problems


def _add_unlisted(listing: Listing, rule: DiscoveryRule, row: Endpoint, now: datetime, *, is_list_empty: bool) -> None:
    """Decide about an endpoint whose workload has no pod in the list. Its own polls are the second witness."""
    source, cluster, snapshot = rule.spec.kubernetes, row.spec.kubernetes, row.platform.snapshot
    assert source and cluster
    if not _is_in_cluster_of(rule, row) or (source.namespaces and cluster.namespace not in source.namespaces):
        listing.gone[row.pk] = f"its discovery rule {rule.name} no longer covers it"
        return
    instances = snapshot.instances if snapshot else []
    is_running = any(instance.phase is not InstancePhase.DRAINING for instance in instances)
    is_deleted = snapshot is not None and (snapshot.is_deleted or not row.platform.has_had_instances)
    is_deselected = is_running and bool(source.selector)
    was_missing = row.pk in rule.findings.missing
    if was_missing and not row.platform.error:
        if is_deleted and not doubtful_disappearance(row, now):
            is_guess = snapshot and snapshot.disappearance
            listing.gone[row.pk] = "its pods are gone, and did not return" if is_guess else "its workload was deleted"
            return
        if is_deselected:
            listing.gone[row.pk] = "its pods no longer match the rule"
            return
        if is_running and is_list_empty:
            raise PlatformError(f"Kubernetes lists no workload, although {row.name} has pods: check the rule's rights")
    listing.missing.append(row.pk)
    # It may have lost its pods, or been scaled to zero. Keep it, with the rule's current settings and credentials.
    own = {name: row.settings[name] for name in ("url", "labels", "objectives") if name in row.settings}
    own["kubernetes"] = _access(rule) | {name: getattr(cluster, name) for name in _POD_SELECTION}
    listing.targets.append(Target(row.discovery_key, row.name, cluster.namespace, own, row))


class _HandWritten:
    """The endpoints that users have written, which take precedence over discovered ones."""

    def __init__(self, rule: DiscoveryRule, rows: Iterable[Endpoint]) -> None:
        self._namespaces: dict[str, str | None] = {}  # by name; None if the endpoint is not in Kubernetes
        self._in_cluster: dict[str, list[Endpoint]] = defaultdict(list)  # by namespace
        self._by_url: dict[str, str] = {}
        self._by_pod: dict[tuple[object, ...], str] = {}
        for row in rows:
            cluster = row.spec.kubernetes
            self._namespaces[row.name] = cluster.namespace if cluster else None
            self._by_url |= {target.url: row.name for target in row.spec.targets}
            if cluster and _is_in_cluster_of(rule, row):
                self._in_cluster[cluster.namespace].append(row)
            elif cluster:  # it may be the same cluster by another route, which only the pods can show
                self._by_pod |= dict.fromkeys(_pods_of(row), row.name)
                self._by_pod |= {(cluster.namespace, pod[0]): row.name for pod in _pods_of(row)}

    def covering(self, workload: Workload, row: Endpoint | None) -> str | None:
        """Return the name of an endpoint that watches some of the workload's pods. `row` is the workload's own."""
        for other in self._in_cluster.get(workload.namespace, []):
            cluster = other.spec.kubernetes
            is_selected = cluster and any(matches(cluster.selector or "", labels) for labels in workload.pod_labels)
            if cluster and is_selected and cluster.workload in (None, workload.workload):
                return other.name
        # A generated name is unique across clusters, but a StatefulSet's `chat-0` is not.
        generated = ((workload.namespace, name) for name in workload.pod_names if not _ORDINAL.search(name))
        if (name := next(filter(None, map(self._by_pod.get, generated)), None)) or row is None:
            return name
        urls = [instance.url for instance in row.instances.values()]
        names = [*map(self._by_pod.get, _pods_of(row)), *(self._by_url.get(url or "") for url in urls)]
        return next(filter(None, names), None)

    def has_name_of(self, workload: Workload, *, is_unique: bool) -> bool:
        """Return whether an endpoint has the name that the workload would get, and is not clearly another workload."""
        namespace = self._namespaces.get(workload.name, "")
        is_named = namespace == workload.namespace or (namespace is None and is_unique)
        return is_named or f"{workload.name}.{workload.namespace}" in self._namespaces


def _pods_of(row: Endpoint) -> list[tuple[object, ...]]:
    """Return what identifies each pod that the endpoint's last poll saw."""
    instances = (instance for instance in row.instances.values() if instance.members)
    return [(instance.members[0].name, instance.url, instance.created_at) for instance in instances]
