"""Checks that the server and the broker are reachable the way the agent reaches them. The checks store nothing."""

import contextlib
import http.client
import socket
import ssl
import time
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

from gpulse.agent.delivery.http_transport import HttpTransport
from gpulse.agent.delivery.uplink import has_celery_extra, is_broker_url
from gpulse.agent.doctor.results import TIMEOUT_SECONDS, CheckResult, ok, problem, warning
from gpulse.agent.errors import TransportError, Unauthorized
from gpulse.protocol.envelope import KEY_CHECK, Envelope

_MAX_SKEW_SECONDS = 5  # a Date header is accurate to two seconds at best
_ENROL_FIX = (
    "Start the agent with --token. A name that another machine held needs an admin's approval on the node's page."
)


def check_reachable(check: str, url: str) -> tuple[CheckResult, float | None]:
    """Request the server's `/healthz`, and return the result and the clock skew.

    The skew is how many seconds this machine's clock is ahead of the server's, or None if the server sent no date.
    """
    transport, requested_at = HttpTransport(url, TIMEOUT_SECONDS), time.time()
    try:
        response = transport.health()
    except (OSError, ValueError, http.client.HTTPException) as error:
        detail, fix = _explain_connection_error(error)
        return problem(check, f"{url}: {detail}", fix), None
    skew = None
    with contextlib.suppress(ValueError, OverflowError):
        server_time = parsedate_to_datetime(response.date or "").timestamp()
        # The server read its clock at some point during the request, so take the smallest skew that this allows.
        skew = min(max(server_time, requested_at), time.time()) - server_time
    if (response.status, response.body.strip()) == (200, b"ok"):
        return ok(check, f"{url} responds{', with a trusted certificate' * url.startswith('https')}"), skew
    if 300 <= response.status < 400:
        fix = "Agents follow no redirect: give the final URL, and let /healthz and /api/v1 past any sign-in proxy."
    elif response.status >= 500:
        fix = "gpulse, or the proxy in front of it, is failing. Run `gpulse doctor` on the server."
    else:
        fix = "Check the host and port, and that no proxy in between asks for a sign-in."
    return problem(
        check, f"{url}/healthz returned {response.status}, which is not a healthy gpulse's response", fix
    ), skew


def _explain_connection_error(error: Exception) -> tuple[str, str]:
    if isinstance(error, socket.gaierror):
        return f"the name is not found ({error.strerror})", "Check its spelling, and this machine's DNS."
    if isinstance(error, ssl.SSLCertVerificationError):
        fix = "Use the name on the certificate, renew it, or set SSL_CERT_FILE to your CA's. Check this clock too."
        return f"its certificate is not trusted ({error.verify_message})", fix
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})", "gpulse itself speaks plain HTTP: use http://, or the TLS proxy's port."
    if isinstance(error, ConnectionRefusedError):
        return "the connection is refused", "Start gpulse there. Other machines need it to have --host 0.0.0.0."
    if isinstance(error, OSError):
        detail = f"no response within {TIMEOUT_SECONDS} s" if isinstance(error, TimeoutError) else error.strerror
        return detail or "the connection failed", "Check the route, the firewall and any https_proxy or http_proxy."
    return "its response is not HTTP", "Check the port, and whether it should be https://."


def check_server(url: str, node: str, key: str | None) -> Iterator[CheckResult]:
    result, skew = check_reachable("server", url.rstrip("/"))
    yield result
    if skew is not None and abs(skew) > _MAX_SKEW_SECONDS:
        detail = f"it is {abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} the server's"
        yield warning("clock", detail, "Turn on NTP on both. gpulse corrects reports' times, but not those in logs.")
    elif skew is not None:
        yield ok("clock", f"it is within {_MAX_SKEW_SECONDS} s of the server's")
    if key is None:
        yield warning("node key", f"{node} has not enrolled", _ENROL_FIX)
    elif result.fix is None:
        yield _check_node_key(url, node, key)


def _check_node_key(url: str, node: str, key: str) -> CheckResult:
    try:
        HttpTransport(url, TIMEOUT_SECONDS).send(Envelope.seal(node, key, KEY_CHECK))
    except Unauthorized as error:
        return problem("node key", str(error), _ENROL_FIX)
    except TransportError as error:
        return problem("node key", f"it could not be tried: {error}", "Let POST /api/v1/reports through any proxy.")
    return ok("node key", f"the server accepts {node}'s key")


def check_broker(url: str | None) -> Iterator[CheckResult]:
    if url is None:
        yield ok("broker", "none is set, so reports go by HTTP(S)")
    elif not is_broker_url(url):
        yield problem(
            "broker", "the configured value is not a Redis URL", "Write it as redis://USER:PASSWORD@HOST:PORT/0."
        )
    elif not has_celery_extra():
        detail = "one is set, but the agent's `celery` extra is not installed, so reports go by HTTP(S)"
        yield warning("broker", detail, 'Install the agent again with that extra, or run the "Add node" script again.')
    else:
        from gpulse.agent.doctor.redis_client import REDIS_ERRORS, connect_to_redis, explain_redis_error

        try:
            with connect_to_redis(url) as client:
                client.ping()
        except REDIS_ERRORS as error:
            detail, fix = explain_redis_error(url, error)
            yield problem("broker", detail, f"{fix} Meanwhile reports go by HTTP(S).")
        else:
            yield ok("broker", f"{urlsplit(url).netloc.rpartition('@')[2]} accepts this node's login")
