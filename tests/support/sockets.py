"""Opens the live socket of the real ASGI application, in this process."""

import contextlib

from asgiref.testing import ApplicationCommunicator
from django.conf import settings

from gpulse.asgi import application
from gpulse.core.middleware.proxies import with_trusted_proxies


@contextlib.asynccontextmanager
async def live_socket(headers, peer="192.0.2.9", path="/ws/live"):
    """Yields None if the socket is refused."""
    scope = {
        "type": "websocket",
        "scheme": "ws",
        "path": path,
        "query_string": b"page=/",
        "client": (peer, 1),
        "headers": [(name.lower().encode(), value.encode()) for name, value in ({"Host": "gpulse"} | headers).items()],
    }
    socket = ApplicationCommunicator(with_trusted_proxies(settings.TRUSTED_PROXIES, application), scope)
    await socket.send_input({"type": "websocket.connect"})
    try:
        yield socket if (await socket.receive_output(30))["type"] == "websocket.accept" else None
    finally:
        await socket.send_input({"type": "websocket.disconnect", "code": 1000})
        await socket.wait(30)


async def is_admitted(headers, **options):
    async with live_socket(headers, **options) as socket:
        return socket is not None
