"""Reduces a node's report to a fingerprint that is cheap to compare, so that an unchanged node need not be evaluated.

Every field is part of the fingerprint unless it is excluded here. A new field is therefore never missed. A new reading
that changes constantly only makes its node be evaluated more often.
"""

import math
from dataclasses import dataclass
from operator import attrgetter

from pydantic import BaseModel

from gpulse.alerts.rules.hardware.readings import is_idle
from gpulse.common.sizes import MIB
from gpulse.protocol import report as schema

_MEMORY_STEP_BYTES = 512 * MIB
_FREE_SPACE_STEP = math.log(1.05)
_BOOT_MINUTES = 60
# Readings that change constantly on a healthy node. No alert starts with a change in one of them.
_GAUGES = (
    *("utilization_percent", "memory_bus_percent", "temperature_celsius", "power_watts", "sm_clock_mhz"),
    *("memory_clock_mhz", "pcie_generation", "pcie_replays", "ecc_corrected_volatile", "ecc_corrected_lifetime"),
)
_EVERYDAY_THROTTLES = {"idle", "software-power-cap", "application-clocks"}


def _all_but(record: type[BaseModel], *names: str) -> "attrgetter[tuple[object, ...]]":
    assert record.model_fields.keys() >= set(names)
    return attrgetter(*(name for name in record.model_fields if name not in names))


_USE = ("memory_used_bytes", "memory_free_bytes")
_MEMORY_USED = attrgetter("memory_used_bytes")
_OF_GPU = _all_but(schema.Gpu, *_GAUGES, *_USE, "throttle_reasons", "nvlinks", "mig_devices", "processes")
_OF_SLICE = _all_but(schema.MigDevice, *_USE)
_OF_PROCESS = _all_but(schema.GpuProcess, "memory_used_bytes")
_OF_HOST = _all_but(schema.Host, "memory_available_bytes", "disks", "uptime_seconds")
_OF_DISK = _all_but(schema.Disk, "free_bytes")
# Engines, events and probe results are left out, since they are stored in their own tables.
_OF_REPORT = _all_but(schema.Report, "sequence", "taken_at", "host", "gpus", "engines", "probed")


@dataclass(frozen=True, slots=True)
class ReportFingerprint:
    exact: list[object]
    levels: list[float]  # scaled so that a difference of 1 is worth a new evaluation

    def differ_from(self, evaluated: "ReportFingerprint") -> bool:
        if self.exact != evaluated.exact or len(self.levels) != len(evaluated.levels):
            return True
        return any(abs(now - then) >= 1 for now, then in zip(self.levels, evaluated.levels, strict=True))


def fingerprint_of(report: schema.Report | None) -> ReportFingerprint:
    fingerprint = ReportFingerprint([], [])
    if report is None:
        return fingerprint
    host = report.host
    fingerprint.exact.extend((_OF_REPORT(report), _OF_HOST(host), min((host.uptime_seconds or 0) // 60, _BOOT_MINUTES)))
    fingerprint.levels.append(_free_space_level(host.memory_available_bytes, host.memory_total_bytes))
    for disk in host.disks:
        fingerprint.exact.append(_OF_DISK(disk))
        fingerprint.levels.append(_free_space_level(disk.free_bytes, disk.total_bytes))
    for gpu in report.gpus:
        _add_gpu(gpu, fingerprint)
    return fingerprint


def _add_gpu(gpu: schema.Gpu, fingerprint: ReportFingerprint) -> None:
    reasons = gpu.throttle_reasons
    is_everyday = reasons is not None and _EVERYDAY_THROTTLES.issuperset(reasons)
    links = gpu.nvlinks and (len(gpu.nvlinks), [link.index for link in gpu.nvlinks if not link.active])
    fingerprint.exact.extend((_OF_GPU(gpu), is_everyday or reasons, links, gpu.processes is None))
    is_narrow = (gpu.pcie_width or 0) < (gpu.pcie_width_max or 0)
    # The `pcie-link` rule checks a link's width only while the GPU is under load.
    fingerprint.exact.append(is_narrow and is_idle(gpu))
    if gpu.processes is not None and not any(process.engine_id or process.orphaned for process in gpu.processes):
        return  # no rule depends on the other processes of a GPU that has no engine
    fingerprint.exact.extend((*map(_OF_PROCESS, gpu.processes or ()), *map(_OF_SLICE, gpu.mig_devices)))
    for used in map(_MEMORY_USED, (gpu, *gpu.mig_devices, *(gpu.processes or ()))):
        fingerprint.levels.append(-1 if used is None else used / _MEMORY_STEP_BYTES)


def _free_space_level(free: int | None, total: int | None) -> float:
    """Return free space on a logarithmic scale, on which changes count only once less than half is free."""
    return -1 if free is None or not total else math.log1p(min(free, total / 2)) / _FREE_SPACE_STEP
