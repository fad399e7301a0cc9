"""Runs the web server."""

import os
import re
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import uvicorn

from gpulse.clients.addresses import url_for
from gpulse.common.errors import InputError
from gpulse.server.startup import raise_open_file_limit

_MAX_UNSENT_BYTES = 64 * 1024


def listen(host: str, port: int) -> socket.socket:
    """Open the listening socket. Callers do this first, so that a port in use is reported before the slow start-up."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0].lower()
        raise InputError(f"cannot listen on {host} port {port}: {reason}; choose another --host or --port") from None
    # asyncio does not set TCP_NODELAY on a socket opened this way. Without the option, a response's body waits 40 ms
    # for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Without this limit, the kernel would queue megabytes of old frames for a browser that has stopped reading.
    with suppress(OSError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
    return listener


def local_url(host: str, port: int) -> str:
    """Return the URL at which this machine reaches a server that listens on `host` and `port`."""
    return url_for({"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host), port)


def reachable_url(host: str, port: int) -> str | None:
    """Guess the URL at which other machines reach this server. Return None in a container."""
    if host not in ("0.0.0.0", "::"):
        return url_for(host, port)
    # A container's own address and port mean nothing outside it. Docker's host names are twelve hexadecimal digits.
    if "KUBERNETES_SERVICE_HOST" in os.environ or re.fullmatch(r"[0-9a-f]{12}", socket.gethostname()):
        return None
    return url_for(_outward_address() or socket.gethostname(), port)


def _outward_address() -> str | None:
    """Return this machine's IPv4 address on the interface that has the default route."""
    with suppress(OSError):
        for name, destination, *_ in map(str.split, Path("/proc/net/route").read_text().splitlines()):
            addresses = psutil.net_if_addrs().get(name, []) if destination == "00000000" else []
            if address := next((entry.address for entry in addresses if entry.family == socket.AF_INET), None):
                return address
    return None


def print_banner(url: str, password: str | None) -> None:
    from django.conf import settings

    from gpulse.core.auth.users import FIRST_ADMIN

    print(f"gpulse is at {settings.PUBLIC_URL or url}, and keeps its files in {settings.DATA_DIR}")
    if password:
        print(f"\n  Username: {FIRST_ADMIN}\n  Password: {password}\n")
        if not settings.DEMO:
            print("This password is shown only once. `gpulse reset-password` makes a new one.")
    sys.stdout.flush()


def serve(listener: socket.socket) -> None:
    from django.conf import settings
    from django.urls import get_resolver

    from gpulse.alerts.incidents.links import store_served_url
    from gpulse.asgi import application
    from gpulse.core.middleware.proxies import with_trusted_proxies
    from gpulse.core.runtime import interpreter
    from gpulse.core.runtime.background import PeriodicThread
    from gpulse.dashboard.views.healthz import SELF_CHECK_SECONDS, self_monitor
    from gpulse.server import connections

    raise_open_file_limit()
    store_served_url(reachable_url(*listener.getsockname()[:2]))
    # uvicorn raises the signal again after it shuts down. Turn the signal into a KeyboardInterrupt, so that the caller
    # can still stop its child processes.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    config = uvicorn.Config(
        with_trusted_proxies(settings.TRUSTED_PROXIES, application),
        proxy_headers=False,  # by default uvicorn trusts any peer on loopback
        lifespan="on",
        log_config=None,
        access_log=False,
        ws_per_message_deflate=False,  # each frame would be compressed again for every websocket
        timeout_graceful_shutdown=5,
        **connections.UVICORN_OPTIONS,
    )
    get_resolver().check()  # imports every view now, not at the first request
    interpreter.tune_for_server()
    PeriodicThread(self_monitor.check_own_health, SELF_CHECK_SECONDS).start()
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
