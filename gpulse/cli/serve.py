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
    """Done before anything else, so that a port in use is the first thing said and not the last."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0].lower()
        raise InputError(f"cannot listen on {host} port {port}: {reason}; choose another --host or --port") from None
    # asyncio leaves this off for a socket made so, and then an answer's body waits 40 ms for its headers' receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Or the kernel would queue megabytes of old frames for a browser that has stopped reading.
    with suppress(OSError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
    return listener


def local_url(host: str, port: int) -> str:
    return url_for({"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host), port)


def reachable_url(host: str, port: int) -> str | None:
    """The URL by which people reach a server that listens there, as far as this machine can tell."""
    if host not in ("0.0.0.0", "::"):
        return url_for(host, port)
    # A container's own address and port mean nothing outside it. Docker names one by twelve hexadecimal digits.
    if "KUBERNETES_SERVICE_HOST" in os.environ or re.fullmatch(r"[0-9a-f]{12}", socket.gethostname()):
        return None
    return url_for(_outward_address() or socket.gethostname(), port)


def _outward_address() -> str | None:
    """This machine's IPv4 address on the interface that has the default route."""
    with suppress(OSError):
        for name, destination, *_ in map(str.split, Path("/proc/net/route").read_text().splitlines()):
            addresses = psutil.net_if_addrs().get(name, []) if destination == "00000000" else []
            if own := next((one.address for one in addresses if one.family == socket.AF_INET), None):
                return own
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
    from gpulse.core.middleware.request_threads import keep_connections
    from gpulse.core.runtime import gc_tuning
    from gpulse.core.runtime.background import PeriodicThread
    from gpulse.dashboard.views.healthz import SELF_CHECK_SECONDS, self_monitor
    from gpulse.server import connections

    raise_open_file_limit()
    store_served_url(reachable_url(*listener.getsockname()[:2]))
    # Once it has shut down, uvicorn raises the signal again. The caller still has its children to stop.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    config = uvicorn.Config(
        with_trusted_proxies(settings.TRUSTED_PROXIES, application),
        proxy_headers=False,  # by default it believes any peer on loopback
        lifespan="on",
        log_config=None,
        access_log=False,
        ws_per_message_deflate=False,  # it would compress each frame again for every socket
        timeout_graceful_shutdown=5,
        **connections.UVICORN_OPTIONS,
    )
    keep_connections()
    get_resolver().check()  # which imports every view
    gc_tuning.tune_memory()
    PeriodicThread(self_monitor.check_own_health, SELF_CHECK_SECONDS).start()
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
