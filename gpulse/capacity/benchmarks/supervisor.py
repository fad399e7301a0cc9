"""Starts a claimed run's process, and keeps its row and the process in step until it ends."""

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

_HEARTBEAT_SECONDS, _STOP_SECONDS = 0.5, 7
# -P keeps the caller's folder off the import path.
_COMMAND = [sys.executable, "-P", "-m", "gpulse.bench.child"]


def start_run(run_id: int) -> None:
    """Returns at once, having done nothing if another process has the run."""
    if order := claim_run(run_id, timezone.now()):
        RunSupervisor(run_id, order).start()


def end_runs() -> None:
    """For a process that is shutting down: its runs keep what they have measured."""
    supervisors = [thread for thread in threading.enumerate() if isinstance(thread, RunSupervisor)]
    for supervisor in supervisors:
        supervisor.stop("The gpulse process that ran it was stopped.")
    for supervisor in supervisors:
        supervisor.join(_STOP_SECONDS + 1)


class RunSupervisor(threading.Thread):
    def __init__(self, run_id: int, order: RunOrder) -> None:
        super().__init__(name=f"run {run_id}", daemon=True)
        self._run_id, self._order = run_id, order
        self._news, self._stored = RunUpdate(), RunUpdate()
        self._why_stopped = ""

    def stop(self, reason: str) -> None:
        self._why_stopped = self._why_stopped or reason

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
        variables = {name: value for name, value in os.environ.items() if not name.startswith("GPULSE_")}
        # In a session of its own, Ctrl-C reaches it only through us, and it has time to hand over its result.
        process = subprocess.Popen(
            _COMMAND, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert process.stdin is not None
        reader = threading.Thread(target=self._read, args=(process,), daemon=True)
        reader.start()
        try:
            # The key goes down the pipe, and so is in no command line, message or row.
            process.stdin.write(self._order.model_dump_json().encode() + b"\n")
            process.stdin.flush()
            give_up_at = time.monotonic() + self._order.longest_seconds + HEARTBEAT_TIMEOUT.total_seconds()
            while reader.is_alive() and not self._why_stopped and time.monotonic() < give_up_at:
                self._beat()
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
                if line.endswith(b"\n"):  # else it was killed in the middle of one
                    news = RunUpdate.model_validate_json(line)
                    news.progress = news.progress or self._news.progress
                    news.measured = news.measured or self._news.measured
                    self._news = news

    def _beat(self) -> None:
        news = self._news
        measured = None if news.measured is self._stored.measured else news.measured
        with suppress(OperationalError, InterfaceError):  # a short outage of the database ends no run
            if reason := reconnecting(record_progress, self._run_id, news.progress, measured, timezone.now()):
                self.stop(reason)
            self._stored = news

    def _finish(self, status: int) -> None:
        now, give_up_at = timezone.now(), time.monotonic() + HEARTBEAT_TIMEOUT.total_seconds()
        while time.monotonic() < give_up_at:
            with suppress(OperationalError, InterfaceError):
                reconnecting(record_end, self._run_id, self._news, self._why_stopped, status, now)
                return
            time.sleep(1)
