"""Reads the checkpoint in which the kubelet notes which pod has which device."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from gpulse.agent.procfs import HostPaths, Process, ProcFs, list_directory, read_text
from gpulse.agent.schedulers.allocations import GpuAllocations
from gpulse.protocol.report import Gpu

_KUBELETS = ("kubelet", "kubelite", "k3s-server", "k3s-agent")
_CHECKPOINT = "device-plugins/kubelet_internal_checkpoint"
_DRA_DRIVER = "plugins/gpu.nvidia.com"
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")


class _PodDevices(BaseModel):
    pod: str = Field(alias="PodUID")
    resource: str = Field(alias="ResourceName")
    devices: dict[str, list[str]] | list[str] | None = Field(None, alias="DeviceIDs")  # by NUMA node since 1.20

    @property
    def device_ids(self) -> list[str]:
        groups = self.devices.values() if isinstance(self.devices, dict) else [self.devices or []]
        # A time-sliced card is handed out as UUID::0, UUID::1 and so on.
        return [device.partition("::")[0] for group in groups for device in group]


class _CheckpointData(BaseModel):
    entries: list[_PodDevices] | None = Field(None, alias="PodDeviceEntries")


class _Checkpoint(BaseModel):
    data: _CheckpointData = Field(alias="Data")


class KubeletReader:
    def __init__(self, proc: ProcFs, roots: HostPaths) -> None:
        self._proc, self._roots = proc, roots
        self._pods: dict[tuple[int, int], str | None] = {}

    def read(self, processes: Mapping[int, Process], gpus: Sequence[Gpu]) -> GpuAllocations | None:
        """None where no kubelet runs."""
        is_seen = any(process.command in _KUBELETS for process in processes.values())
        path = self._roots.kubelet / _CHECKPOINT
        # Where the host's processes are in sight, a folder without a kubelet was left behind by an old cluster.
        sees_host = 2 in processes and processes[2].command == "kthreadd"
        if not is_seen and (sees_host or not _exists(path.parent)):
            return None
        grants = GpuAllocations("kubernetes")
        try:
            entries = _Checkpoint.model_validate_json(read_text(path)).data.entries or []
        except ValidationError:
            grants.doubt = f"a kubelet runs here, and the agent cannot read {path}"
            return grants
        entries = [entry for entry in entries if entry.resource.startswith("nvidia.com/")]
        # The kubelet drops an ended pod's entry only when it next hands out a device.
        living = self._living_pods(processes) if is_seen and entries else set()
        names = _pod_names(self._roots.pod_logs) if entries else {}
        for entry in entries:
            for device in entry.device_ids if entry.pod in living or not living else ():
                if not grants.give(gpus, device, names.get(entry.pod, entry.pod)):
                    grants.doubt = "Kubernetes has handed out a device that the agent cannot match to a card"
        if _exists(self._roots.kubelet / _DRA_DRIVER):
            grants.doubt = "Kubernetes hands out cards here by dynamic resource allocation, which is not read"
        return grants

    def _living_pods(self, processes: Mapping[int, Process]) -> set[str]:
        """A pod has a process, its sandbox, even while its containers wait or crash. Each is looked at once."""
        keys = [(process.pid, process.start_ticks) for process in processes.values() if process.parent != 2]
        self._pods = {key: self._pods[key] if key in self._pods else self._pod_of(key[0]) for key in keys}
        return {pod for pod in self._pods.values() if pod}

    def _pod_of(self, pid: int) -> str | None:
        match = _POD_UID.search(self._proc.text(pid, "cgroup"))
        return match[1].replace("_", "-") if match else None


def _pod_names(logs: Path) -> dict[str, str]:
    """Each pod has a folder called NAMESPACE_NAME_UID."""
    folders = (name.split("_") for name in list_directory(logs))
    return {parts[2]: f"{parts[0]}/{parts[1]}" for parts in folders if len(parts) == 3}


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return False
