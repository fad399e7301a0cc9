"""Describes the fleet's GPUs and drivers for the compatibility checks."""

from collections import defaultdict
from collections.abc import Iterable

from fleet.models import Gpu, Node
from gpulse.diagnosis.compatibility import GpuHardware


def hardware_of(gpu: Gpu) -> GpuHardware:
    reading, driver = gpu.reading, gpu.node.report.driver if gpu.node.report else None
    return GpuHardware(
        name=gpu.name or None,
        capability=reading.compute_capability if reading else None,
        driver=driver.version if driver else None,
        driver_cuda=driver.cuda_version if driver else None,
    )


def kinds_of_hardware(nodes: Iterable[Node]) -> dict[GpuHardware, list[Gpu]]:
    """Group the GPUs by model and driver, with the largest group first."""
    kinds = defaultdict(list)
    for gpu in (gpu for node in nodes for gpu in node.known_gpus if gpu.reading):
        kinds[hardware_of(gpu)].append(gpu)
    return dict(sorted(kinds.items(), key=lambda item: -len(item[1])))
