import asyncio
import contextlib
import errno
import socket
import ssl
import subprocess

import pytest

from gpulse.clients import http, sockets
from gpulse.clients.http import Client, Fault, RequestFailed
from tests.support.scripted_server import HANG, ScriptedServer
from tests.support.services import free_port, require_program


def get(url, deadline_seconds=10):
    async def fetch():
        async with Client() as client:
            return await client.request("GET", url, deadline_seconds)

    return asyncio.run(fetch())


def fault_of(url, **options):
    with pytest.raises(RequestFailed) as raised:
        get(url, **options)
    return raised.value.fault


def test_a_closed_port_is_told_from_a_hang_in_the_headers_or_the_body():
    assert fault_of(f"http://127.0.0.1:{free_port()}") == Fault.REFUSED
    with ScriptedServer({"/early": HANG, "/late": ["begun", HANG]}) as server:
        assert fault_of(f"{server.url}/early", deadline_seconds=0.2) == Fault.TIMEOUT
        assert fault_of(f"{server.url}/late", deadline_seconds=0.2) == Fault.TIMEOUT


def test_an_answer_past_the_cap_is_dropped():
    with ScriptedServer({"/": [b"x" * 2**20] * 9}) as server:
        assert fault_of(server.url) == Fault.TOO_LARGE


def test_a_redirect_is_not_followed():
    with ScriptedServer({"/": (302, "", {"Location": "/elsewhere"})}) as server:
        assert get(server.url).status == 302
        assert server.paths == ["/"]


@pytest.mark.parametrize("address", ["169.254.169.254", "::ffff:169.254.169.254", "fe80::1%eth0", "fd00:ec2::254"])
def test_a_name_that_resolves_to_a_metadata_address_is_never_connected_to(monkeypatch, address):
    async def resolve(host, port):
        return [address]

    async def connect(*arguments, **options):
        pytest.fail("it tried to connect")

    monkeypatch.setattr(http, "resolve", resolve)
    monkeypatch.setattr(sockets, "connect", connect)
    assert fault_of("http://innocent.invalid") == Fault.OFF_LIMITS


def test_a_name_that_does_not_resolve_is_said_to(monkeypatch):
    async def resolve(host, port):
        raise OSError

    monkeypatch.setattr(http, "resolve", resolve)
    assert fault_of("http://nowhere.invalid") == Fault.NO_SUCH_HOST


