"""The GET requests of one reading. Only the list of pods has to succeed."""

import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import TypeVar
from urllib.parse import quote, urlencode

from pydantic import ValidationError

from gpulse.clients.http import Client, RequestFailed, Response
from gpulse.clients.platforms import fetch
from gpulse.clients.platforms.base import PlatformError
from gpulse.clients.platforms.kubernetes import plugins
from gpulse.clients.platforms.kubernetes.access import ClusterAccess
from gpulse.clients.platforms.kubernetes.objects import ApiObject, Pod
from gpulse.clients.platforms.kubernetes.state import ResourcePause

TITLE = "Kubernetes"
PAGE_SIZE = 100
OPTIONAL_DEADLINE_SECONDS = 5
_OPTIONAL_UNTIL_SECONDS = 15  # into a reading
_MAX_PAGES, _MAX_LIST_ATTEMPTS = 200, 3
MAX_ITEMS = _MAX_PAGES * PAGE_SIZE
_PAUSE_AFTER_DENIAL, _PAUSE_AFTER_FAILURE = timedelta(minutes=10), timedelta(seconds=30)
_CONSEQUENCES = {
    "pods/log": "a crash is not explained from its log",
    "events": "a kill by a probe is judged from the probe's settings",
    "deployments": "one that is scaled to zero looks like one that is gone",
    "statefulsets": "one that is scaled to zero looks like one that is gone",
}
Item = TypeVar("Item", bound=ApiObject)


class KubernetesApi:
    def __init__(
        self, client: Client, cluster: ClusterAccess, namespace: str, pauses: dict[str, ResourcePause], now: datetime
    ):
        self._client, self._cluster, self._namespace, self._now = client, cluster, namespace, now
        self._began = time.monotonic()
        self.pauses = {resource: pause for resource, pause in pauses.items() if now < pause.until}

    def may_ask(self, resource: str) -> bool:
        return resource not in self.pauses and time.monotonic() - self._began < _OPTIONAL_UNTIL_SECONDS

    async def pods(self, selector: str) -> list[Pod]:
        return await self._list(Pod, "pods", {"labelSelector": selector})

    async def optional_list(self, kind: type[Item], resource: str, query: Mapping[str, str]) -> list[Item] | None:
        try:
            return await self._list(kind, resource, query)
        except PlatformError:
            return None

    async def log(self, pod: str, query: Mapping[str, str | int]) -> str | None:
        try:
            answer = await self._optional("pods/log", self._url(f"pods/{quote(pod, safe='')}/log", query))
        except PlatformError:
            return None
        # The kubelet says that with status 200, once the container has been cleared away.
        return answer.text if answer.ok and not answer.body.startswith(b"unable to retrieve container logs") else None

    async def is_node_deleted(self, name: str) -> bool | None:
        try:
            answer = await self._optional("nodes", f"{self._cluster.url}/api/v1/nodes/{quote(name, safe='')}")
        except PlatformError:
            return None
        if answer.status != 404:
            return False if answer.ok else None
        # A proxy that passes on only some routes answers 404 too, but names no object.
        details = answer.json_object().get("details")
        return isinstance(details, dict) and details.get("name") == name

    def _url(self, path: str, query: Mapping[str, str | int]) -> str:
        group = "apis/apps/v1" if path in ("deployments", "statefulsets") else "api/v1"
        return f"{self._cluster.url}/{group}/namespaces/{quote(self._namespace)}/{path}?{urlencode(query)}"

    async def _list(self, kind: type[Item], resource: str, query: Mapping[str, str]) -> list[Item]:
        items: list[Item] = []
        token, starts = "", 1
        for _ in range(_MAX_PAGES):
            url = self._url(resource, {**query, "limit": PAGE_SIZE, **({"continue": token} if token else {})})
            answer = await (self._required(url) if resource == "pods" else self._optional(resource, url))
            if answer.status == 410 and starts < _MAX_LIST_ATTEMPTS:
                items, token, starts = [], "", starts + 1
                continue
            page, token = self._page(answer, kind)
            items += page
            if len(items) > MAX_ITEMS:  # a server may ignore the size of a page
                raise PlatformError(f"the list of {resource} has over {MAX_ITEMS:,} items: narrow the selector")
            if not token:
                return items
        raise PlatformError(f"the list of {resource} has over {_MAX_PAGES} pages: narrow the selector")

    def _page(self, answer: Response, kind: type[Item]) -> tuple[list[Item], str]:
        body = fetch.json_of(answer, TITLE, self._cluster.credential)
        items, metadata = body.get("items", ""), body.get("metadata") or {}
        if not (isinstance(items, list | None) and isinstance(metadata, dict)):
            raise fetch.unexpected_response(TITLE)
        if len(items or []) > MAX_ITEMS:
            raise PlatformError(f"{TITLE} lists over {MAX_ITEMS:,} items on one page: narrow the selector")
        try:
            return [kind.model_validate(item) for item in items or []], str(metadata.get("continue") or "")
        except ValidationError:
            raise fetch.unexpected_response(TITLE) from None

    async def _required(self, url: str) -> Response:
        answer = await fetch.get(self._client, url, TITLE)
        said = self._client.quote(answer.json_object().get("message", "")) if answer.status in (400, 403) else ""
        if answer.status == 400 and said:
            raise PlatformError(f"{TITLE} rejects the selector: {said}")
        if answer.status == 403 and said:
            raise PlatformError(f"{TITLE} refuses to list the pods (status 403): {said}")
        if answer.status == 401:
            plugins.expire_credentials(self._cluster.url)
        return answer

    async def _optional(self, resource: str, url: str) -> Response:
        if not self.may_ask(resource):
            raise PlatformError(f"{resource} is not asked for now")
        try:
            answer = await self._client.request("GET", url, OPTIONAL_DEADLINE_SECONDS)
        except RequestFailed as failure:
            self._pause(resource, _PAUSE_AFTER_FAILURE, f"could not be read ({failure.detail})")
            raise PlatformError(failure.detail) from None
        if answer.status in (401, 403):
            self._pause(resource, _PAUSE_AFTER_DENIAL, f"may not be read (status {answer.status})", is_refusal=True)
        elif answer.status == 429:
            self._pause(resource, timedelta(seconds=fetch.retry_after(answer)), "is not read for now (status 429)")
        return answer

    def _pause(self, resource: str, length: timedelta, why: str, is_refusal: bool = False) -> None:
        # Few accounts may read nodes, and the endpoint itself is watched as well without them.
        note = f"{resource} {why}, so {_CONSEQUENCES[resource]}." if resource in _CONSEQUENCES else ""
        self.pauses[resource] = ResourcePause(until=self._now + length, note=note, is_refusal=is_refusal)
