"""Reads every GPU under a deadline. A GPU that hangs is set aside, so that it costs the heartbeat one wait."""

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
    count: int | None = None  # None: the driver did not list its GPUs
    gpus: dict[int, Fields] = field(default_factory=dict)  # by index
    xids: list[tuple[int | None, int]] = field(default_factory=list)  # GPU index and Xid


class NvmlReader:
    def __init__(self, deadline_seconds: float) -> None:
        self._deadline = deadline_seconds
        self._child: NvmlChild | None = None
        self._opened_at = 0.0
        self._awaiting_driver = False
        self._driver_hung = False
        # Without persistence mode a healthy driver can take many seconds to start, so each retry waits longer.
        self._patience = 2 * deadline_seconds
        self._set_aside: dict[int, Fields] = {}
        self._probe: tuple[int, NvmlChild] | None = None  # tries one of those GPUs, and is never waited for
        self._unkilled: list[NvmlChild] = []

    def read(self) -> NvmlReading:
        self._unkilled = [child for child in self._unkilled if not child.has_ended()]
        self._collect_probe()
        reading = NvmlReading()
        stop_at = time.monotonic() + 2 * self._deadline
        while not self._read_rest(reading) and time.monotonic() < stop_at:
            pass
        if reading.count is None:
            return reading
        has_failed_gpu = any("status" in gpu for gpu in reading.gpus.values())
        if has_failed_gpu and self._child and time.monotonic() > self._opened_at + _REOPEN_SECONDS:
            # After a reset, or once a container has its devices back, only a new session can open the GPU.
            self._end_child()
            again = self.read()
            again.xids += reading.xids
            return again
        self._set_aside = {index: fault for index, fault in self._set_aside.items() if index < reading.count}
        for index in range(reading.count):
            unread = {"status_detail": "not read this time, because other GPUs did not answer"}
            reading.gpus[index] = reading.gpus.get(index, unread) | self._set_aside.get(index, {})
        self._start_probe()
        return reading

    def release(self) -> list[int]:
        """Ends every child, and returns the pids of those that the driver still blocks. The next read starts afresh."""
        self.close()
        self._set_aside, self._driver_hung, self._patience = {}, False, 2 * self._deadline
        self._unkilled = [child for child in self._unkilled if not child.has_ended()]
        return [child.pid for child in self._unkilled]

    def close(self) -> None:
        self._end_child()
        self._end_probe()

    def _read_rest(self, reading: NvmlReading) -> bool:
        """Read the GPUs that are still missing. False if one of them cost the child, and others are left."""
        header = self._ask_driver(skip={*self._set_aside, *reading.gpus})
        if "count" not in header or not self._child:
            if not reading.driver:
                reading.driver = header["driver"]
            return True
        reading.driver, reading.count = header["driver"], header["count"]
        reading.xids += [(index, xid) for index, xid in header["xids"]]
        for index in range(header["count"]):
            if index in self._child.skipped:  # an answer that comes late is to an earlier reading's request
                continue
            if not self._read_gpu(self._child, index, reading.gpus.setdefault(index, {})):
                self._end_child()
                return False
        return True

    def _read_gpu(self, child: NvmlChild, index: int, fields: Fields) -> bool:
        try:
            while "gpu" not in (message := child.receive(self._deadline)):
                fields |= message["identity"]
            fields |= message["gpu"]
        except TimeoutError:
            detail = f"an NVML call did not return within {self._deadline:g} s"
            self._set_aside[index] = {"status": "hung", "status_detail": detail}
        except NvmlChildExited:
            self._set_aside[index] = {"status": "unreadable", "status_detail": "NVML crashed while reading this GPU"}
        return index not in self._set_aside

    def _ask_driver(self, skip: set[int]) -> Fields:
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
            header = self._child.receive(0 if self._driver_hung else 2 * self._deadline)
        except TimeoutError:
            self._driver_hung = True
            if time.monotonic() > self._child.asked_at + self._patience + self._deadline:
                self._patience = min(2 * self._patience, _MAX_DRIVER_TIMEOUT_SECONDS)
                self._end_child()
            return _failure("hung", "the driver does not answer NVML")
        except NvmlChildExited:
            header = _failure("error", "the NVML reader ended unexpectedly")
        self._awaiting_driver = self._driver_hung = False
        if header["driver"].get("status") in ("mismatch", "error"):
            self._end_child()  # only a new process loads a library that has been replaced
        return header

    def _start_probe(self) -> None:
        if self._set_aside and not self._probe and not self._unkilled:
            index = next(iter(self._set_aside))
            self._set_aside[index] = self._set_aside.pop(index)  # they take turns
            with contextlib.suppress(OSError):
                self._probe = (index, NvmlChild())
                self._probe[1].ask(only=index)

    def _collect_probe(self) -> None:
        if not self._probe:
            return
        index, child = self._probe
        try:
            while "gpu" not in child.receive(0):
                pass
            self._set_aside.pop(index, None)
        except TimeoutError:
            if time.monotonic() < child.asked_at + self._patience + 2 * self._deadline:
                return
        except NvmlChildExited:
            pass
        self._end_probe()

    def _end_probe(self) -> None:
        if self._probe:
            self._kill(self._probe[1])
        self._probe = None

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
