"""The agent's end of the pipe to one NVML child process. Every wait has a timeout."""

import contextlib
import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Collection
from typing import Any


class NvmlChildExited(Exception):
    """The child closed its output before it finished responding."""


class NvmlChild:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpulse.agent.nvml.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env={name: value for name, value in os.environ.items() if not name.startswith("GPULSE_")},
            process_group=0,  # Ctrl-C is for the agent, which then ends the child
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._responses = self._process.stdin, self._process.stdout
        self.pid = self._process.pid
        self._buffer = b""
        self.requested_at = 0.0
        self.skipped: Collection[int] = ()

    def ask(self, skip: Collection[int] = (), only: int | None = None) -> None:
        self.requested_at, self.skipped = time.monotonic(), skip
        with contextlib.suppress(BrokenPipeError):  # `receive` then reports that the child has exited
            self._requests.write(json.dumps({"skip": list(skip), "only": only}).encode() + b"\n")

    def receive(self, timeout_seconds: float) -> dict[str, Any]:
        """Return the next message. Raises TimeoutError or NvmlChildExited."""
        deadline = time.monotonic() + timeout_seconds
        poller = select.poll()
        poller.register(self._responses, select.POLLIN)
        while b"\n" not in self._buffer:
            if not poller.poll(max(0, deadline - time.monotonic()) * 1000):
                raise TimeoutError
            chunk = self._responses.read(65536)
            if not chunk:
                raise NvmlChildExited
            self._buffer += chunk
        line, _, self._buffer = self._buffer.partition(b"\n")
        try:
            return dict(json.loads(line))
        except (ValueError, TypeError):  # skip stray output from Python's start-up
            return self.receive(deadline - time.monotonic())

    def kill(self) -> None:
        """Kill the child. A process that is blocked inside the driver may survive, so check `has_ended` afterwards."""
        self._process.kill()
        self._requests.close()
        self._responses.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)

    def has_ended(self) -> bool:
        return self._process.poll() is not None
