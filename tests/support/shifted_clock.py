"""Steps the time of day of the real processes that a test starts. The machine's clock is left alone."""

import subprocess
from pathlib import Path

from tests.support.services import require_program


class ShiftedClock:
    """Start a process with `env`, then call `step`."""

    def __init__(self, directory):
        library, self._file, self._seconds = directory / "shifted_clock.so", directory / "clock-offset", 0
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            [require_program("cc", "gcc", package="gcc"), "-shared", "-fPIC", "-o", library, source], check=True
        )
        self.env = {"LD_PRELOAD": str(library), "CLOCK_OFFSET_FILE": str(self._file)}

    def step(self, offset):
        self._seconds += int(offset.total_seconds())
        (draft := self._file.with_suffix(".new")).write_text(str(self._seconds))
        draft.replace(self._file)
