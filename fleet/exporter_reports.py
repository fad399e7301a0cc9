"""Turns a dcgm-exporter's page into the report that an agent would send, with None for all that it lacks."""

from datetime import datetime, timedelta

from fleet.models import Node
from gpulse.clients.dcgm import DcgmField, DcgmValues, ExporterGpu, ExporterPage
from gpulse.common.sizes import MIB
from gpulse.protocol import report as schema

_RUN_ID = "dcgm"
_FELL_OFF_THE_BUS = 79
_COUNTS = {
    "sm_clock_mhz": DcgmField.SM_CLOCK,
    "memory_clock_mhz": DcgmField.MEMORY_CLOCK,
    "pcie_replays": DcgmField.PCIE_REPLAYS,
    "ecc_corrected_volatile": DcgmField.ECC_CORRECTED,
    "ecc_uncorrected_volatile": DcgmField.ECC_UNCORRECTED,
    "ecc_corrected_lifetime": DcgmField.ECC_CORRECTED_LIFETIME,
    "ecc_uncorrected_lifetime": DcgmField.ECC_UNCORRECTED_LIFETIME,
    "remapped_rows_correctable": DcgmField.ROWS_CORRECTABLE,
    "remapped_rows_uncorrectable": DcgmField.ROWS_UNCORRECTABLE,
}
# No running card reads 0 for these: it means that there is no sensor, as on a vGPU.
_SENSORS = {
    "temperature_celsius": DcgmField.TEMPERATURE,
    "power_watts": DcgmField.POWER,
    "power_limit_watts": DcgmField.POWER_LIMIT,
}


def report_of(node: Node, page: ExporterPage, interval: timedelta, at: datetime) -> schema.Report:
    sequence = node.sequence + 1
    # The series holds the last code for as long as DCGM runs. Only a change is news, and the first page has no past.
    fresh = [(uuid, xid) for uuid, xid in last_xids(page).items() if node.report and node.last_xids.get(uuid) != xid]
    schedulers = sorted({claim.scheduler for card in page.cards for claim in card.claims})
    return schema.Report(
        node=node.name,
        run_id=_RUN_ID,
        sequence=sequence,
        taken_at=at.timestamp(),
        interval_seconds=interval.total_seconds(),
        driver=schema.Driver(version=page.driver_version),
        host=schema.Host(hostname=page.hostname),
        gpus=[reading_of(card) for card in page.cards],
        schedulers=[schema.Scheduler(name=name) for name in schedulers] or None,
        events=[
            schema.XidEvent(id=f"dcgm-{sequence}-{number}", at=at.timestamp(), xid=xid, gpu_uuid=uuid)
            for number, (uuid, xid) in enumerate(fresh)
        ],
    )


def last_xids(page: ExporterPage) -> dict[str, int]:
    return {card.uuid: xid for card in page.cards if (xid := int(card.figures.get(DcgmField.LAST_XID, 0)))}


def reading_of(card: ExporterGpu) -> schema.Gpu:
    figures = card.figures
    identity = {"uuid": card.uuid, "index": card.index, "name": card.name, "pci_bus_id": card.pci_bus_id}
    if figures.get(DcgmField.LAST_XID) == _FELL_OFF_THE_BUS:
        return schema.Gpu.model_validate(identity | {"status": "lost", "status_detail": "Its last Xid is 79."})
    if not figures and not any(instance.figures for instance in card.instances.values()):
        return schema.Gpu.model_validate(identity | {"status": "unreadable", "status_detail": "Every value is blank."})
    devices = [
        # The page gives an instance no UUID of its own.
        {"uuid": f"{card.uuid}/{number}", "name": one.profile, "gpu_instance_id": number, **_memory(one.figures)}
        for number, one in card.instances.items()
    ]
    return schema.Gpu.model_validate(
        {
            **identity,
            **_memory(figures),
            **{name: int(figures[figure]) for name, figure in _COUNTS.items() if figure in figures},
            **{name: figures.get(figure) or None for name, figure in _SENSORS.items()},
            "utilization_percent": figures.get(DcgmField.UTILIZATION_PERCENT),
            "memory_bus_percent": figures.get(DcgmField.MEMORY_BUS_PERCENT),
            "remap_failed": bool(figures[DcgmField.REMAP_FAILED]) if DcgmField.REMAP_FAILED in figures else None,
            "mig_enabled": True if devices else None,
            "mig_devices": devices,
            "allocations": _allocations(card) or None,
        }
    )


def _allocations(card: ExporterGpu) -> list[schema.Allocation]:
    return [
        schema.Allocation(
            scheduler=claim.scheduler,
            holder=claim.holder,
            mig_uuid=None if claim.instance is None else f"{card.uuid}/{claim.instance}",
        )
        for claim in card.claims[: schema.MAX_ALLOCATIONS]
    ]


def _memory(figures: DcgmValues) -> dict[str, int | None]:
    """The default page has no total. It is the sum of the three parts, and unknown without any one of them."""
    parts = {
        "memory_free_bytes": figures.get(DcgmField.FREE_MIB),
        "memory_used_bytes": figures.get(DcgmField.USED_MIB),
        "memory_reserved_bytes": figures.get(DcgmField.RESERVED_MIB),
    }
    known = [size for size in parts.values() if size is not None]
    total = figures.get(DcgmField.TOTAL_MIB) or (sum(known) if len(known) == len(parts) else None)
    sizes = parts | {"memory_total_bytes": total} if total != 0 else {}
    return {name: None if mib is None else round(mib * MIB) for name, mib in sizes.items()}
