"""Asks for the reports that the rule never saw, such as a spool sent after an outage. `history_job` reads them."""

from pydantic import BaseModel

from fleet.models import Node
from gpulse.protocol import report as schema

# A request is the rule's own state, with the prefix and a node's id as its subject. The job stores the response under
# the same subject, and this name in place of a rule's.
RESPONSES = "memory-growth-history"
REQUEST_PREFIX = "history:"

_MIN_UNSEEN_SECONDS = 300
_RETRY_SECONDS = 180  # a spool is sent 50 reports at a time, after the newest report
_PATIENCE_SECONDS = 900


class HistoryRequest(BaseModel):
    at: int = 0  # on the node's clock: the end of the history
    gpu_uuids: list[str] = []


class GpuMemoryHistory(BaseModel):
    at: int = 0  # of the request
    used_bytes: dict[str, list[tuple[int, int]]] = {}  # by GPU UUID: times on the node's clock, and the memory in use


class Backlog:
    """Says when a node's history may hold reports that fell between two samples. Times are on the node's clock."""

    def __init__(self) -> None:
        self.predates_enrolment = False  # then no earlier sample can show that a reading has grown
        self._last: tuple[str, int] | None = None  # the run and sequence number of the last sample
        self._read_at = self._until = 0.0

    def note(self, node: Node, report: schema.Report) -> None:
        seen = self._last[1] if self._last and self._last[0] == report.run_id else 0
        unseen_seconds = (report.sequence - seen) * report.interval_seconds
        if unseen_seconds >= _MIN_UNSEEN_SECONDS:
            self._read_at, self._until = 0, report.taken_at + _PATIENCE_SECONDS
            began_at = node.to_server_time(report.taken_at - unseen_seconds + _MIN_UNSEEN_SECONDS)
            self.predates_enrolment = node.enrolled_at is not None and began_at < node.enrolled_at
        self._last = report.run_id, report.sequence

    def is_due(self, at: int) -> bool:
        return self._read_at + _RETRY_SECONDS <= at < self._until

    def note_read(self, at: int) -> None:
        self._read_at = at
