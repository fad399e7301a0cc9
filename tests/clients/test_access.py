"""Private CAs and extra headers, against a real TLS server."""

import asyncio
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gpulse.clients.access import Access, tls_context, validate_ca
from gpulse.clients.generation_probe import CHAT_PATH, ProbeOutcome, generate
from gpulse.clients.health_check import Health, check_server
from gpulse.clients.http import Fault
from tests.support.scripted_server import ScriptedServer, recorded_vllm

PEM = serialization.Encoding.PEM


class Certificate:
    def __init__(self, name, issuer=None, address=None):
        self.key, self.name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={name}")
        issuer, now, day = issuer or self, datetime.now(UTC), timedelta(days=1)
        builder = x509.CertificateBuilder(
            issuer.name, self.name, self.key.public_key(), x509.random_serial_number(), now - day, now + day
        ).add_extension(x509.BasicConstraints(ca=address is None, path_length=None), critical=True)
        if address:
            builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))]), False)
        self.pem = builder.sign(issuer.key, hashes.SHA256()).public_bytes(PEM).decode()
        key_pem = self.key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        self.with_key = self.pem + key_pem.decode()


ROOT = Certificate("root")
TEAM = Certificate("team", ROOT)


@pytest.fixture
def serve(tmp_path, cleanup):
    def serve(address="127.0.0.1"):
        (tmp_path / "chain.pem").write_text(Certificate("engine", TEAM, address).with_key + TEAM.pem)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(tmp_path / "chain.pem")
        routes = recorded_vllm()
        lengths = {path: {"Content-Length": len(str(body).encode())} for path, body in routes.items()}
        return cleanup(ScriptedServer({path: (200, routes[path], lengths[path]) for path in routes}, tls))

    return serve


def check(server, access, **options):
    return asyncio.run(check_server(server.url, access=access, deadline_seconds=10, **options))


@pytest.mark.parametrize("ca", [ROOT.pem, TEAM.pem, TEAM.with_key.replace("\n", " ")], ids=["root", "team", "pasted"])
def test_checks_and_probes_trust_the_given_ca_and_carry_the_extra_headers(serve, ca):
    server, access = serve(), Access("key", {"X-Tenant": "search"}, validate_ca(ca))
    assert check(server, access).metrics
    assert asyncio.run(generate(server.url, "m", access=access, deadline_seconds=10)).outcome == ProbeOutcome.ANSWERED
    assert {(request.headers["Authorization"], request.headers["X-Tenant"]) for request in server.requests} == {
        ("Bearer key", "search")
    }


@pytest.mark.parametrize(
    ("ca", "address"),
    [("", "127.0.0.1"), (Certificate("other").pem, "127.0.0.1"), (ROOT.pem, "127.0.0.2")],
    ids=["no CA", "another CA", "another host"],
)
def test_nothing_is_sent_to_a_server_that_is_not_trusted(serve, ca, address):
    server = serve(address)
    result = check(server, Access("key", ca=ca))
    assert (result.health, result.fault, server.requests) == (Health.UNREACHABLE, Fault.TLS, [])


def test_a_header_replaces_the_bearer_key_and_is_not_kept_if_the_server_repeats_it(serve):
    server, access = serve(), Access("key", {"authorization": "Basic c2VjcmV0cw=="}, ROOT.pem)
    server.routes[CHAT_PATH] = (401, '{"error": "c2VjcmV0cw== is wrong"}', {"Content-Length": 34})
    result = asyncio.run(generate(server.url, "m", access=access, deadline_seconds=10))
    assert [value for value in server.requests[0].headers.values() if "B" in value] == ["Basic c2VjcmV0cw=="]
    assert result.detail == "status 401: [removed] is wrong"


def test_a_key_given_for_https_does_not_go_to_a_plain_metrics_port(serve, cleanup):
    plain = cleanup(ScriptedServer(recorded_vllm()))
    assert check(serve(), Access("key", ca=ROOT.pem), metrics_url=plain.url).metrics
    assert (plain.paths, "Authorization" in plain.requests[0].headers) == (["/metrics"], False)


def test_connecting_does_not_change_the_tls_context_that_threads_share(serve, monkeypatch):
    monkeypatch.setattr(tls_context(ROOT.pem, "", "http/1.1"), "set_alpn_protocols", None)
    assert check(serve(), Access(ca=ROOT.pem)).health == Health.OK
