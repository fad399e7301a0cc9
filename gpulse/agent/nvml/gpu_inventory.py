"""Remembers which GPUs the node has, because a GPU that has failed may no longer give its UUID."""

from pathlib import Path

from pydantic import ValidationError

from gpulse.agent.nvml.reader import Fields, NvmlReading
from gpulse.agent.state import SavedRecord
from gpulse.protocol.report import Gpu, Id, Record

FORGET_AFTER_SECONDS = 7 * 24 * 3600
_MAX_GPUS = 64
_MAX_PROCESSES = 256


class _KnownGpu(Record):
    uuid: Id
    index: int | None = None
    name: str | None = None
    pci_bus_id: str | None = None
    missing_since: float | None = None


class _SavedInventory(Record):
    gpus: list[_KnownGpu] = []


class GpuInventory:
    def __init__(self, node: str, path: Path | None) -> None:
        self._node = node
        self._saved = SavedRecord(path, _SavedInventory)
        self._known = {gpu.uuid: gpu for gpu in (self._saved.load() or _SavedInventory()).gpus}

    def identify(self, reading: NvmlReading, now: float) -> list[Gpu]:
        """Every GPU that was read, and every one that should have been."""
        if reading.count is None:
            status = reading.driver["status"] if reading.driver.get("status") in ("hung", "paused") else "unreadable"
            return [_unread_gpu(known, status, reading.driver.get("status_detail")) for known in self._known.values()]
        named = {index: gpu["uuid"] for index, gpu in reading.gpus.items() if _is_valid_uuid(gpu.get("uuid"))}
        unseen = [known for known in self._known.values() if known.uuid not in named.values()]
        gpus, listed = [], []
        for index, fields in sorted(reading.gpus.items()):
            known = (
                _KnownGpu(uuid=named[index]) if index in named else _pop_match(unseen, index, fields.get("pci_bus_id"))
            )
            identity = self._known.get(known.uuid, known).model_dump() if known else {}
            # A GPU that has never given its UUID is named after the node, so that two nodes do not claim one GPU.
            uuid = known.uuid if known else f"{self._node[:100]}:gpu-{index}"
            read = {name: value for name, value in fields.items() if value is not None}
            gpus.append(gpu := _validate(identity | read | {"uuid": uuid, "index": index}))
            if known:
                listed.append(_KnownGpu(uuid=uuid, index=index, name=gpu.name, pci_bus_id=gpu.pci_bus_id))
        slots = {gpu.pci_bus_id for gpu in listed} - {None}
        missing = [
            known.model_copy(update={"index": None, "missing_since": known.missing_since or now})
            for known in unseen
            # Another card in the same slot is a replacement.
            if known.pci_bus_id not in slots and now - (known.missing_since or now) < FORGET_AFTER_SECONDS
        ][: _MAX_GPUS - len(gpus)]
        self._known = {known.uuid: known for known in listed + missing}
        self._saved.save(_SavedInventory(gpus=listed + missing))
        return gpus + [_unread_gpu(known, "missing", "the driver no longer lists this GPU") for known in missing]


def _is_valid_uuid(uuid: object) -> bool:
    try:
        _KnownGpu.model_validate({"uuid": uuid})
    except ValidationError:
        return False
    return True


def _pop_match(unseen: list[_KnownGpu], index: int, pci_bus_id: str | None) -> _KnownGpu | None:
    for known in unseen:
        if known.pci_bus_id == pci_bus_id if pci_bus_id else known.index == index:
            unseen.remove(known)
            return known
    return None


def _unread_gpu(known: _KnownGpu, status: str, detail: str | None) -> Gpu:
    return _validate(known.model_dump() | {"status": status, "status_detail": detail})


def _validate(fields: Fields) -> Gpu:
    """A reading outside the schema's range is unknown, and does not cost the others."""
    if len(fields.get("processes", ())) > _MAX_PROCESSES:
        largest_first = sorted(fields["processes"], key=lambda process: -(process["memory_used_bytes"] or 0))
        fields["processes"] = largest_first[:_MAX_PROCESSES]
    try:
        return Gpu.model_validate(fields)
    except ValidationError as error:
        wrong = {problem["loc"][0] for problem in error.errors()}
        return Gpu.model_validate({name: value for name, value in fields.items() if name not in wrong})
