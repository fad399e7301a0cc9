"""The requests to Ray's dashboard. They must stay GET: a DELETE on the same path removes every application."""

import re
from collections.abc import Iterable

from pydantic import ValidationError

from gpulse.clients.http import Client, RequestFailed, one_line
from gpulse.clients.platforms.base import MAX_LOG_LINES, PlatformError
from gpulse.clients.platforms.fetch import get, json_of, unexpected_response
from gpulse.clients.platforms.ray_serve.objects import ServeApplication, ServeCluster

TITLE = "Ray Serve"
_MAX_NAMED = 10
_LOG_DEADLINE_SECONDS = 4
_ACTOR_ID = re.compile(r"[0-9a-f]{32}")
_STATUS_MESSAGES = {
    401: "Ray asks for a token (status 401): set `token` to what `ray get-auth-token` prints on the head node",
    403: "Ray refuses the token (status 403): set `token` to what `ray get-auth-token` prints on the head node",
    404: "there is no Serve API at that URL (status 404): give Ray's dashboard, usually port 8265, not its proxy",
    503: "Serve's controller does not respond (status 503): check the head node, with `ray status`",
}


async def read_cluster(client: Client, url: str) -> ServeCluster:
    response = await get(client, f"{url}/api/serve/applications/", TITLE)  # Ray returns 404 without the trailing slash
    if response.status in _STATUS_MESSAGES:
        raise PlatformError(_STATUS_MESSAGES[response.status])
    try:
        return ServeCluster.model_validate(json_of(response, TITLE, "token"))
    except ValidationError:
        raise unexpected_response(TITLE) from None


def application_in(cluster: ServeCluster, name: str | None) -> ServeApplication:
    known = cluster.applications
    if not known and not cluster.controller_info:
        raise PlatformError("Serve is not running on this Ray cluster: deploy the application, as with `serve deploy`")
    if not known:
        raise PlatformError("Ray Serve has no application: deploy it, as with `serve deploy`")
    if name is None and len(known) > 1:
        raise PlatformError(f"Ray Serve has several applications: set `application` to one of {_listed(known)}")
    if name is not None and name not in known:
        raise PlatformError(f"Ray Serve has no application {name}: deploy it, or use one of {_listed(known)}")
    try:
        return ServeApplication.model_validate(known[name or next(iter(known))])
    except ValidationError as error:
        field = one_line(error.errors()[0]["loc"][-1], 60)
        raise PlatformError(f"Ray Serve gives a `{field}` that gpulse does not know: see `serve status`") from None


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - _MAX_NAMED} more" * (len(ordered) > _MAX_NAMED)
    return ", ".join(one_line(name, 60) for name in ordered[:_MAX_NAMED]) + more


async def read_log(client: Client, url: str, actor_id: str) -> str | None:
    """Return the last lines that a replica and its child processes printed. Ray keeps them after it exits."""
    if not _ACTOR_ID.fullmatch(actor_id):
        return None
    texts = []
    for stream in ("out", "err"):
        log_url = f"{url}/api/v0/logs/file?actor_id={actor_id}&suffix={stream}&lines={MAX_LOG_LINES}"
        try:
            response = await client.request("GET", log_url, _LOG_DEADLINE_SECONDS)
        except RequestFailed:
            break
        if response.ok:
            texts.append(response.text)
    return "\n".join(texts) if texts else None
