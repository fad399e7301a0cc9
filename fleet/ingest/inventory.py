"""Keeps the rows for a node's GPUs and engines in step with its reports, writing only when they change."""

import hashlib
from datetime import datetime

from django.db import transaction
from django.db.models import Q, QuerySet
from pydantic_core import to_json

from fleet.ingest import clock_skew
from fleet.models import Engine, Gpu, Node
from gpulse.core.audit import changes
from gpulse.protocol import report as schema


def slot_of(engine: schema.Engine) -> str:
    """Return the engine's slot: a name that all launches of one server share, so that a restart is recognised."""
    if engine.routes:
        route = engine.routes[0]
        return f"{route.host}:{route.port}" if route.host else f"port {route.port}"
    return engine.model or f"pid {engine.pid}"


def sync_inventory(node: Node, report: schema.Report, at: datetime) -> bool:
    """Update the node's GPU and engine rows from the report, and return whether anything had to be written."""
    held: dict[str, list[str]] = {engine.id: [] for engine in report.engines}
    for gpu in report.gpus:
        for engine_id in held.keys() & [process.engine_id for process in gpu.processes or ()]:
            held[engine_id].append(gpu.uuid)
    gpus = [(gpu.uuid, gpu.index, gpu.name, gpu.pci_bus_id) for gpu in report.gpus]
    digest = hashlib.sha256(to_json((gpus, report.engines, held, node.clock_error))).hexdigest()
    # A GPU that two nodes report is checked at every report, since the other node may stop reporting.
    if digest == node.inventory_digest and not node.contested_gpus:
        return False
    _sync_gpus(node, at)
    _sync_engines(node, report, held, at)
    node.inventory_digest = digest
    return True


def _sync_gpus(node: Node, at: datetime) -> None:
    node.contested_gpus = {}
    # Skip GPUs with no index. The agent only remembers those from earlier, and a user may have deleted their rows on
    # purpose.
    present = [reading for reading in node.listed_gpus if reading.index is not None]
    rows = Gpu.objects.filter(uuid__in=[reading.uuid for reading in present])
    stored = {gpu.uuid: gpu for gpu in rows}
    if new := [_new_row(node, reading) for reading in present if reading.uuid not in stored]:
        Gpu.objects.bulk_create(new, ignore_conflicts=True)  # another node may be adding the same GPU
        stored = {gpu.uuid: gpu for gpu in rows.all()}
    for reading in present:
        # Another node that had this GPU may be removed at any moment, and the GPU's row with it.
        gpu = stored.get(reading.uuid) or _new_row(node, reading)
        if gpu.pk is None:
            gpu.save()
        elif gpu.node_id != node.pk:
            owner = Node.objects.filter(pk=gpu.node_id).first()
            if owner and owner.is_live(at) and owner.reading(gpu.uuid):
                node.contested_gpus[gpu.uuid] = owner.name
                continue
            # Make the former owner sync again at its next report, so that it finds that it has lost the GPU.
            Node.objects.filter(pk=gpu.node_id).update(inventory_digest="")
        wanted = (node.pk, reading.index, reading.name or gpu.name, reading.pci_bus_id or gpu.pci_bus_id)
        if wanted != (gpu.node_id, gpu.index, gpu.name, gpu.pci_bus_id):
            gpu.node_id, gpu.index, gpu.name, gpu.pci_bus_id = wanted
            gpu.save()
    # Delete a missing GPU whose PCI address or index another GPU now has. That GPU is its replacement, or the same GPU
    # now that its UUID is readable.
    same_address = Q(pci_bus_id__in=[reading.pci_bus_id for reading in present if reading.pci_bus_id])
    same_index = Q(pci_bus_id="", index__in=[reading.index for reading in present])
    _missing_gpus(node).filter(same_address | same_index).delete()


def _new_row(node: Node, reading: schema.Gpu) -> Gpu:
    name, address = reading.name or "", reading.pci_bus_id or ""
    return Gpu(uuid=reading.uuid, node_id=node.pk, index=reading.index, name=name, pci_bus_id=address)


def _missing_gpus(node: Node) -> QuerySet[Gpu]:
    return node.gpus.exclude(uuid__in=[reading.uuid for reading in node.listed_gpus])


def _sync_engines(node: Node, report: schema.Report, held: dict[str, list[str]], at: datetime) -> None:
    stored = {engine.launch_id: engine for engine in node.engines.filter(launch_id__in=held)}
    for details in report.engines:
        engine = stored.setdefault(details.id, Engine(node=node, launch_id=details.id))
        engine.slot = slot_of(details)
        engine.details_json = details.model_dump_json(exclude_none=True)
        # An unreadable or lost GPU lists no processes, which does not mean that the engine left it.
        unreadable = {gpu.uuid for gpu in report.gpus if gpu.processes is None}
        engine.gpu_uuids = held[details.id] + [uuid for uuid in engine.gpu_uuids if uuid in unreadable]
        engine.started_at = min(clock_skew.start_time(node, details.started_at, engine.started_at), at)
        engine.listening_since = engine.listening_since or (at if details.listening else None)
        engine.ended_at = None
        engine.save()
    node.engines.filter(ended_at=None).exclude(launch_id__in=held).update(ended_at=at)


@transaction.atomic
def forget_missing_gpus(node: Node) -> int:
    """Delete the GPUs that the node no longer lists, and return how many there were."""
    # Read again under the lock that ingest takes, since a report may just have brought a GPU back.
    current = Node.objects.select_for_update().filter(pk=node.pk).first()
    missing = _missing_gpus(current) if current else Gpu.objects.none()
    changes.set_detail(f"forgot {', '.join(missing.values_list('uuid', flat=True)) or 'no GPU'}")
    forgotten = missing.delete()[0]
    Node.objects.filter(pk=node.pk).update(inventory_digest="")  # the new row version also refreshes its pages
    return forgotten
