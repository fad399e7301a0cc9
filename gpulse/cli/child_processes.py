"""Supervises the child processes of `gpulse up`, which are restarted if they die and stop when the server stops."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

logger = logging.getLogger(__name__)

_FOLLOW_PARENT_VARIABLE = "GPULSE_FOLLOW_PARENT"
_RESTART_DELAY_SECONDS = 5
_STOP_TIMEOUT_SECONDS = 10


def follow_parent() -> None:
    """Make a supervised child stop when its parent exits. Do nothing in any other process.

    The child waits for the end of its standard input, a pipe that closes even if the parent is killed.
    """

    def wait() -> None:
        while os.read(0, 1024):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    if os.environ.pop(_FOLLOW_PARENT_VARIABLE, None):
        threading.Thread(target=wait, name="parent", daemon=True).start()


class SupervisedProcess(threading.Thread):
    """A thread that runs `python -m MODULE`, and restarts that process whenever it exits."""

    def __init__(self, name: str, module: str, arguments: Sequence[str], variables: Mapping[str, str] | None = None):
        super().__init__(name=name, daemon=True)
        # -P keeps the working directory, which may have its own `gpulse` or `fleet` package, off the import path.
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
            # Wait before restarting, because Ctrl-C can end the child before the parent has begun to stop.
            if self._stopping.wait(_RESTART_DELAY_SECONDS):
                return
            logger.warning("The %s exited with status %d, and is being restarted", self.name, status)

    def ask_to_stop(self) -> None:
        with self._lock:
            self._stopping.set()
            if self._process:
                self._process.terminate()

    def wait_until_stopped(self) -> None:
        if self._process:
            try:
                self._process.wait(_STOP_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
