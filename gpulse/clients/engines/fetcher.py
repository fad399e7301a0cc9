"""The view of a server that an adapter works from."""

import time
from dataclasses import replace
from typing import Any

from gpulse.clients.http import COMPRESSED, Client, Fault, RequestFailed, Response, is_compressed, one_line
from gpulse.clients.limits import LimitExceeded, check_json

MODELS_PATH = "/v1/models"
NO_METRICS = "none"  # as a `metrics_url`
MAX_DEADLINES = 6  # a whole survey takes no longer than this many requests may


class RouteFetcher:
    """One look at a server. Each address is fetched at most once, however many adapters ask for it."""

    def __init__(
        self, client: Client, url: str, deadline_seconds: float, metrics_at: tuple[Client, str] | None = None
    ) -> None:
        self._client, self._url, self._deadline_seconds = client, url, deadline_seconds
        self._metrics_at = metrics_at
        self._ends_at = time.monotonic() + MAX_DEADLINES * deadline_seconds
        self._results: dict[str, Response | RequestFailed] = {}
        self.refusal = ""  # the first answer that was past a limit, and why

    @property
    def is_complete(self) -> bool:
        return all(isinstance(result, Response) for result in self._results.values())

    def refuse(self, what: str, why: object) -> None:
        self.refusal = self.refusal or f"{what} is not read, since {why}"

    async def get(self, path: str, patience: float = 1) -> Response | RequestFailed:
        return await self._fetch(self._client, self._url + path, path or "its address", patience)

    async def _fetch(self, client: Client, url: str, what: str, patience: float) -> Response | RequestFailed:
        if url not in self._results:
            allowed = min(patience * self._deadline_seconds, round(self._ends_at - time.monotonic(), 1))
            try:
                if allowed <= 0:
                    raise RequestFailed(Fault.TIMEOUT, "its other routes used up the time")
                self._results[url] = self._readable(await client.request("GET", url, allowed), what)
            except RequestFailed as failure:
                self._results[url] = failure
                if failure.fault == Fault.TOO_LARGE:
                    self.refuse(what, failure.detail)
        return self._results[url]

    def _readable(self, answer: Response, what: str) -> Response:
        """Without its body, if that is past a limit. Its status still counts."""
        try:
            if is_compressed(answer.headers):
                raise LimitExceeded(COMPRESSED)
            check_json(answer.body)
        except LimitExceeded as error:
            if answer.ok:
                self.refuse(what, error)
            return replace(answer, body=b"")
        return answer

    async def page(self, path: str) -> Response | None:
        """The answer if it was a success."""
        result = await self.get(path)
        return result if isinstance(result, Response) and result.ok else None

    async def has_route(self, path: str) -> bool:
        """Whether the server handles that path, even if it fails or hangs there."""
        result = await self.get(path)
        if isinstance(result, RequestFailed):
            return result.fault == Fault.TIMEOUT
        return result.ok or result.status == 400 or result.status >= 500

    async def fields(self, path: str) -> dict[str, Any]:
        answer = await self.page(path)
        return answer.json_object() if answer else {}

    async def version(self, path: str, field: str = "version") -> str | None:
        version = (await self.fields(path)).get(field)
        return one_line(version, 60) if isinstance(version, str) else None

    async def entries(self, path: str, field: str) -> list[dict[str, Any]] | None:
        """None where there is no such list."""
        listed = (await self.fields(path)).get(field)
        return [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else None

    async def models(self) -> list[dict[str, Any]] | None:
        return await self.entries(MODELS_PATH, "data")

    async def is_owned_by(self, owner: str) -> bool:
        """No proof by itself: a gateway or a paid service can pass the owner through."""
        return any(model.get("owned_by") == owner for model in await self.models() or [])

    async def metrics(self, usual_path: str | None, patience: float = 1) -> Response | RequestFailed | None:
        """From where the user says that they are, else from the usual path. None if they are not to be read."""
        if self._metrics_at is None:
            return await self.get(usual_path, patience) if usual_path else None
        client, url = self._metrics_at
        return None if url == NO_METRICS else await self._fetch(client, url, "its metrics page", patience)

    async def metrics_page(self, usual_path: str | None = "/metrics") -> str:
        result = await self.metrics(usual_path)
        return result.text if isinstance(result, Response) and result.ok else ""