def test_a_private_certificate_is_refused_until_it_is_trusted(tmp_path, monkeypatch, cleanup):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=tests", "-addext", "subjectAltName=IP:127.0.0.1"]
    openssl = [require_program("openssl", package="openssl"), "req", "-x509", "-nodes", "-newkey", "rsa:2048"]
    subprocess.run([*openssl, *subject, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server = cleanup(ScriptedServer({"/": (200, "hello", {"Content-Length": "5"})}, tls))
    assert fault_of(server.url) == Fault.TLS

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setattr(http, "tls_context", http.tls_context.__wrapped__)
    assert get(server.url).text == "hello"


@pytest.mark.parametrize(
    ("code", "fault"), [(socket.EAI_AGAIN, Fault.OFFLINE), (socket.EAI_NONAME, Fault.NO_SUCH_HOST), (0, Fault.OFFLINE)]
)
def test_a_resolver_that_is_unavailable_or_hangs_is_our_own_fault(monkeypatch, code, fault):
    async def resolve(host, port):
        if code:
            raise socket.gaierror(code, "")
        await asyncio.Event().wait()

    monkeypatch.setattr(http, "resolve", resolve)
    assert fault_of("http://engine.invalid", deadline_seconds=0.2) == fault


@pytest.mark.parametrize(
    ("codes", "fault"),
    [
        ([errno.ENETUNREACH], Fault.OFFLINE),
        ([errno.EHOSTUNREACH], Fault.BROKEN),
        ([errno.ENETUNREACH, errno.ECONNREFUSED], Fault.REFUSED),
    ],
)
def test_having_no_network_is_our_own_fault_but_a_missing_host_is_not(monkeypatch, codes, fault):
    errors = {f"127.0.0.{number}": OSError(code, "") for number, code in enumerate(codes, 1)}

    async def resolve(host, port):
        return list(errors)

    async def connect(address, port, **options):
        raise errors[address]

    monkeypatch.setattr(http, "resolve", resolve)
    monkeypatch.setattr(sockets, "connect", connect)
    assert fault_of("http://engine.invalid") == fault


def test_a_login_in_the_address_is_sent_as_basic_authorization():
    with ScriptedServer({"/": ""}) as server:
        get(server.url.replace("//", "//ada:p%40ss@"))
        assert server.requests[0].headers["Authorization"] == "Basic YWRhOnBAc3M="


def test_no_socket_stays_open_after_a_request_that_hung_or_was_cancelled(monkeypatch):
    opened, connect = [], sockets.connect

    async def noting(address, port, **options):
        opened.append(await connect(address, port, **options))
        return opened[-1]

    async def fetch(url, deadline_seconds):
        async with Client() as client:
            await client.request("GET", url, deadline_seconds)

    async def give_up(server):
        cancelled = asyncio.create_task(fetch(f"{server.url}/late", 100))
        while not server.requests:
            await asyncio.sleep(0.01)
        cancelled.cancel()
        return await asyncio.gather(cancelled, fetch(f"{server.url}/late", 0.3), return_exceptions=True)

    monkeypatch.setattr(sockets, "connect", noting)
    with ScriptedServer({"/late": ["begun", HANG]}) as server:
        assert [type(end) for end in asyncio.run(give_up(server))] == [asyncio.CancelledError, RequestFailed]
    assert {connection._socket.fileno() for connection in opened} == {-1}


OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@pytest.mark.parametrize(
    ("answer", "closes", "connections"),
    [
        (OK, False, 1),
        (b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK, False, 1),
        (OK, True, 2),
        (OK + b"left over", False, 2),
        (OK.replace(b"OK", b"OK\r\nConnection: close"), False, 2),
    ],
    ids=["kept alive", "after an interim answer", "closed while idle", "too long", "asked to close"],
)
def test_a_connection_is_used_again_only_if_it_can_take_another_request(answer, closes, connections):
    accepted = []

    async def serve(reader, writer):
        accepted.append(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, OSError), contextlib.closing(writer):
            while await reader.readuntil(b"\r\n\r\n"):
                writer.write(answer)
                if closes:
                    return

    async def fetch_twice():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, Client() as client:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            first = await client.request("GET", url, 10)
            await asyncio.sleep(0.01)
            return first.text, (await client.request("GET", url, 10)).text

    assert (asyncio.run(fetch_twice()), len(accepted)) == (("ok", "ok"), connections)


@pytest.mark.parametrize(("method", "second"), [("GET", "ok"), ("POST", Fault.BROKEN)])
def test_only_a_get_is_sent_again_if_the_server_closes_an_idle_connection_just_then(method, second):
    async def serve(reader, writer):
        with contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(OK)
            await reader.read(1)

    async def fetch_twice():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, Client() as client:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            await client.request("GET", url, 10)
            try:
                return (await client.request(method, url, 10)).text
            except RequestFailed as failure:
                return failure.fault

    assert asyncio.run(fetch_twice()) == second


@pytest.mark.parametrize("answer", [b"", b"SSH-2.0-OpenSSH\r\n\r\n", OK[:-1]], ids=["nothing", "not HTTP", "cut short"])
def test_an_answer_that_is_not_a_whole_response_is_a_broken_connection(answer):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        writer.close()

    async def fetch():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, Client() as client:
            await client.request("GET", f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", 10)

    with pytest.raises(RequestFailed) as raised:
        asyncio.run(fetch())
    assert raised.value.fault == Fault.BROKEN
