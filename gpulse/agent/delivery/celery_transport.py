"""Sends reports as Celery messages.

The module is imported only when there is a broker, because Celery is a third of the agent's memory and is an optional
dependency of the `gpulse-agent` distribution.
"""

import contextlib
import json
import ssl
from typing import Any
from urllib.parse import unquote, urlsplit

from celery import Celery
from kombu.entity import Queue

from gpulse.agent.errors import TransportError
from gpulse.protocol.envelope import MAX_COMPRESSED_BYTES, REPORT_QUEUE, REPORT_TASK, Envelope

_ENVELOPE_OVERHEAD_BYTES = 1024


class CeleryTransport:
    """Pushes reports onto the broker's queue.

    It declares and reads nothing, so the Redis ACL `%W~gpulse.reports +lpush +ping` is enough.
    """

    def __init__(self, broker_url: str, timeout_seconds: float = 2) -> None:
        self._url = broker_url
        self._timeout_seconds = timeout_seconds
        self._app = Celery("gpulse-agent", set_as_current=False, fixups=[])
        self._queue = Queue(REPORT_QUEUE, no_declare=True)  # type: ignore[no-untyped-call]
        self._producer: Any = None
        self._queue_length = 0

    def send(self, envelope: Envelope) -> int:
        """Queue one envelope, and return the queue's length after the push."""
        is_small = len(json.dumps(envelope.report)) < MAX_COMPRESSED_BYTES - _ENVELOPE_OVERHEAD_BYTES
        try:
            self._producer = self._producer or self._connect()
            self._app.send_task(
                REPORT_TASK,
                args=[envelope.model_dump()],
                argsrepr="(envelope,)",
                queue=self._queue,
                serializer="json",
                compression="zlib" if is_small else None,
                producer=self._producer,
                ignore_result=True,
                retry=False,
            )
        except Exception as error:  # kombu passes on whatever the Redis client and the socket raise
            self.close()
            raise TransportError(self._describe(error)) from None
        return self._queue_length

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            with contextlib.suppress(Exception):
                producer.connection.collect(socket_timeout=self._timeout_seconds)

    def _connect(self) -> Any:
        timeouts = {"socket_timeout": self._timeout_seconds, "socket_connect_timeout": self._timeout_seconds}
        # By default, kombu does not verify the certificate of a rediss:// broker.
        must_verify = self._url.startswith("rediss:") and "ssl_" not in urlsplit(self._url).query
        connection = self._app.connection_for_write(
            self._url,
            ssl={"ssl_cert_reqs": ssl.CERT_REQUIRED} if must_verify else None,
            connect_timeout=self._timeout_seconds,
            transport_options={**timeouts, "max_retries": 0},
        )
        # The agent's Redis user may only push, so the reply to LPUSH is its only way to learn the queue's length. kombu
        # discards the reply, so a callback records it.
        channel = connection.default_channel
        client = channel.Client(connection_pool=channel.pool)
        client.set_response_callback("LPUSH", self._note_length)
        channel.Client = lambda **_: client
        return self._app.amqp.Producer(connection, auto_declare=False)

    def _note_length(self, length: int, **_: object) -> int:
        self._queue_length = length
        return length

    def _describe(self, error: Exception) -> str:
        broker = urlsplit(self._url)
        reason = " ".join(str(error).split()) or type(error).__name__
        if broker.password:
            reason = reason.replace(broker.password, "[removed]").replace(unquote(broker.password), "[removed]")
        return f"the broker at {broker.netloc.rpartition('@')[2]} did not take the report: {reason[:200]}"
