"""Updates the database to match a fleet file, in one transaction."""

from collections import Counter
from dataclasses import dataclass, replace

from django.db import transaction
from django.utils import timezone

from endpoints.models import DiscoveryRule, Endpoint, Replica
from endpoints.service import SaveResult
from endpoints.spec import Timing
from fleet import exporters
from fleet.models import Node
from gpulse.alerts.known_names import KnownNames
from gpulse.alerts.models import Receiver
from gpulse.alerts.receivers.service import remove_receiver, save_receiver
from gpulse.alerts.rule_settings import RuleOverrideError, check_overrides
from gpulse.alerts.settings import AlertSettings
from gpulse.capacity.cost.price_warnings import price_warnings
from gpulse.capacity.cost.prices import Prices
from gpulse.common.errors import InputError
from gpulse.core.audit import changes
from gpulse.core.db.row_locks import lock_all
from gpulse.core.stored_settings import StoredSettings
from gpulse.fleetfile.diff import fields_by_subject
from gpulse.fleetfile.discovery_rules import apply_rules
from gpulse.fleetfile.endpoint_plan import EndpointPlan
from gpulse.fleetfile.fleet_file import FleetFile, FleetSpec
from gpulse.protocol.apply_result import AppliedOut, FieldChangeOut
from probes.exporter_scrapes import make_scrapes_due
from probes.schedule import make_all_due


@dataclass(frozen=True)
class AppliedChange:
    what: str
    change: SaveResult
    fields: list[FieldChangeOut] | None = None  # only in a dry run
    warnings: tuple[str, ...] = ()

    def out(self) -> AppliedOut:
        is_dropped = self.change == SaveResult.KEY_DROPPED
        out = AppliedOut(
            what=self.what, change=SaveResult.UPDATED if is_dropped else self.change, keys_dropped=is_dropped
        )
        if self.warnings:
            out.warnings = list(self.warnings)
        return out if self.fields is None else out.model_copy(update={"fields": self.fields})


def apply_fleet(file: FleetFile, *, dry_run: bool = False, prune: bool = False) -> list[AppliedChange]:
    """Apply the file and return its changes. Whatever the file omits is kept, unless `prune` is set."""
    try:
        check_overrides(file.fleet.alerts or AlertSettings())
    except RuleOverrideError as error:
        raise file.error_at(("alerts", *error.place), error) from None
    # Plan the endpoints before the transaction, which on SQLite holds up every other writer.
    plan = EndpointPlan(file)
    if dry_run:
        return _with_warnings(_dry_run(file, plan, prune=prune), file.fleet)
    plan.prepare()
    with transaction.atomic():
        applied = _write(file, plan, dry_run=False, prune=prune)
    return _with_warnings(applied, file.fleet)


def _with_warnings(applied: list[AppliedChange], fleet: FleetSpec) -> list[AppliedChange]:
    """Add to each change a warning for each name or label in it that matches nothing."""
    known = KnownNames(fleet.endpoints)
    warnings = {
        AlertSettings.section: known.settings_warnings(fleet.alerts or AlertSettings()),
        Prices.section: price_warnings(known, fleet.prices or Prices()),
        **{f"receiver {spec.name}": known.label_warnings(spec.labels) for spec in fleet.receivers},
    }
    return [replace(item, warnings=tuple(warnings[item.what])) if item.what in warnings else item for item in applied]


def _dry_run(file: FleetFile, plan: EndpointPlan, *, prune: bool) -> list[AppliedChange]:
    """Write all but the endpoints, see what that changed, and roll back."""
    with transaction.atomic(), changes.recording() as recording:
        applied = _write(file, plan, dry_run=True, prune=prune)
        rows = recording.rows()
        transaction.set_rollback(True)
    fields = fields_by_subject([*rows, *plan.describe_edits()])
    return [replace(item, fields=fields.get(item.what, [])) for item in applied]


