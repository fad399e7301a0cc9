"""Every client of Redis, against a real one that speaks only TLS, under a private CA."""

import subprocess
from urllib.parse import quote

import pytest
import redis

from gpulse.agent.delivery.celery_transport import CeleryTransport
from gpulse.agent.errors import TransportError
from gpulse.protocol.envelope import Envelope
from tests.support.nvml import FakeNvml
from tests.support.private_ca import PrivateCa
from tests.support.services import free_port, port_is_open, require_program, running, wait_for

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]
PASSWORD = "p@ss/w:rd;#%?"


class TlsRedis:
    def __init__(self, folder, cleanup):
        self.tls, self.other, self.port = PrivateCa(folder / "ours"), PrivateCa(folder / "other"), free_port()
        flags = (
            f"--bind 127.0.0.1 127.0.0.2 --port 0 --tls-port {self.port} --tls-auth-clients no --requirepass {PASSWORD}"
        )
        flags += f" --user agent on >{PASSWORD} %W~gpulse.reports +lpush +ping"
        files = ["--tls-cert-file", self.tls.certificate, "--tls-key-file", self.tls.key, "--dir", folder]
        program = require_program("redis-server", package="redis-server")
        cleanup(running([program, *flags.split(), *files], stdout=subprocess.DEVNULL))
        wait_for(lambda: port_is_open(self.port), "Redis to listen")
        self.admin = cleanup(redis.Redis.from_url(self.url(ca=self.tls.ca)))

    def url(self, user="", ca=None, host="127.0.0.1"):
        return f"rediss://{user}:{quote(PASSWORD, safe='')}@{host}:{self.port}/0" + (
            f"?ssl_ca_certs={ca}" if ca else ""
        )

    def variables(self, ca, given_in):
        in_url = ca if given_in == "url" else None
        urls = {"GPULSE_REDIS_URL": self.url("", in_url), "GPULSE_AGENT_BROKER_URL": self.url("agent", in_url)}
        return urls | {"GPULSE_SECRET_KEY": "k" * 50} | ({} if in_url else {"SSL_CERT_FILE": str(ca)})


@pytest.fixture
def server(tmp_path, cleanup):
    return TlsRedis(tmp_path, cleanup)


@pytest.mark.parametrize("given_in", ["url", "SSL_CERT_FILE"])
def test_worker_beat_the_report_queue_and_an_agent_all_use_it(server, gpulse, tmp_path, given_in):
    gpulse.env |= server.variables(server.tls.ca, given_in)
    gpulse.serve("up", "--no-agent")
    gpulse.start_agent(FakeNvml(tmp_path / "nvml"))
    gpulse.wait_for_item("nodes", transport="celery", timeout=120)

    assert server.admin.info("commandstats")["cmdstat_publish"]["calls"]
    assert [gpulse.call("health", role).stdout for role in ("worker", "beat")] == ["ok\n", "ok\n"]
    assert "Traceback" not in gpulse.output


@pytest.mark.parametrize("given_in", ["url", "SSL_CERT_FILE"])
def test_no_role_talks_to_it_under_the_wrong_ca(server, gpulse, given_in):
    gpulse.env |= server.variables(server.other.ca, given_in)
    refused = gpulse.call("up", "--no-agent", "--port", gpulse.port)
    assert (refused.returncode, refused.stderr.count("\n"), "verify failed" in refused.stderr) == (2, 1, True)

    server.admin.config_resetstat()
    for role in (["web", "--port", gpulse.port], ["worker"], ["beat"]):
        gpulse.log.write_text("")
        process = gpulse.start(*role)
        wait_for(lambda: "verify failed" in gpulse.output, f"{role[0]} to refuse it", 120)
        process.kill()
        process.wait()
        assert PASSWORD not in gpulse.output and quote(PASSWORD, safe="") not in gpulse.output
    assert set(server.admin.info("commandstats")) == {"cmdstat_config|resetstat"}
    assert [gpulse.call("health", role).returncode for role in ("worker", "beat")] == [1, 1]


def test_an_agent_refuses_the_wrong_ca_and_a_certificate_for_another_address(server, monkeypatch):
    envelope = Envelope.seal("gpu-1", "key", "{}")
    for trusted, url in (
        (server.other.ca, server.url("agent")),
        (server.other.ca, server.url("agent", server.other.ca)),
        (server.tls.ca, server.url("agent", host="127.0.0.2")),
        (server.other.ca, server.url("agent", server.tls.ca, host="127.0.0.2")),
    ):
        monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
        with pytest.raises(TransportError, match="verify failed"):
            CeleryTransport(url).send(envelope)
    assert server.admin.llen("gpulse.reports") == 0
