"""Updates the database to match a fleet file, in one transaction."""

from dataclasses import dataclass

from django.db import transaction
from django.utils import timezone

from endpoints.models import Endpoint, Replica
from endpoints.service import SaveResult, save_endpoint
from endpoints.spec import Timing
from fleet import exporters
from fleet.models import Node
from gpulse.alerts.models import Receiver
from gpulse.alerts.receivers.service import remove_receiver, save_receiver
from gpulse.alerts.rule_settings import RuleOverrideError, check_overrides
from gpulse.alerts.settings import AlertSettings
from gpulse.capacity.cost.prices import Prices
from gpulse.common.errors import InputError
from gpulse.core.db.row_locks import lock_all
from gpulse.core.stored_settings import StoredSettings
from gpulse.fleetfile.fleet_file import FleetFile
from probes.exporter_scrapes import make_scrapes_due
from probes.schedule import make_all_due


@dataclass(frozen=True)
class AppliedChange:
    what: str
    change: SaveResult


@transaction.atomic
def apply_fleet(file: FleetFile, *, dry_run: bool = False, prune: bool = False) -> list[AppliedChange]:
    """Apply the file and return its changes. Whatever the file omits is kept, unless `prune` is set."""
    fleet, applied = file.fleet, []
    try:
        check_overrides(fleet.alerts or AlertSettings())
    except RuleOverrideError as error:
        raise file.error_at(("alerts", *error.place), error) from None
    # Lock all rows up front. Locking them in the file's order could deadlock with the probes, which use another order.
    lock_all(Node.objects.exclude(exporter_url=""), Endpoint.objects.all(), Replica.objects.filter(retired_at=None))
    for kind, given in ((Timing, fleet.defaults), (AlertSettings, fleet.alerts)):
        if given or prune:
            applied.append(AppliedChange(kind.section, _store(given or kind(), prune)))
    if fleet.prices or (prune and Prices.load() != Prices()):
        applied.append(AppliedChange(Prices.section, _store(fleet.prices or Prices(), prune)))
    nodes = []
    for index, exporter in enumerate(fleet.nodes):
        try:
            node, change = _save_node(exporter)
        except InputError as error:
            raise file.error_at(("nodes", index), error) from None
        nodes.append(node)
        applied.append(AppliedChange(f"node {node.name}", change))
    for index, endpoint in enumerate(fleet.endpoints):
        try:
            change = save_endpoint(endpoint, from_file=file.path is not None)
        except InputError as error:
            raise file.error_at(("endpoints", index), error) from None
        applied.append(AppliedChange(f"endpoint {endpoint.name}", change))
    for index, spec in enumerate(fleet.receivers):
        try:
            applied.append(AppliedChange(f"receiver {spec.name}", save_receiver(spec)))
        except InputError as error:
            raise file.error_at(("receivers", index), error) from None
    if prune:
        for noun, rows in (
            ("node", Node.objects.exclude(exporter_url="").exclude(pk__in=[node.pk for node in nodes])),
            ("endpoint", Endpoint.objects.exclude(name__in=[spec.name for spec in fleet.endpoints])),
        ):
            applied += [
                AppliedChange(f"{noun} {name}", SaveResult.REMOVED) for name in rows.values_list("name", flat=True)
            ]
            rows.delete()
        for receiver in Receiver.objects.exclude(name__in=[spec.name for spec in fleet.receivers]):
            applied.append(AppliedChange(f"receiver {receiver.name}", SaveResult.REMOVED))
            remove_receiver(receiver)
    # Check for duplicate exporters last, since a file may swap two nodes' URLs.
    for index, (exporter, node) in enumerate(zip(fleet.nodes, nodes, strict=True)):
        try:
            exporters.refuse_duplicate(exporter, node)
        except InputError as error:
            raise file.error_at(("nodes", index), error) from None
    if AppliedChange(Timing.section, SaveResult.UPDATED) in applied:
        make_all_due(timezone.now())
        make_scrapes_due(timezone.now())
    transaction.set_rollback(dry_run)
    return applied


def _save_node(spec: exporters.ExporterSpec) -> tuple[Node, SaveResult]:
    node = exporters.find(spec) or Node()
    change = SaveResult.UPDATED if node.pk else SaveResult.CREATED
    return node, change if exporters.save(node, spec) else SaveResult.UNCHANGED


def _store(section: StoredSettings, prune: bool) -> SaveResult:
    """Store a settings section. Without `prune`, fields that the file omits keep their stored values."""
    stored = type(section).load()
    if not prune:
        section = stored.model_copy(update={name: getattr(section, name) for name in section.model_fields_set})
    is_same = section.model_dump() == stored.model_dump()
    section.store()
    return SaveResult.UNCHANGED if is_same else SaveResult.UPDATED
