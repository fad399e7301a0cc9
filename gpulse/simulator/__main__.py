"""Runs the demo: `python -m gpulse.simulator SERVER_URL`, with an admin token in GPULSE_TOKEN.

`gpulse up --demo` starts this process.
"""

import hashlib
import itertools
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx

from gpulse.agent.delivery.http_transport import HttpTransport
from gpulse.agent.errors import TransportError
from gpulse.protocol.envelope import EnrolRequest, Envelope
from gpulse.simulator import seeding
from gpulse.simulator.demo import Demo
from gpulse.simulator.node import SimulatedNode

INTERVAL_SECONDS = 5


class ReportUploader:
    """Enrols simulated nodes, and sends their signed reports over HTTP."""

    def __init__(self, server_url: str, token: str, nodes: list[SimulatedNode]) -> None:
        self._transport = HttpTransport(server_url, deadline_seconds=60)
        self._keys = {}
        for node in nodes:
            # The enrolment claim is derived from the token and the name, so a restarted simulator enrols as the same
            # machine.
            claim = hashlib.sha256(f"{token} {node.name}".encode()).hexdigest()
            request = EnrolRequest(name=node.name, claim=claim)
            self._keys[node.name] = self._transport.enrol(token, request).key

    def send(self, node: SimulatedNode, sequence: int, at: float) -> None:
        report = node.report(sequence, at, node.interval_seconds).model_dump_json(exclude_none=True)
        with suppress(TransportError):
            self._transport.send(Envelope.seal(node.name, self._keys[node.name], report))


def _until_the_server_stops(send: Callable[[], None]) -> None:
    try:
        send()
    except httpx.TransportError as error:
        print(f"The demo's history is incomplete, since the server stopped responding: {error}", file=sys.stderr)


def main(server_url: str, token: str) -> None:
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    demo = Demo(boot_id.read_text().strip() if boot_id.exists() else None)
    uploader = ReportUploader(server_url, token, demo.nodes)
    headers = {"Authorization": f"Bearer {token}"}
    api = httpx.Client(base_url=f"{server_url}/api/v1", headers=headers, trust_env=False, timeout=60)
    demo.advance(0, time.time())  # so that the first health checks already see traffic
    for endpoint in demo.endpoints:
        api.delete(f"/endpoints/{endpoint['name']}")
        api.post("/endpoints", json=endpoint).raise_for_status()

    began, senders = time.time(), ThreadPoolExecutor(len(demo.nodes))
    send_the_past = seeding.prepare(api, demo, until=began)
    for sequence in itertools.count():
        now = time.time()
        demo.advance(now - began, now)
        due = [node for node in demo.nodes if sequence * INTERVAL_SECONDS % node.interval_seconds == 0]
        # Send side by side, as agents do, or on a busy machine the last nodes would be late.
        list(senders.map(partial(uploader.send, sequence=sequence, at=now), due))
        if sequence == 0:
            threading.Thread(target=_until_the_server_stops, args=(send_the_past,), daemon=True).start()
        # Standard input closes when the parent process exits.
        if select.select([0], [], [], max(0, now + INTERVAL_SECONDS - time.time()))[0] and not os.read(0, 1024):
            return


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main(sys.argv[1], os.environ["GPULSE_TOKEN"])
