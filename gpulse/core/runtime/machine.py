"""Which machine this process runs on."""

from functools import cache
from pathlib import Path

from django.conf import settings


@cache
def boot_id() -> str | None:
    """An agent reports the same value, which is how a loopback address is traced to its node."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def shares_loopback_with(node_boot_id: str | None) -> bool:
    """A container has its host's boot id, but as a rule not its network."""
    return node_boot_id is not None and node_boot_id == boot_id() and not settings.OWN_LOOPBACK
