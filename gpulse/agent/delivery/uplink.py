"""Delivers one report: enrols if necessary, signs the report, and chooses between the broker and HTTP(S)."""

import contextlib
import importlib
import logging
import time
from enum import Enum, auto
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from gpulse.agent.delivery.credentials import NodeCredentials
from gpulse.agent.delivery.http_transport import HttpTransport
from gpulse.agent.errors import AgentError, MessageRejected, NodeNameConflict, TransportError, Unauthorized
from gpulse.protocol.envelope import Envelope, Receipt, ReceiptRequest, ReportId

if TYPE_CHECKING:
    from gpulse.agent.delivery.celery_transport import CeleryTransport

logger = logging.getLogger(__name__)

BROKER_RETRY_SECONDS = 20
BUSY_QUEUE_LENGTH = 500
_BUSY_RESPONSE_SECONDS = 1
_REFUSED_ENROLMENT_RETRY_SECONDS = 300


class DeliveryStatus(Enum):
    DONE = auto()  # the server has stored the report, or will never accept it
    QUEUED = auto()  # the broker has accepted the report, but may still lose it
    FAILED = auto()


def is_broker_url(url: str) -> bool:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        database = parts.path.strip("/") or "0"
        return parts.scheme in ("redis", "rediss") and bool(parts.hostname) and parts.port != 0 and database.isdigit()
    return False


def has_celery_extra() -> bool:
    """Return whether the packages for reporting through a broker are installed.

    The check imports the packages, which costs memory.
    """
    try:
        for name in ("celery", "kombu", "redis"):
            importlib.import_module(name)  # `find_spec` would raise ValueError for kombu once that is imported
    except ModuleNotFoundError:
        return False
    return True


