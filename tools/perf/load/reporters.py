"""Sends every node's reports, evenly spread over the interval, by Celery message or by HTTP."""

import base64
import json
import socket
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import redis

from gpulse.agent.delivery.celery_transport import CeleryTransport
from gpulse.agent.delivery.http_transport import HttpTransport
from gpulse.agent.errors import TransportError
from gpulse.protocol.envelope import REPORT_QUEUE, EnrolRequest, Envelope
from tools.perf.load.nodes import INTERVAL_SECONDS, Node

_ENROLLING_AT_ONCE, _POSTING_AT_ONCE = 3, 16


def enrol(url: str, token: str, nodes: Sequence[Node]) -> dict[str, str]:
    """Enrol the nodes, and return each one's key."""

    def key_of(node: Node) -> str:
        return HttpTransport(url, 120).enrol(token, EnrolRequest(name=node.name, claim=uuid.uuid4().hex)).key

    with ThreadPoolExecutor(_ENROLLING_AT_ONCE) as pool:
        return dict(zip((node.name for node in nodes), pool.map(key_of, nodes), strict=True))


class Messages:
    """Builds Celery messages by copying one that the agent's transport wrote, which is far cheaper than Celery."""

    def __init__(self, sample: bytes, envelope: Envelope) -> None:
        message = json.loads(sample)
        body = zlib.decompress(base64.b64decode(message["body"])).decode()
        self._around = body.split(json.dumps(envelope.model_dump()))
        ids = {message["headers"]["id"]: b"%(id)b", message["properties"]["delivery_tag"]: b"%(tag)b"}
        self._template = sample.replace(b"%", b"%%")
        for text, blank in (ids | {message["body"]: b"%(body)b"}).items():
            self._template = self._template.replace(text.encode(), blank)
        if len(self._around) != 2 or self.of(envelope, *ids) != sample:
            raise RuntimeError("the agent's message has changed, and the benchmark's must follow it")

    @classmethod
    def learn(cls, redis_url: str) -> "Messages":
        """Have the agent's transport write one message, into a Redis database that no worker reads."""
        url, envelope = redis_url.removesuffix("/0") + "/1", Envelope.seal("node", "key", '{"version":1}')
        transport = CeleryTransport(url, 60)
        transport.send(envelope)
        transport.close()
        with redis.Redis.from_url(url) as client:
            return cls(client.rpop(REPORT_QUEUE), envelope)

    def of(self, envelope: Envelope, task_id: str, tag: str) -> bytes:
        body = base64.b64encode(zlib.compress(json.dumps(vars(envelope)).join(self._around).encode()))
        return self._template % {b"body": body, b"id": task_id.encode(), b"tag": tag.encode()}


class Broker:
    """Pushes reports to Redis as the agents' write-only user, with a connection for each node."""

    def __init__(self, broker_url: str, messages: Messages) -> None:
        self._url, self._messages = urlsplit(broker_url), messages
        self._sockets: dict[str, socket.socket] = {}
        self.depths: list[tuple[float, int]] = []  # the queue's length after each push

    def send(self, envelope: Envelope) -> None:
        if envelope.node not in self._sockets:
            self._sockets[envelope.node] = socket.create_connection((self._url.hostname, self._url.port))
            self._call(envelope.node, b"AUTH", str(self._url.username).encode(), str(self._url.password).encode())
        message = self._messages.of(envelope, str(uuid.uuid4()), str(uuid.uuid4()))
        self.depths.append((time.time(), int(self._call(envelope.node, b"LPUSH", REPORT_QUEUE.encode(), message))))

    def close(self) -> None:
        for connection in self._sockets.values():
            connection.close()

    def _call(self, node: str, *words: bytes) -> bytes:
        connection = self._sockets[node]
        connection.sendall(b"*%d\r\n%b" % (len(words), b"".join(b"$%d\r\n%b\r\n" % (len(w), w) for w in words)))
        if (reply := connection.recv(4096))[:1] not in (b":", b"+"):
            raise TransportError(reply.decode().strip() or "Redis closed the connection")
        return reply[1:]


class Reporters:
    def __init__(self, send: Callable[[Envelope], None], *, waits_for_commit: bool) -> None:
        self.sent: list[float] = []  # when each report that was accepted was sent
        self.refusals: list[str] = []
        self.marks: dict[str, list[tuple[float, int]]] = {}  # for a marked node: when it sent which sequence
        self._send, self._pool = send, ThreadPoolExecutor(_POSTING_AT_ONCE) if waits_for_commit else None
        self._nodes: list[tuple[Node, str]] = []
        self._stopping, self._thread = threading.Event(), threading.Thread(target=self._run, daemon=True)

    def add(self, nodes: Sequence[Node], keys: dict[str, str]) -> None:
        self._nodes = [*self._nodes, *((node, keys[node.name]) for node in nodes if node.template)]

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
        if self._pool:
            self._pool.shutdown()

    def sent_between(self, start: float, end: float) -> int:
        return sum(start <= at < end for at in self.sent)

    def _run(self) -> None:
        due = time.monotonic()
        while True:
            for node, key in (nodes := self._nodes):
                if self._stopping.wait(max(0, due - time.monotonic())):
                    return
                due += INTERVAL_SECONDS / len(nodes)
                envelope = Envelope.seal(node.name, key, node.report(at := time.time()))
                if node.is_marked:
                    self.marks.setdefault(node.name, []).append((at, node.sequence))
                if self._pool:
                    self._pool.submit(self._deliver, envelope, at)
                else:
                    self._deliver(envelope, at)

    def _deliver(self, envelope: Envelope, at: float) -> None:
        try:
            self._send(envelope)
            self.sent.append(at)
        except (TransportError, OSError) as error:
            self.refusals.append(str(error))
