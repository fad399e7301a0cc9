"""Reads every GPU under a deadline.

A GPU that hangs is quarantined and retried in a separate child process, so it delays only one report.
"""

import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

from gpulse.agent.nvml.pipe import NvmlChild, NvmlChildExited

Fields = dict[str, Any]

MAX_UNKILLED_CHILDREN = 3
_MAX_DRIVER_TIMEOUT_SECONDS = 120
_REOPEN_SECONDS = 60


@dataclass
class NvmlReading:
    driver: Fields = field(default_factory=dict)
    count: int | None = None  # None if the driver did not list its GPUs
    gpus: dict[int, Fields] = field(default_factory=dict)  # by index
    xids: list[tuple[int | None, int]] = field(default_factory=list)  # GPU index and Xid


class NvmlReader:
    def __init__(self, deadline_seconds: float) -> None:
        self._deadline_seconds = deadline_seconds
        self._child: NvmlChild | None = None
        self._opened_at = 0.0
        self._awaiting_driver = False
        self._driver_hung = False
        # Without persistence mode a healthy driver can take many seconds to start, so each retry waits longer.
        self._driver_timeout_seconds = 2 * deadline_seconds
        self._quarantined: dict[int, Fields] = {}  # the fault of each hung or crashing GPU, by index
        # A quarantined GPU's index and the child that retries it, which is polled but never waited for.
        self._retry: tuple[int, NvmlChild] | None = None
        self._unkilled: list[NvmlChild] = []

    def read(self) -> NvmlReading:
        self._unkilled = [child for child in self._unkilled if not child.has_ended()]
        self._collect_retry()
        reading = NvmlReading()
        stop_at = time.monotonic() + 2 * self._deadline_seconds
        while not self._read_remaining(reading) and time.monotonic() < stop_at:
            pass
        if reading.count is None:
            return reading
        has_failed_gpu = any("status" in gpu for gpu in reading.gpus.values())
        if has_failed_gpu and self._child and time.monotonic() > self._opened_at + _REOPEN_SECONDS:
            # After a GPU reset, or once a container has its devices back, only a new NVML session can open the GPU.
            self._end_child()
            again = self.read()
            again.xids += reading.xids
            return again
        self._quarantined = {index: fault for index, fault in self._quarantined.items() if index < reading.count}
        for index in range(reading.count):
            unread = {"status_detail": "not read this time, because other GPUs did not respond"}
            reading.gpus[index] = reading.gpus.get(index, unread) | self._quarantined.get(index, {})
        self._start_retry()
        return reading

    def release(self) -> list[int]:
        """Stop every child, and return the pids of those still blocked in the driver. The next read starts afresh."""
        self.close()
        self._quarantined, self._driver_hung, self._driver_timeout_seconds = {}, False, 2 * self._deadline_seconds
        self._unkilled = [child for child in self._unkilled if not child.has_ended()]
        return [child.pid for child in self._unkilled]

    def close(self) -> None:
        self._end_child()
        self._end_retry()

    def _read_remaining(self, reading: NvmlReading) -> bool:
        """Read the GPUs that are not yet in `reading`. Return False if one hung or crashed the child."""
        header = self._query_driver(skip={*self._quarantined, *reading.gpus})
        if "count" not in header or not self._child:
            if not reading.driver:
                reading.driver = header["driver"]
            return True
        reading.driver, reading.count = header["driver"], header["count"]
        reading.xids += [(index, xid) for index, xid in header["xids"]]
        for index in range(header["count"]):
            # Use the skip list of the request that the child is responding to. A late response is to an earlier
            # request, whose list may differ from the current one.
            if index in self._child.skipped:
                continue
            if not self._read_gpu(self._child, index, reading.gpus.setdefault(index, {})):
                self._end_child()
                return False
        return True

    def _read_gpu(self, child: NvmlChild, index: int, fields: Fields) -> bool:
        try:
            while "gpu" not in (message := child.receive(self._deadline_seconds)):
                fields |= message["identity"]
            fields |= message["gpu"]
        except TimeoutError:
            detail = f"an NVML call did not return within {self._deadline_seconds:g} s"
            self._quarantined[index] = {"status": "hung", "status_detail": detail}
        except NvmlChildExited:
            self._quarantined[index] = {"status": "unreadable", "status_detail": "NVML crashed while reading this GPU"}
        return index not in self._quarantined

    def _query_driver(self, skip: set[int]) -> Fields:
        if self._child and self._child.has_ended():
            self._end_child()
        if not self._child:
            if len(self._unkilled) >= MAX_UNKILLED_CHILDREN:
                return _failure("hung", f"{len(self._unkilled)} NVML readers are blocked in the driver")
            try:
                self._child, self._opened_at = NvmlChild(), time.monotonic()
            except OSError as error:
                return _failure("error", f"cannot start the NVML reader: {error.strerror}")
        if not self._awaiting_driver:
            self._child.ask(skip)
            self._awaiting_driver = True
        try:
            header = self._child.receive(0 if self._driver_hung else 2 * self._deadline_seconds)
        except TimeoutError:
            self._driver_hung = True
            if time.monotonic() > self._child.requested_at + self._driver_timeout_seconds + self._deadline_seconds:
                self._driver_timeout_seconds = min(2 * self._driver_timeout_seconds, _MAX_DRIVER_TIMEOUT_SECONDS)
                self._end_child()
            return _failure("hung", "the driver does not respond to NVML")
        except NvmlChildExited:
            header = _failure("error", "the NVML reader ended unexpectedly")
        self._awaiting_driver = self._driver_hung = False
        if header["driver"].get("status") in ("mismatch", "error"):
            self._end_child()  # only a new process can load an NVML library that has been replaced
        return header

    def _start_retry(self) -> None:
        if self._quarantined and not self._retry and not self._unkilled:
            index = next(iter(self._quarantined))
            self._quarantined[index] = self._quarantined.pop(index)  # move it to the back of the queue
            with contextlib.suppress(OSError):
                self._retry = (index, NvmlChild())
                self._retry[1].ask(only=index)

    def _collect_retry(self) -> None:
        if not self._retry:
            return
        index, child = self._retry
        try:
            while "gpu" not in child.receive(0):
                pass
            self._quarantined.pop(index, None)
        except TimeoutError:
            if time.monotonic() < child.requested_at + self._driver_timeout_seconds + 2 * self._deadline_seconds:
                return
        except NvmlChildExited:
            pass
        self._end_retry()

    def _end_retry(self) -> None:
        if self._retry:
            self._kill(self._retry[1])
        self._retry = None

    def _end_child(self) -> None:
        if self._child:
            self._kill(self._child)
        self._child, self._awaiting_driver = None, False

    def _kill(self, child: NvmlChild) -> None:
        child.kill()
        if not child.has_ended():
            self._unkilled.append(child)


def _failure(status: str, detail: str) -> Fields:
    return {"driver": {"status": status, "status_detail": detail}}
