import base64
import contextlib
import json
import socket
import ssl
import subprocess
import sys
import time
import zlib

import pytest
import redis

from gpulse.agent.delivery.celery_transport import CeleryTransport
from gpulse.agent.delivery.credentials import NodeCredentials
from gpulse.agent.delivery.http_transport import HttpTransport
from gpulse.agent.delivery.uplink import DeliveryStatus, Uplink, has_celery_extra
from gpulse.agent.errors import MessageRejected, NodeNameConflict, TransportError, Unauthorized
from gpulse.protocol.envelope import REPORT_PATH, REPORT_QUEUE, REPORT_TASK, EnrolRequest, Envelope
from gpulse.protocol.report import Driver, Report
from gpulse.protocol.report_size import report_json
from tests.agent.stub_server import TOKEN, StubServer
from tests.support.services import free_port, redis_server, require_program

REPORT = Report(node="n", run_id="r", sequence=0, taken_at=0, interval_seconds=1, driver=Driver())
ENVELOPE = Envelope.seal("n", "first-key", report_json(REPORT))
REQUEST = EnrolRequest(name="n", claim="c" * 16)


def test_a_report_arrives_under_the_servers_path_prefix(server):
    HttpTransport(f"{server.url}/gpulse/").send(ENVELOPE)
    assert (server.reports, server.requests[0].path) == ([REPORT], f"/gpulse{REPORT_PATH}")


@pytest.mark.parametrize(
    ("status", "on_enrol", "on_report"),
    [
        (307, TransportError, TransportError),
        (400, TransportError, MessageRejected),
        (401, Unauthorized, Unauthorized),
        (403, Unauthorized, TransportError),
        (409, NodeNameConflict, NodeNameConflict),
        (413, TransportError, MessageRejected),
        (503, TransportError, TransportError),
    ],
)
def test_each_status_means_one_thing_and_no_redirect_is_followed(server, status, on_enrol, on_report):
    server.enrol_status = server.report_status = status
    transport = HttpTransport(server.url)
    with pytest.raises(TransportError, match=r"the reason|redirect") as enrolling:
        transport.enrol(TOKEN, REQUEST)
    with pytest.raises(TransportError) as reporting:
        transport.send(ENVELOPE)
    assert (enrolling.type, reporting.type, len(server.requests)) == (on_enrol, on_report, 2)


def test_a_server_that_drips_its_answer_meets_the_deadline(server):
    def drip(handler):
        with contextlib.suppress(OSError):
            handler.wfile.write(b"HTTP/1.1 200 OK\r\nSlow: ")
            while handler.wfile.write(b"x"):
                time.sleep(0.02)

    server.respond = drip
    with pytest.raises(TransportError, match=r"no response within|timed out"):
        HttpTransport(server.url, deadline_seconds=0.3).send(ENVELOPE)


def test_a_proxy_is_used_except_for_loopback(server, monkeypatch):
    with StubServer() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//user:pass@"))
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.delenv("NO_PROXY", raising=False)
        resolve = socket.getaddrinfo
        monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: resolve("127.0.0.1", *rest))
        HttpTransport(server.url).send(ENVELOPE)
        HttpTransport("http://gpulse.invalid").send(ENVELOPE)
    assert [request.path for request in proxy.requests] == [f"http://gpulse.invalid{REPORT_PATH}"]
    assert proxy.requests[0].headers["Proxy-Authorization"] == "Basic dXNlcjpwYXNz"
    assert len(server.reports) == 1


def test_a_private_certificate_is_trusted_only_through_ssl_cert_file(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test -addext"
    command = [require_program("openssl", package="openssl"), *request.split(), "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with StubServer(tls) as server:
        with pytest.raises(TransportError, match="certificate"):
            HttpTransport(server.url).enrol(TOKEN, REQUEST)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert HttpTransport(server.url).enrol(TOKEN, REQUEST).key == server.key


def test_the_celery_extra_is_found_after_kombu_has_been_imported():
    assert "kombu" in sys.modules and has_celery_extra()


def test_without_the_celery_extra_reports_go_by_http_and_the_log_says_why_once(server, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "celery", None)
    credentials = NodeCredentials(tmp_path / "credentials.json", "n")
    uplink = Uplink(HttpTransport(server.url), credentials, TOKEN, "redis://127.0.0.1:1/0")
    uplink.enrol_if_due()
    assert [uplink.deliver(report_json(REPORT)) for _ in range(2)] == [DeliveryStatus.DONE] * 2
    assert caplog.text.count("`celery` extra is not installed") == 1


def test_a_write_only_redis_user_can_publish_and_a_wrong_password_stays_out_of_the_error():
    with redis_server() as url, redis.Redis.from_url(url) as admin:
        admin.execute_command("ACL", "SETUSER", "agent", "on", ">p@ss", f"%W~{REPORT_QUEUE}", "+lpush", "+ping")
        with contextlib.closing(CeleryTransport(url.replace("//", "//agent:p%40ss@"))) as transport:
            transport.send(ENVELOPE)
        message = json.loads(admin.rpop(REPORT_QUEUE))
        assert (message["headers"]["task"], message["content-type"]) == (REPORT_TASK, "application/json")
        assert json.loads(zlib.decompress(base64.b64decode(message["body"])))[0] == [ENVELOPE.model_dump()]
        with pytest.raises(TransportError) as refused:
            CeleryTransport(url.replace("//", "//agent:hunter2@")).send(ENVELOPE)
        assert "hunter2" not in str(refused.value)


def test_a_broker_that_is_absent_or_mute_fails_and_one_that_returns_is_used():
    port = free_port()
    with contextlib.closing(CeleryTransport(f"redis://127.0.0.1:{port}", timeout_seconds=0.5)) as transport:
        with pytest.raises(TransportError):
            transport.send(ENVELOPE)
        with socket.create_server(("127.0.0.1", port)), pytest.raises(TransportError):
            transport.send(ENVELOPE)
        with redis_server(port) as url, redis.Redis.from_url(url) as admin:
            assert [transport.send(ENVELOPE), transport.send(ENVELOPE)] == [1, 2]
            assert admin.llen(REPORT_QUEUE) == 2
