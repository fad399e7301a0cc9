"""The agent's end of one NVML child. Nothing here waits without a limit."""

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
    pass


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
        self._requests, self._answers = self._process.stdin, self._process.stdout
        self.pid = self._process.pid
        self._buffer = b""
        self.asked_at = 0.0
        self.skipped: Collection[int] = ()

    def ask(self, skip: Collection[int] = (), only: int | None = None) -> None:
        self.asked_at, self.skipped = time.monotonic(), skip
        with contextlib.suppress(BrokenPipeError):  # `receive` finds that it has ended
            self._requests.write(json.dumps({"skip": list(skip), "only": only}).encode() + b"\n")

    def receive(self, timeout_seconds: float) -> dict[str, Any]:
        """The next message. Raises TimeoutError or ChildEnded."""
        deadline = time.monotonic() + timeout_seconds
        poller = select.poll()
        poller.register(self._answers, select.POLLIN)
        while b"\n" not in self._buffer:
            if not poller.poll(max(0, deadline - time.monotonic()) * 1000):
                raise TimeoutError
            chunk = self._answers.read(65536)
            if not chunk:
                raise NvmlChildExited
            self._buffer += chunk
        line, _, self._buffer = self._buffer.partition(b"\n")
        try:
            return dict(json.loads(line))
        except (ValueError, TypeError):  # something that Python ran at start-up has printed
            return self.receive(deadline - time.monotonic())

    def kill(self) -> None:
        """A process that is blocked inside the driver may outlive this. See `has_ended`."""
        self._process.kill()
        self._requests.close()
        self._answers.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)

    def has_ended(self) -> bool:
        return self._process.poll() is not None
