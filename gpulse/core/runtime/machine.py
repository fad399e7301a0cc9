"""Identifies the machine that this process runs on."""

from functools import cache
from pathlib import Path

from django.conf import settings


@cache
def boot_id() -> str | None:
    """Return the kernel's boot id.

    An agent on this machine reports the same id, which ties a loopback URL to its node.
    """
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def shares_loopback_with(node_boot_id: str | None) -> bool:
    """Return whether localhost means the same to this process as to that node.

    A container has its host's boot id but usually its own network, which GPULSE_OWN_LOOPBACK declares.
    """
    return node_boot_id is not None and node_boot_id == boot_id() and not settings.OWN_LOOPBACK
