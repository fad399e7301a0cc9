"""Reads the state of the node's InfiniBand and RoCE ports from sysfs."""

from pathlib import Path

from gpulse.agent.procfs import list_directory, read_text
from gpulse.protocol.report import MAX_INFINIBAND_PORTS, InfinibandPort


def read_ports(root: Path) -> list[InfinibandPort] | None:
    ports = [
        InfinibandPort(
            name=f"{device}/{number}",
            state=_read_state(root / device / "ports" / number / "state"),
            physical_state=_read_state(root / device / "ports" / number / "phys_state"),
        )
        for device in sorted(list_directory(root))
        # Virtual functions are skipped, because they come and go with the pods or guests that use them.
        if "physfn" not in list_directory(root / device / "device")
        for number in sorted(list_directory(root / device / "ports"))
    ]
    return ports[:MAX_INFINIBAND_PORTS] or None


def _read_state(path: Path) -> str | None:
    """Return the state name from a file such as `4: ACTIVE`."""
    return read_text(path).partition(":")[2].strip() or None
