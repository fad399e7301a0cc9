"""A pause is a file in the state folder, which is why it outlives the agent. The agent answers with another file."""

import contextlib
import time
from pathlib import Path

from gpulse.agent.state import SavedRecord
from gpulse.protocol.report import Driver, Record, Timestamp

MAX_PAUSE_SECONDS = 24 * 3600
REQUEST_FILE, STATUS_FILE = "pause.json", "driver.json"
_CLOCK_SLACK_SECONDS = 3600


class PauseRequest(Record):
    id: str
    until: Timestamp


class PauseStatus(Record):
    pause_id: str | None = None  # the pause that the agent is keeping
    readers: list[int] = []  # in a pause, the pids of NVML children that have not ended
    driver: Driver | None = None


def current_pause(folder: Path) -> PauseRequest | None:
    with contextlib.suppress(OSError, ValueError):
        pause = PauseRequest.model_validate_json((folder / REQUEST_FILE).read_bytes())
        # The upper limit keeps a clock that was set back from making it endless.
        if 0 < pause.until - time.time() <= MAX_PAUSE_SECONDS + _CLOCK_SLACK_SECONDS:
            return pause
    return None


def status_file(folder: Path) -> SavedRecord[PauseStatus]:
    return SavedRecord(folder / STATUS_FILE, PauseStatus)


def format_utc(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(timestamp))
