"""The GPU allocations that one scheduler has made on this node."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpulse.protocol.report import Allocation, Gpu


@dataclass
class GpuAllocations:
    scheduler: str
    doubt: str | None = None  # why a GPU with no allocation may still be unavailable
    by_gpu: dict[str, list[Allocation]] = field(default_factory=dict)

    def add(self, gpus: Sequence[Gpu], uuid: str, holder: str | None, user: str | None = None) -> bool:
        """Record an allocation of the GPU or MIG device `uuid`. Return False if the node has no such device."""
        for gpu in gpus:
            if uuid == gpu.uuid or any(uuid == device.uuid for device in gpu.mig_devices):
                mig_uuid = None if uuid == gpu.uuid else uuid
                allocation = Allocation(scheduler=self.scheduler, holder=holder, user=user, mig_uuid=mig_uuid)
                if allocation not in self.by_gpu.setdefault(gpu.uuid, []):
                    self.by_gpu[gpu.uuid].append(allocation)
                return True
        return False
