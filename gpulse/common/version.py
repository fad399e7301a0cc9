"""The version of gpulse, whichever distribution installed it."""

from contextlib import suppress
from importlib import metadata

_DISTRIBUTIONS = ("gpulse", "gpulse-agent")


def gpulse_version() -> str:
    """Return the version of the installed server or agent, or "unknown" in a source tree that is not installed."""
    for name in _DISTRIBUTIONS:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return "unknown"
