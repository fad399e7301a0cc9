"""Calls a server's API, for the commands that take --server."""

import asyncio
import os

from gpulse.clients.access import Access
from gpulse.clients.addresses import base_url
from gpulse.clients.http import Client, RequestFailed, Response, one_line
from gpulse.common.errors import InputError

_DEADLINE_SECONDS = 20


def call_api(server: str, method: str, route: str, body: object = None, *, needs: str) -> Response:
    """Send one request with the token in GPULSE_TOKEN.

    `needs` says whose token the request needs, such as "an operator's", and is used in error messages.
    """
    token = os.environ.get("GPULSE_TOKEN", "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(f"--server needs {needs} token in GPULSE_TOKEN")
    try:
        url = f"{base_url(server, keep_path=True)}/api/v1/{route}"
    except ValueError as error:
        raise InputError(f"--server {error}") from None

    async def request() -> Response:
        async with Client(Access(api_key=token)) as client:
            return await client.request(method, url, _DEADLINE_SECONDS, body)

    try:
        return asyncio.run(request())
    except RequestFailed as failure:
        raise InputError(f"cannot reach the server: {failure.detail}") from None


def api_error(response: Response) -> InputError:
    """Return the error to show for a response that the command did not expect."""
    if response.status == 401:
        return InputError("the server does not know the token in GPULSE_TOKEN")
    detail = str(response.json_object().get("detail") or f"the response (HTTP {response.status}) is not from gpulse")
    return InputError(one_line(detail, 500))
