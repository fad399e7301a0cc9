"""The processes that `gpulse up` runs beside the server. They are restarted if they die, and end when it does."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

logger = logging.getLogger(__name__)

_FOLLOW_PARENT_VARIABLE = "GPULSE_FOLLOW_PARENT"
_RESTART_SECONDS = 5
_STOP_SECONDS = 10


def follow_parent() -> None:
    """In a child: stop when the parent's end of standard input closes, which happens even if it is killed."""

    def wait() -> None:
        while os.read(0, 1024):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    if os.environ.pop(_FOLLOW_PARENT_VARIABLE, None):
        threading.Thread(target=wait, name="parent", daemon=True).start()


class SupervisedProcess(threading.Thread):
    def __init__(self, name: str, module: str, arguments: Sequence[str], variables: Mapping[str, str] | None = None):
        super().__init__(name=name, daemon=True)
        # -P keeps the caller's folder, which may have an `agent` or a `core` of its own, off the import path.
        self._command = [sys.executable, "-P", "-m", module, *arguments]
        self._variables = {**os.environ, **(variables or {}), _FOLLOW_PARENT_VARIABLE: "1"}
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._stopping = threading.Event()

    def run(self) -> None:
        while True:
            with self._lock:
                if self._stopping.is_set():
                    return
                self._process = subprocess.Popen(self._command, env=self._variables, stdin=subprocess.PIPE)
            status = self._process.wait()
            # Ctrl-C reaches the children as well, and may get to them first.
            if self._stopping.wait(_RESTART_SECONDS):
                return
            logger.warning("The %s exited with status %d, and is started again", self.name, status)

    def ask_to_stop(self) -> None:
        with self._lock:
            self._stopping.set()
            if self._process:
                self._process.terminate()

    def wait_until_stopped(self) -> None:
        if self._process:
            try:
                self._process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
