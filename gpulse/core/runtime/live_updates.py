"""Notifies every web process, through the channel layer, that the fleet's state in the database has changed."""

import asyncio

from channels.layers import get_channel_layer

from gpulse.core.runtime import background

GROUP = "live"
_TIMEOUT_SECONDS = 5

_listener_loop: asyncio.AbstractEventLoop | None = None


def listen_on(loop: asyncio.AbstractEventLoop | None) -> None:
    """Send later announcements on the listener's event loop, because the in-memory layer is not thread-safe."""
    global _listener_loop
    _listener_loop = loop


def announce() -> None:
    if _listener_loop is None:
        background.submit(_send())
    else:
        asyncio.run_coroutine_threadsafe(_send(), _listener_loop)


async def _send() -> None:
    async with asyncio.timeout(_TIMEOUT_SECONDS):
        await get_channel_layer().group_send(GROUP, {"type": "changed"})
