"""Simulated nodes that deliver through the agent's own sender, spool and transports, and remember what they made."""

import threading
import time
import uuid

from gpulse.agent.delivery.credentials import NodeCredentials
from gpulse.agent.delivery.http_transport import HttpTransport
from gpulse.agent.delivery.sender import ReportSender
from gpulse.agent.delivery.spool import Spool
from gpulse.agent.delivery.uplink import Uplink
from gpulse.common.sizes import MIB
from gpulse.protocol.envelope import Envelope
from gpulse.protocol.report import XidEvent
from gpulse.protocol.report_size import report_json
from gpulse.simulator.node import H100, SimulatedNode

FIRST_SERIAL = 100_000

_sender = threading.local()


class SealedByTheSendersClock(Envelope):
    @classmethod
    def seal(cls, node, key, report):
        return Envelope.seal(node, key, report, _sender.agent.clock())


class _Uplink(Uplink):
    def __init__(self, agent, *arguments):
        super().__init__(*arguments)
        self._agent = agent

    def deliver(self, report):
        _sender.agent = self._agent
        return super().deliver(report)

    def request_receipt(self, reports):
        _sender.agent = self._agent
        return super().request_receipt(reports)


class Agent:
    """Each report carries its serial number as a reading, by which it is found again in the node's history."""

    def __init__(
        self, name, folder, url, token, broker=None, machine=None, first_serial=FIRST_SERIAL, every_seconds=0.5
    ):
        self.name, self.folder, self.url, self._token, self._broker = name, folder, url, token, broker
        self.machine = SimulatedNode(machine or name, H100, 8, boot_id=uuid.uuid4().hex)
        # It declares a longer interval than it keeps, so that a busy test machine does not make it silent.
        self._every_seconds, self.interval = every_seconds, 4 * every_seconds
        self.clock_error = 0
        self.made = {}  # serial -> when it was really taken
        self.fatal_errors = []
        self._next_serial, self._broken_cards, self._thread = first_serial, 0, None
        folder.mkdir(exist_ok=True)
        self.spool = Spool(folder / "spool")

    def clock(self):
        return time.time() + self.clock_error

    def take(self, at):
        serial, self._next_serial = self._next_serial, self._next_serial + 1
        report = self.machine.report(serial, at + self.clock_error, self.interval)
        host = report.host.model_copy(update={"memory_available_bytes": serial * MIB, "uptime_seconds": 86_400})
        self.made[serial] = at
        return report_json(report.model_copy(update={"node": self.name, "host": host}))

    def break_a_card(self):
        """Gives the UUID of the card, which will have one incident."""
        card = self.machine.gpu(self._broken_cards, 0).uuid
        self._broken_cards += 1
        self.machine.events.append(XidEvent(id=uuid.uuid4().hex, at=self.clock(), xid=48, gpu_uuid=card))
        return card

    def start(self, *, as_a_new_run=False):
        if as_a_new_run:
            self.machine.run_id = uuid.uuid4().hex
        credentials = NodeCredentials(self.folder / "credentials.json", self.name)
        credentials.save_claim()
        uplink = _Uplink(self, HttpTransport(self.url), credentials, self._token, self._broker)
        self._sender, self._stopping = ReportSender(uplink, self.spool, self.fatal_errors.append), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        return self

    def stop(self):
        if self._thread:
            self._stopping.set()
            self._thread.join()
            self._sender.close()
            self._thread = None

    def _run(self):
        while not self._stopping.wait(self._every_seconds):
            self._sender.submit(self.take(time.time()))
