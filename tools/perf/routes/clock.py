"""Holds Django's clock still, so that the seeded fleet stays current for as long as it is measured.

`python -m tools.perf.routes.clock TIME ARGUMENTS...` runs a gpulse command at that time. The last line of its standard
error is its peak memory in MB.
"""

import atexit
import re
import sys
from collections.abc import Callable
from datetime import datetime
from pathlib import Path


def hold_clock(now: Callable[[], datetime]) -> None:
    from django.utils import timezone

    timezone.now = now


def memory_mb(field: str) -> float:
    """Return a figure of this process: VmRSS for its memory now, or VmHWM for the peak."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


if __name__ == "__main__":
    from gpulse.cli.main import main

    held_at = datetime.fromisoformat(sys.argv.pop(1))
    hold_clock(lambda: held_at)
    atexit.register(lambda: print(f"\n{memory_mb('VmHWM')}", file=sys.stderr))
    main()
