"""Runs a claimed benchmark in a child process, and keeps the run's row in sync with that process until it ends."""

import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

from django.db import InterfaceError, OperationalError, connection
from django.utils import timezone

from gpulse.bench.messages import RunOrder, RunUpdate
from gpulse.capacity.benchmarks.lifecycle import HEARTBEAT_TIMEOUT, claim_run
from gpulse.capacity.benchmarks.recording import record_end, record_progress
from gpulse.capacity.models import Run, RunState
from gpulse.core.runtime.background import reconnecting

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.5
_STOP_SECONDS = 7
# -P keeps the working directory off the import path.
_COMMAND = [sys.executable, "-P", "-m", "gpulse.bench.child"]


def start_run(run_id: int) -> None:
    """Start the run in the background. Do nothing if another process has claimed it."""
    if order := claim_run(run_id, timezone.now()):
        RunSupervisor(run_id, order).start()


def end_runs() -> None:
    """Stop this process's runs at shutdown, and wait for them to store their partial results."""
    supervisors = [thread for thread in threading.enumerate() if isinstance(thread, RunSupervisor)]
    for supervisor in supervisors:
        supervisor.stop("The gpulse process that ran it was stopped.")
    for supervisor in supervisors:
        supervisor.join(_STOP_SECONDS + 1)


class RunSupervisor(threading.Thread):
    """A thread that owns one run's child process."""

    def __init__(self, run_id: int, order: RunOrder) -> None:
        super().__init__(name=f"run {run_id}", daemon=True)
        self._run_id, self._order = run_id, order
        self._latest, self._stored = RunUpdate(), RunUpdate()
        self._stop_reason = ""

    def stop(self, reason: str) -> None:
        self._stop_reason = self._stop_reason or reason

    def run(self) -> None:
        try:
            self._finish(self._supervise())
        except Exception:
            logger.exception("Benchmark run %d failed", self._run_id)
            failed = {"state": RunState.FAILED, "reason": "gpulse could not run it. Its log says why."}
            Run.objects.filter(pk=self._run_id, state=RunState.RUNNING).update(**failed, ended_at=timezone.now())
        finally:
            connection.close()

    def _supervise(self) -> int:
        """Run the child process until it ends or must be stopped, and return its exit status."""
        variables = {name: value for name, value in os.environ.items() if not name.startswith("GPULSE_")}
        # A separate process session shields the child from Ctrl-C, so that it has time to send its result when stopped.
        process = subprocess.Popen(
            _COMMAND, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert process.stdin is not None
        reader = threading.Thread(target=self._read, args=(process,), daemon=True)
        reader.start()
        try:
            # The API key is sent through the pipe, so it appears in no command line, Celery message or row.
            process.stdin.write(self._order.model_dump_json().encode() + b"\n")
            process.stdin.flush()
            deadline = time.monotonic() + self._order.longest_seconds + HEARTBEAT_TIMEOUT.total_seconds()
            while reader.is_alive() and not self._stop_reason and time.monotonic() < deadline:
                self._heartbeat()
                reader.join(_HEARTBEAT_SECONDS)
        finally:
            with suppress(BrokenPipeError):
                process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()
            reader.join()
        return process.wait()

    def _read(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout is not None
        with process.stdout as lines:
            for line in lines:
                if line.endswith(b"\n"):  # otherwise the child was killed in the middle of a line
                    message = RunUpdate.model_validate_json(line)
                    message.progress = message.progress or self._latest.progress
                    message.measured = message.measured or self._latest.measured
                    self._latest = message

    def _heartbeat(self) -> None:
        message = self._latest
        measured = None if message.measured is self._stored.measured else message.measured
        with suppress(OperationalError, InterfaceError):  # a short database outage must not end the run
            if reason := reconnecting(record_progress, self._run_id, message.progress, measured, timezone.now()):
                self.stop(reason)
            self._stored = message

    def _finish(self, status: int) -> None:
        """Store the run's final state, retrying while the database is unavailable."""
        now, deadline = timezone.now(), time.monotonic() + HEARTBEAT_TIMEOUT.total_seconds()
        while time.monotonic() < deadline:
            with suppress(OperationalError, InterfaceError):
                reconnecting(record_end, self._run_id, self._latest, self._stop_reason, status, now)
                return
            time.sleep(1)
