"""Lets a request that changes something finish after its client has disconnected.

Django cancels the middleware of such a request, while its view runs on in a thread. The change would then be made with
no entry in the audit log, and with no stored response for the second request of a double click.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

from gpulse.core.middleware.body_limit import Application, Receive
from gpulse.core.middleware.limit_responses import Message, Send
from gpulse.core.middleware.rate_limit import is_safe_method


def shield_writes_from_disconnect(application: Application) -> Application:
    async def shielded(scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        has_whole_body = False

        async def receive_body() -> Message:
            nonlocal has_whole_body
            if has_whole_body:  # only a disconnect can follow, so block until Django cancels this wait
                await asyncio.Event().wait()
            message = await receive()
            has_whole_body = message["type"] == "http.request" and not message.get("more_body")
            return message

        await application(scope, receive if is_safe_method(scope["method"]) else receive_body, send)

    return shielded