class Uplink:
    def __init__(
        self, http: HttpTransport, credentials: NodeCredentials, token: str | None, broker_url: str | None
    ) -> None:
        self._http = http
        self._credentials = credentials
        self._token = token
        self._given_broker_url = broker_url
        self._enrol_at: float | None = 0.0 if token else None
        self._refused_until = 0.0
        self._broker: CeleryTransport | None = None
        self._broker_url: str | None = None
        self._broker_retry_at = 0.0
        # Set while the broker is paused: how long the pause goes on once the server accepts a report by HTTP(S).
        self._broker_pause_seconds: float | None = None
        self._is_key_refused = False
        self._failures: dict[str, type[Exception]] = {}
        self.is_busy = False  # whether the last report found a long broker queue or a slow server

    def enrol_if_due(self) -> None:
        """Enrol if an attempt is due. Raises AgentError if the token is refused and there is no stored key."""
        proof = self._credentials.proof if self._is_key_refused else None
        if not (self._token or proof) or self._enrol_at is None or time.monotonic() < self._enrol_at:
            return
        request = self._credentials.request.model_copy(update={"proof": proof})
        try:
            self._credentials.accept(self._http.enrol(self._token, request))
        except Unauthorized as error:
            if self._credentials.enrolment is None:
                raise AgentError(f"the agent token was refused: {error}") from None
            self._enrol_at = None
            if self._is_key_refused:
                self._refused_until = time.monotonic() + _REFUSED_ENROLMENT_RETRY_SECONDS
                self._log_failure("re-enrolment", error, "Cannot enrol again; start the agent with a new --token")
            else:
                self._log_failure("enrolment", error, "The agent token was refused, so the stored key is used")
        except NodeNameConflict as error:
            self._log_failure("enrolment", error, "Waiting for an admin to approve this machine")
        except TransportError as error:
            self._log_failure("enrolment", error, "Cannot enrol yet, and will keep trying")
        else:
            self._enrol_at = None
            self._failures.pop("enrolment", None)
            self._failures.pop("re-enrolment", None)
            logger.info("Enrolled as %s", self._credentials.request.name)

    def deliver(self, report: str) -> DeliveryStatus:
        enrolment = self._credentials.enrolment
        if enrolment is None:
            return DeliveryStatus.FAILED
        envelope = Envelope.seal(self._credentials.request.name, enrolment.key, report)
        if self._send_to_broker(self._given_broker_url or enrolment.broker_url, envelope):
            return DeliveryStatus.QUEUED
        return self._send_by_http(envelope)

    def request_receipt(self, reports: list[ReportId]) -> Receipt:
        """Ask the server which of the reports it has stored.

        Raises TransportError. Safe to call from another thread.
        """
        enrolment, request = self._credentials.enrolment, ReceiptRequest(receipt_for=reports).model_dump_json()
        assert enrolment, "a receipt is only asked for after a delivery"
        try:
            receipt = self._http.request_receipt(Envelope.seal(self._credentials.request.name, enrolment.key, request))
            if len(receipt.stored) != len(reports):
                raise TransportError("the receipt is for another number of reports")
        except MessageRejected as error:
            self._log_failure("receipts", error, "The server gives no receipts until it is upgraded")
            raise
        except TransportError as error:
            self._log_failure(
                "receipts", error, "Reports that the broker took stay on disk until the server confirms them"
            )
            raise
        self._failures.pop("receipts", None)
        return receipt

    def pause_broker(self, seconds: float) -> None:
        """Switch to HTTP(S) until the server accepts a report, and for `seconds` afterwards.

        Unlike the broker, HTTP(S) says why a report is refused.
        """
        self._broker_pause_seconds = seconds

    def close(self) -> None:
        if self._broker:
            self._broker.close()

    def _send_by_http(self, envelope: Envelope) -> DeliveryStatus:
        started = time.monotonic()
        try:
            self._http.send(envelope)
        except MessageRejected as error:
            logger.warning("Dropped a report that the server will not accept: %s", error)
        except NodeNameConflict as error:
            self._log_failure("server", error, "Reports are kept on disk while another machine uses this node's key")
            self.pause_broker(0)
            return DeliveryStatus.FAILED
        except Unauthorized as error:
            self._is_key_refused, self._enrol_at = True, self._refused_until
            advice = "" if self._token or self._credentials.proof else "; start the agent with --token to enrol again"
            self._log_failure("server", error, f"The server does not accept this node's key{advice}")
            self.pause_broker(0)
            return DeliveryStatus.FAILED
        except TransportError as error:
            # HTTP(S) failed too, so let the next report try the broker, which may recover before the server does.
            self._broker_retry_at, self._broker_pause_seconds = 0.0, None
            self._log_failure("server", error, "Reports are kept on disk until the server takes them")
            return DeliveryStatus.FAILED
        if self._broker_pause_seconds is not None:
            self._broker_retry_at, self._broker_pause_seconds = time.monotonic() + self._broker_pause_seconds, None
        self._is_key_refused = False
        self.is_busy = time.monotonic() - started > _BUSY_RESPONSE_SECONDS
        self._log_recovery("server")
        return DeliveryStatus.DONE

    def _send_to_broker(self, url: str | None, envelope: Envelope) -> bool:
        if url != self._broker_url:
            self._switch_broker(url)
        if not self._broker or self._broker_pause_seconds is not None or time.monotonic() < self._broker_retry_at:
            return False
        try:
            self.is_busy = self._broker.send(envelope) > BUSY_QUEUE_LENGTH
        except TransportError as error:
            self._broker_retry_at = time.monotonic() + BROKER_RETRY_SECONDS
            self._log_failure("broker", error, "Using HTTP(S) for now")
            return False
        self._log_recovery("broker")
        return True

    def _switch_broker(self, url: str | None) -> None:
        self.close()
        self._broker, self._broker_url, self._broker_retry_at = None, url, 0.0
        if not url:
            return
        if not is_broker_url(url):
            logger.warning("The broker URL from the server is not a Redis URL, so HTTP(S) is used")
        elif not has_celery_extra():
            logger.warning("A broker is set, but the agent's `celery` extra is not installed, so HTTP(S) is used")
        else:
            from gpulse.agent.delivery.celery_transport import CeleryTransport

            self._broker = CeleryTransport(url)

    def _log_failure(self, component: str, error: Exception, consequence: str) -> None:
        """Log a failure when it starts or changes type, rather than on every report."""
        if self._failures.get(component) is not type(error):
            logger.warning("%s: %s", consequence, error)
        self._failures[component] = type(error)

    def _log_recovery(self, component: str) -> None:
        if self._failures.pop(component, None):
            logger.info("The %s is taking reports again", component)