def _write(file: FleetFile, plan: EndpointPlan, *, dry_run: bool, prune: bool) -> list[AppliedChange]:
    fleet, applied = file.fleet, []
    # Lock all rows up front. Locking them in the file's order could deadlock with the probes, which use another order.
    lock_all(DiscoveryRule.objects.all())
    lock_all(Node.objects.exclude(exporter_url=""), Endpoint.objects.all(), Replica.objects.filter(retired_at=None))
    for kind, given in ((Timing, fleet.defaults), (AlertSettings, fleet.alerts)):
        if given or prune:
            applied.append(AppliedChange(kind.section, _store(given or kind(), prune)))
    if fleet.prices or (prune and Prices.load() != Prices()):
        applied.append(AppliedChange(Prices.section, _store(fleet.prices or Prices(), prune)))
    saved = _save_nodes(file)
    nodes = [node for node, _ in saved]
    applied += [change for _, change in saved]
    if not dry_run:
        plan.write()
    applied += [AppliedChange(f"endpoint {name}", result) for name, result in plan.results.items()]
    for name, result, warnings in apply_rules(file, prune=prune):
        applied.append(AppliedChange(f"discovery rule {name}", result, warnings=warnings))
    for index, spec in enumerate(fleet.receivers):
        try:
            applied.append(AppliedChange(f"receiver {spec.name}", save_receiver(spec)))
        except InputError as error:
            raise file.error_at(("receivers", index), error) from None
    if prune:
        applied += _prune(file, nodes, dry_run=dry_run)
    _refuse_duplicate_exporters(file, nodes)  # last, since a file may swap two nodes' URLs
    if AppliedChange(Timing.section, SaveResult.UPDATED) in applied and not dry_run:
        make_all_due(timezone.now())
        make_scrapes_due(timezone.now())
    return applied


def _save_nodes(file: FleetFile) -> list[tuple[Node, AppliedChange]]:
    """Save each of the file's exporters over the node that has its name, or else its URL, or as a new node."""
    stored = list(Node.objects.defer("packed_report")) if file.fleet.nodes else []
    by_name, by_url = {node.name: node for node in stored}, {node.exporter_url: node for node in reversed(stored)}
    saved = []
    for index, spec in enumerate(file.fleet.nodes):
        node = by_name.get(spec.name or "") or by_url.get(spec.url) or Node()
        by_name.pop(node.name, None)
        if by_url.get(node.exporter_url) is node:
            del by_url[node.exporter_url]
        result = SaveResult.UPDATED if node.pk else SaveResult.CREATED
        try:
            result = result if exporters.save(node, spec) else SaveResult.UNCHANGED
        except InputError as error:
            raise file.error_at(("nodes", index), error) from None
        by_name[node.name] = node
        saved.append((node, AppliedChange(f"node {node.name}", result)))
    return saved


def _refuse_duplicate_exporters(file: FleetFile, nodes: list[Node]) -> None:
    readers = Counter(Node.objects.values_list("exporter_url", flat=True) if nodes else [])
    for index, (spec, node) in enumerate(zip(file.fleet.nodes, nodes, strict=True)):
        try:
            if readers[spec.url] > (node.exporter_url == spec.url):
                exporters.refuse_duplicate(spec, node)
        except InputError as error:
            raise file.error_at(("nodes", index), error) from None


def _prune(file: FleetFile, listed_nodes: list[Node], *, dry_run: bool) -> list[AppliedChange]:
    """Remove the exporters, endpoints and receivers that the file does not list, unless a rule discovered them."""
    nodes = Node.objects.exclude(exporter_url="").exclude(pk__in=[node.pk for node in listed_nodes])
    endpoints = Endpoint.objects.filter(discovery_key="").exclude(name__in=[spec.name for spec in file.fleet.endpoints])
    receivers = Receiver.objects.exclude(name__in=[spec.name for spec in file.fleet.receivers])
    removed = [
        AppliedChange(f"{noun} {name}", SaveResult.REMOVED)
        for noun, rows in (("node", nodes), ("endpoint", endpoints), ("receiver", receivers))
        for name in rows.values_list("name", flat=True)
    ]
    nodes.delete()  # in a dry run too, since that frees their URLs
    if not dry_run:
        changes.watch_all(endpoints)  # in one query, where deleting would take one for each
        endpoints.delete()
        for receiver in receivers:
            remove_receiver(receiver)
    return removed


def _store(section: StoredSettings, prune: bool) -> SaveResult:
    """Store a settings section. Without `prune`, fields that the file omits keep their stored values."""
    stored = type(section).load()
    if not prune:
        section = stored.model_copy(update={name: getattr(section, name) for name in section.model_fields_set})
    is_same = section.model_dump(exclude_unset=True) == stored.model_dump(exclude_unset=True)
    section.store()
    return SaveResult.UNCHANGED if is_same else SaveResult.UPDATED
