"""Keeps each report sent through the broker until the server confirms that it is stored, and resends lost ones.

The agent asks for this confirmation, called a receipt, over HTTP(S).
"""

import logging
import queue
import threading
import time
from dataclasses import dataclass
from itertools import islice

from gpulse.agent.delivery.spool import UNCONFIRMED_DIR, Spool
from gpulse.agent.delivery.uplink import BROKER_RETRY_SECONDS, Uplink
from gpulse.agent.errors import MessageRejected, TransportError, Unauthorized
from gpulse.protocol.envelope import MAX_RECEIPT_REPORTS, Receipt, ReportId

logger = logging.getLogger(__name__)

# A receipt is requested after this many reports or this many seconds, whichever comes first.
REPORTS_PER_RECEIPT = 6
RECEIPT_SECONDS = 60
# At start-up and after a lost report, a receipt is requested after only this many reports. If no worker reads the
# broker, the agent then switches to HTTP(S) before the server marks the node as not reporting.
REPORTS_PER_EARLY_RECEIPT = 2
MAX_WAIT_SECONDS = 600
_CLOCK_SLACK_SECONDS = 2  # allows for skew: the queue's lag compares a worker's clock with a web process's


@dataclass(frozen=True)
class _ReceiptResult:
    requested_at: float
    numbers: list[int]  # the reports' numbers in the unconfirmed spool, in request order
    outcome: Receipt | TransportError


class ReceiptTracker:
    """Tracks unconfirmed reports and requests receipts for them.

    Requests run in a separate thread, so that an unreachable server does not delay reports to the broker.
    """

    def __init__(self, uplink: Uplink, spool: Spool) -> None:
        self._uplink = uplink
        self._spool = spool
        self._unconfirmed = Spool(spool.directory / UNCONFIRMED_DIR)
        self._started_at = self._requested_at = time.monotonic()
        self._queued_at: dict[int, float] = {}
        self._request: threading.Thread | None = None
        self._results: queue.SimpleQueue[_ReceiptResult] = queue.SimpleQueue()
        self._reports_since_request = 0
        # True once the broker is known to work, and one receipt request can cover all the unconfirmed reports.
        self._is_caught_up = False
        self._min_interval_seconds: float = 0
        self._broker_pause_seconds: float = BROKER_RETRY_SECONDS

    def keep(self, report: str) -> None:
        """Keep a copy of a report that the broker has accepted."""
        if (number := self._unconfirmed.add(report)) is not None:
            self._queued_at[number] = time.monotonic()
        while len(self._queued_at) > len(self._unconfirmed):  # the spool was full, and dropped its oldest reports
            del self._queued_at[next(iter(self._queued_at))]

    def request_if_due(self) -> None:
        """Start a receipt request if one is due. Call this once for each new report."""
        if not self._unconfirmed:
            return
        self._reports_since_request += 1
        now = time.monotonic()
        waited_seconds = now - self._requested_at
        reports_per_receipt = REPORTS_PER_RECEIPT if self._is_caught_up else REPORTS_PER_EARLY_RECEIPT
        is_due = self._reports_since_request >= reports_per_receipt or waited_seconds >= RECEIPT_SECONDS
        is_in_flight = self._request is not None and (self._request.is_alive() or not self._results.empty())
        if is_due and waited_seconds >= self._min_interval_seconds and not is_in_flight:
            self._requested_at, self._reports_since_request = now, 0
            self._request = threading.Thread(target=self._request_receipt, args=[now], name="receipt", daemon=True)
            self._request.start()

    def apply(self) -> None:
        """Act on the server's response, if one has arrived."""
        if self._results.empty():
            return
        result, unconfirmed = self._results.get(), len(self._unconfirmed)
        if isinstance(result.outcome, Receipt):
            self._apply_receipt(result, result.outcome)
        elif isinstance(result.outcome, Unauthorized):
            self._min_interval_seconds = 0
            # Send the next report by HTTP(S). The server will refuse it, which makes the agent enrol again.
            self._uplink.pause_broker(0)
        elif isinstance(result.outcome, MessageRejected):
            # An older server has no receipts, and will never confirm these reports.
            self._min_interval_seconds = MAX_WAIT_SECONDS
            for number in result.numbers:
                self._forget(number)
        # Nothing was confirmed, as in an outage. Each request then lists more reports than the last, so ask less often.
        if len(self._unconfirmed) == unconfirmed:
            backoff_seconds = RECEIPT_SECONDS * len(result.numbers) / MAX_RECEIPT_REPORTS
            self._min_interval_seconds = max(self._min_interval_seconds, backoff_seconds)

    def close(self) -> None:
        self._unconfirmed.close()

    def _request_receipt(self, now: float) -> None:
        reports = {
            number: ReportId.model_validate_json(report)
            for number, report in islice(self._unconfirmed.entries(), MAX_RECEIPT_REPORTS)
        }
        outcome: Receipt | TransportError
        try:
            outcome = self._uplink.request_receipt(list(reports.values()))
        except TransportError as error:
            outcome = error
        self._results.put(_ReceiptResult(now, list(reports), outcome))

    def _apply_receipt(self, result: _ReceiptResult, receipt: Receipt) -> None:
        lost = 0
        for number, is_stored in zip(result.numbers, receipt.stored, strict=True):
            if is_stored:
                self._forget(number)
            elif self._has_left_the_queue(number, result.requested_at, receipt):
                if report := self._unconfirmed.read(number):
                    self._spool.add(report)
                self._forget(number)
                lost += 1
        self._min_interval_seconds = min(receipt.min_interval_seconds, MAX_WAIT_SECONDS)
        if lost:
            logger.warning("%d report(s) that the broker took were not stored, and are sent again by HTTP(S)", lost)
            self._uplink.pause_broker(self._broker_pause_seconds)
            self._broker_pause_seconds = min(2 * self._broker_pause_seconds, MAX_WAIT_SECONDS)
        elif any(receipt.stored):
            self._is_caught_up, self._broker_pause_seconds = True, BROKER_RETRY_SECONDS
        has_more = len(result.numbers) == MAX_RECEIPT_REPORTS and any(receipt.stored)
        if lost or has_more:
            self._is_caught_up, self._min_interval_seconds = False, 0

    def _has_left_the_queue(self, number: int, requested_at: float, receipt: Receipt) -> bool:
        """Return whether the workers have emptied the queue since the report was queued.

        Until they have, a report that is not stored may simply be waiting.
        """
        age_seconds = requested_at - self._queued_at.get(number, self._started_at)
        return receipt.queue_lag_seconds is not None and age_seconds > receipt.queue_lag_seconds + _CLOCK_SLACK_SECONDS

    def _forget(self, number: int) -> None:
        self._unconfirmed.remove(number)
        self._queued_at.pop(number, None)
