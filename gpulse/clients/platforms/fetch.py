"""One GET to a platform, with every way in which it can fail turned into a reason."""

import contextlib
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from gpulse.clients.http import Client, RequestFailed, Response
from gpulse.clients.platforms.base import PlatformError
from gpulse.common.json_limits import JsonOverLimit, check_json_limits

DEADLINE_SECONDS = 10
_DEFAULT_RETRY_SECONDS, _MAX_RETRY_SECONDS = 30, 3600


async def get(client: Client, url: str, title: str) -> Response:
    """Any answer but a 429."""
    try:
        answer = await client.request("GET", url, DEADLINE_SECONDS)
    except RequestFailed as failure:
        raise PlatformError(f"{title} cannot be reached: {failure.detail}") from None
    if answer.status == 429:
        raise PlatformError(f"{title} asks gpulse to slow down (status 429)", retry_after(answer))
    return answer


def json_of(answer: Response, title: str, credential: str) -> dict[str, Any]:
    """`credential` is what the user should correct if it is refused."""
    if answer.status in (401, 403):
        raise PlatformError(f"{title} refuses the {credential} (status {answer.status})")
    if 300 <= answer.status < 400:
        raise PlatformError(f"{title} answers with a redirect, which is not followed: use the final address")
    if not answer.ok:
        raise PlatformError(f"{title} answers with status {answer.status}")
    try:
        check_json_limits(answer.body)
    except JsonOverLimit as error:
        raise PlatformError(f"the answer of {title} {error}") from None
    if not (body := answer.json_object()):
        raise unexpected_response(title)
    return body


def unexpected_response(title: str) -> PlatformError:
    return PlatformError(f"the answer is not one that {title} gives: check the address")


def retry_after(answer: Response) -> float:
    text, seconds = answer.headers.get("retry-after", ""), float(_DEFAULT_RETRY_SECONDS)
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        is_count = text.replace(".", "", 1).isdigit()
        seconds = float(text) if is_count else (parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds()
    return min(max(seconds, 1), _MAX_RETRY_SECONDS)
