"""Things to send to, all on loopback, and things to send."""

import asyncio
import contextlib
import email
import email.policy
import ssl
import subprocess
import uuid

import httpx
from aiosmtpd.controller import Controller
from django.utils import timezone

from gpulse.alerts.notifications import event_loop
from gpulse.alerts.notifications.claiming import claim_deliveries
from gpulse.alerts.notifications.delivery import deliver
from gpulse.alerts.receivers.base import Notice
from tests.support.services import free_port, port_is_open, require_program, running, wait_for


def notice(kind="firing", earlier=(), **fields):
    now = timezone.now().isoformat()
    payload = {
        "id": 7,
        "key": str(uuid.uuid4()),
        "rule": "gpu-lost",
        "cause": "fell-off-bus",
        "severity": "critical",
        "opened_at": now,
        "resolved_at": now if kind == "resolved" else None,
        "endpoint": None,
        "node": "gpu-1",
        "gpu": "GPU-0",
        "summary": "A card is gone",
        "evidence": ["Xid 79"],
        "fix": "Reseat the card",
        "labels": {},
        "took_down": ["chat-pool"],
        "url": "https://gpulse.test/incidents/7",
    }
    return Notice(uuid.uuid4(), kind, payload | fields, earlier)


def send(target, *notices):
    return asyncio.run(target.send(notices))


def dispatch(now):
    """One tick, waited for."""
    for delivery in claim_deliveries(now):
        event_loop.submit(deliver(delivery)).result()


class Mailbox:
    """A real SMTP server. `answers` maps a recipient, or "DATA", to what it says instead of 250."""

    def __init__(self, **options):
        self.mails, self.answers, self.port = [], {}, free_port()
        options |= {"server_hostname": "tests", "ready_timeout": 30}
        self._controller = Controller(self, "127.0.0.1", self.port, **options)
        self.settings = {"host": "127.0.0.1", "port": self.port, "sender": "gpulse@a.test", "to": "ops@a.test"}

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address not in self.answers:
            envelope.rcpt_tos.append(address)
        return self.answers.get(address, "250 OK")

    async def handle_DATA(self, server, session, envelope):
        if "DATA" not in self.answers:
            self.mails.append((envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=email.policy.SMTP)))
        return self.answers.get("DATA", "250 OK")

    def __enter__(self):
        self._controller.start()
        return self

    def __exit__(self, *_):
        self._controller.stop()


def certificate_for_loopback(folder):
    """A server's TLS context, and the certificate as PEM."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    openssl = [require_program("openssl", package="openssl"), "req", "-x509", "-nodes", "-newkey", "rsa:2048"]
    subject = ["-subj", "/CN=tests", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*openssl, *subject, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return tls, certificate.read_text()


@contextlib.contextmanager
def alertmanager(folder, hook_url):
    """Yields a client of a real Alertmanager, which passes everything on to a webhook at once."""
    program = require_program("prometheus-alertmanager", "alertmanager", package="prometheus-alertmanager")
    config, port = folder / "alertmanager.yml", free_port()
    config.write_text(
        "route: {receiver: hook, group_by: [alertname], group_wait: 0s, group_interval: 200ms}\n"
        f"receivers: [{{name: hook, webhook_configs: [{{url: '{hook_url}', send_resolved: true}}]}}]\n"
    )
    flags = [f"--config.file={config}", f"--storage.path={folder}", f"--web.listen-address=127.0.0.1:{port}"]
    with (
        running([program, *flags, "--cluster.listen-address="]),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        wait_for(lambda: port_is_open(port) and client.get("/-/ready").is_success, "Alertmanager to be ready")
        yield client
