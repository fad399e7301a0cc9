"""Gets one report to the server: enrols when it must, signs, and chooses between the broker and HTTP(S)."""

import contextlib
import logging
import time
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from agent.credentials import Credentials
from agent.errors import AgentError, NameTaken, Rejected, TransportError, Unauthorized
from agent.transport import HttpTransport
from agent.wire import Envelope

if TYPE_CHECKING:
    from agent.celery_transport import CeleryTransport

logger = logging.getLogger(__name__)

BROKER_RETRY_SECONDS = 20
BUSY_QUEUE_LENGTH = 500
_BUSY_ANSWER_SECONDS = 1
_REFUSED_TOKEN_RETRY_SECONDS = 300


def is_broker_url(url: str) -> bool:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        database = parts.path.strip("/") or "0"
        return parts.scheme in ("redis", "rediss") and bool(parts.hostname) and parts.port != 0 and database.isdigit()
    return False


class Uplink:
    def __init__(
        self, http: HttpTransport, credentials: Credentials, token: str | None, broker_url: str | None
    ) -> None:
        self._http = http
        self._credentials = credentials
        self._token = token
        self._given_broker_url = broker_url
        self._enrol_at: float | None = 0.0 if token else None
        self._token_refused_until = 0.0
        self._broker: CeleryTransport | None = None
        self._broker_url: str | None = None
        self._broker_retry_at = 0.0
        self._troubles: dict[str, type[Exception]] = {}
        self.is_busy = False  # whether the last report found the server with more than enough to do

    def enrol_if_due(self) -> None:
        """Raises AgentError if the token is refused and there is no key to go on with."""
        if not self._token or self._enrol_at is None or time.monotonic() < self._enrol_at:
            return
        try:
            self._credentials.accept(self._http.enrol(self._token, self._credentials.request))
        except Unauthorized as error:
            if self._credentials.enrolment is None:
                raise AgentError(f"the agent token was refused: {error}") from None
            self._enrol_at, self._token_refused_until = None, time.monotonic() + _REFUSED_TOKEN_RETRY_SECONDS
            self._trouble("enrolment", error, "The agent token was refused, so the stored key is used")
        except NameTaken as error:
            self._trouble("enrolment", error, "This node's name is taken. Waiting for an admin to approve the change")
        except TransportError as error:
            self._trouble("enrolment", error, "Cannot enrol yet, and will keep trying")
        else:
            self._enrol_at = None
            self._troubles.pop("enrolment", None)
            logger.info("Enrolled as %s", self._credentials.request.name)

    def deliver(self, report: str) -> bool:
        """False if the report should be kept for later."""
        enrolment = self._credentials.enrolment
        if enrolment is None:
            return False
        envelope = Envelope.seal(self._credentials.request.name, enrolment.key, report)
        if self._send_to_broker(self._given_broker_url or enrolment.broker_url, envelope):
            return True
        started = time.monotonic()
        try:
            self._http.send(envelope)
        except Rejected as error:
            logger.warning("Dropped a report that the server will not accept: %s", error)
        except NameTaken as error:
            self._trouble("server", error, "Reports are kept on disk while another machine uses this node's key")
            return False
        except Unauthorized as error:
            self._enrol_at = self._token_refused_until
            advice = "" if self._token else "; start the agent with --token to enrol again"
            self._trouble("server", error, f"The server does not accept this node's key{advice}")
            return False
        except TransportError as error:
            self._broker_retry_at = 0.0  # it may be back before the server is
            self._trouble("server", error, "Reports are kept on disk until the server takes them")
            return False
        self.is_busy = time.monotonic() - started > _BUSY_ANSWER_SECONDS
        self._recovered("server")
        return True

    def close(self) -> None:
        if self._broker:
            self._broker.close()

    def _send_to_broker(self, url: str | None, envelope: Envelope) -> bool:
        if url != self._broker_url:
            self._switch_broker(url)
        if not self._broker or time.monotonic() < self._broker_retry_at:
            return False
        try:
            self.is_busy = self._broker.send(envelope) > BUSY_QUEUE_LENGTH
        except TransportError as error:
            self._broker_retry_at = time.monotonic() + BROKER_RETRY_SECONDS
            self._trouble("broker", error, "Using HTTP(S) for now")
            return False
        self._recovered("broker")
        return True

    def _switch_broker(self, url: str | None) -> None:
        self.close()
        self._broker, self._broker_url, self._broker_retry_at = None, url, 0.0
        if url and is_broker_url(url):
            from agent.celery_transport import CeleryTransport

            self._broker = CeleryTransport(url)
        elif url:
            logger.warning("The broker address from the server is not a Redis URL, so HTTP(S) is used")

    def _trouble(self, part: str, error: Exception, consequence: str) -> None:
        """Each kind is logged when it begins, not at every report."""
        if self._troubles.get(part) is not type(error):
            logger.warning("%s: %s", consequence, error)
        self._troubles[part] = type(error)

    def _recovered(self, part: str) -> None:
        if self._troubles.pop(part, None):
            logger.info("The %s is taking reports again", part)
