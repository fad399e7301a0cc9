"""How receivers connect: by gpulse's guarded HTTP client, or by a blocking library in a thread."""

import asyncio
import json
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from django.utils import timezone

from gpulse.alerts.receivers.base import DeliveryFailed, ReceiverConfig
from gpulse.clients import http
from gpulse.clients.access import Access
from gpulse.clients.addresses import is_blocked_address

R = TypeVar("R")
# HTTP statuses that reject the message itself. A 401, 403 or 404 is not among them: it means wrong receiver settings,
# so the message stays queued until they are fixed.
_ABOUT_THE_MESSAGE = (400, 413, 415, 422)


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


async def call(url: str, body: bytes | None = None, headers: Mapping[str, str] | None = None) -> None:
    """POST the JSON body, or GET if there is none. Raise DeliveryFailed unless the response is 2xx."""
    access = Access(headers={"Content-Type": "application/json", **(headers or {})} if body else {})
    try:
        async with http.Client(access) as client:
            answer = await client.request("POST" if body else "GET", url, ReceiverConfig.deadline_seconds, body)
    except http.RequestFailed as failure:
        raise DeliveryFailed(failure.detail) from None
    if not answer.ok:  # the response's text is not quoted, since it may repeat the URL or the key
        wait = _seconds_to_wait(answer.headers.get("retry-after", ""))
        raise DeliveryFailed(f"it answered {answer.status}", answer.status in _ABOUT_THE_MESSAGE, wait)


def _seconds_to_wait(header: str) -> float:
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError, TypeError, OverflowError):
        return (parsedate_to_datetime(header) - timezone.now()).total_seconds()
    return 0


async def addresses_of(host: str, port: int) -> list[str]:
    """Resolve the host, IPv4 first.

    Refuse it if any of its addresses is forbidden, since a library may pick that one.
    """
    try:
        found = await http.resolve(host, port)
    except (OSError, UnicodeError):
        raise DeliveryFailed("the host name does not resolve") from None
    if any(map(is_blocked_address, found)):
        raise DeliveryFailed("gpulse does not call link-local or cloud metadata addresses")
    return sorted(found, key=lambda address: ":" in address)


async def in_thread(function: Callable[[], R]) -> R:
    """Run a blocking function in a new daemon thread.

    The event loop's thread pool is not used, since a function that hung there would block DNS lookups and the process's
    exit.
    """
    result: Future[R] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="receiver", daemon=True).start()
    return await asyncio.wrap_future(result)
