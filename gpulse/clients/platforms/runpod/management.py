"""Reads settings, workers and logs where the key allows. Whatever fails here is a note, and is left alone a while."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import quote

from gpulse.clients.http import Answer, Client, Fault, RequestFailed
from gpulse.clients.platforms.base import MOST_LOG_LINES, PlatformError, Reading
from gpulse.clients.platforms.fetch import json_of, not_understood, retry_after
from gpulse.clients.platforms.runpod.details import Details, Pause, Setup, Worker, setup_of, workers_of
from gpulse.clients.platforms.runpod.health import Concern
from gpulse.clients.platforms.runpod.worker_logs import Entry, entries_of, log_of
from gpulse.clients.platforms.settings import RunPodSettings

TITLE = "RunPod's management API"
DEADLINE_SECONDS = 3.0
QUIET_SECONDS = 0.4  # a log stream never ends, so a silence this long is the end of its past
_USUAL_WAIT, _WAIT_AT_ZERO = timedelta(minutes=5), timedelta(seconds=30)
_SHORTEST_WAIT, _LONGEST_WAIT = timedelta(seconds=5), timedelta(minutes=1)
_AFTER_FAILURE, _AFTER_REFUSAL = timedelta(minutes=2), timedelta(minutes=15)
_LOGS_AT_ONCE, _KEPT_LOGS, _SYSTEM_LINES = 3, 4, 60
_TELLING_FIRST = ("unhealthy", "running", "initializing")
_COSTS = {
    "settings": "max workers and the network volume are not known",
    "workers": "there is no worker log to give a cause",
    "logs": "there is no worker log to give a cause",
}


class Management:
    def __init__(self, client: Client, reading: Reading[RunPodSettings], details: Details) -> None:
        self._client, self._details, self._now, self._secret = client, details, reading.now, reading.secret
        self._url = f"{reading.settings.management_url}/serverless/{reading.settings.endpoint_id}"

    async def update(self, concern: Concern, *, has_changed: bool) -> None:
        details, now = self._details, self._now
        asker = hashlib.sha256(f"{self._url} {self._secret}".encode()).hexdigest()[:8]
        if details.asker != asker:
            details.asker, details.pauses, details.looked_at, details.logs_sought_at = asker, {}, None, None
        details.wrong_since = (details.wrong_since or now) if concern is not Concern.NONE else None
        wants_logs = self._wants_logs(concern, has_changed)
        usual = _LONGEST_WAIT if has_changed else _USUAL_WAIT
        if wants_logs or self._is_older(details.looked_at, _WAIT_AT_ZERO if details.setup.max_workers == 0 else usual):
            details.looked_at = now
            await asyncio.gather(self._attempt("settings", self._settings), self._attempt("workers", self._workers))
        if wants_logs:
            details.logs_sought_at = now
        if wants_logs and details.workers_at == now:
            await self._attempt("logs", self._logs)
        # A limit that can no longer be read may have been raised since.
        if "settings" in details.pauses and details.setup.max_workers == 0:
            details.setup = Setup()

    def _wants_logs(self, concern: Concern, has_changed: bool) -> bool:
        length, wait = self._now - (self._details.wrong_since or self._now), _LONGEST_WAIT
        if concern is Concern.NONE or (concern is Concern.NOTHING_ENDS and length < _USUAL_WAIT):
            return False
        if concern is Concern.NOTHING_TAKEN:  # often at first, while a worker that failed is still there to be asked
            wait = _SHORTEST_WAIT if has_changed else min(max(length / 4, _SHORTEST_WAIT), _LONGEST_WAIT)
        return self._is_older(self._details.logs_sought_at, wait)

    def _is_older(self, moment: datetime | None, age: timedelta) -> bool:
        return moment is None or not timedelta(0) <= self._now - moment < age

    async def _attempt(self, what: str, read: Callable[[], Awaitable[None]]) -> None:
        pauses = self._details.pauses
        if what in pauses and self._now < pauses[what].until:
            return
        try:
            await read()
        except RequestFailed as failure:
            reason, wait = f"{TITLE} cannot be reached: {failure.detail}", _AFTER_FAILURE
        except PlatformError as error:
            reason, wait = str(error), timedelta(seconds=error.retry_after_seconds or 0) or _AFTER_FAILURE
        else:
            pauses.pop(what, None)
            return
        pauses[what] = Pause(until=self._now + wait, note=f"{reason[0].upper()}{reason[1:]}, so {_COSTS[what]}.")

    async def _json(self, path: str) -> dict[str, Any]:
        answer = await self._client.request("GET", self._url + path, DEADLINE_SECONDS)
        _raise_unless_ok(answer)
        return json_of(answer, TITLE, "key")

    async def _settings(self) -> None:
        self._details.setup = setup_of(await self._json(""))

    async def _workers(self) -> None:
        if not isinstance(listed := (await self._json("/workers")).get("workers"), list):
            raise not_understood(TITLE)
        self._details.workers, self._details.workers_at = workers_of(listed), self._now

    async def _logs(self) -> None:
        workers = sorted((one for one in self._details.workers if one.status != "throttled"), key=self._rank)
        results = await asyncio.gather(*map(self._log, workers[:_LOGS_AT_ONCE]), return_exceptions=True)
        errors = sorted((one for one in results if isinstance(one, BaseException)), key=_pause_asked)
        if errors and (_pause_asked(errors[-1]) or len(errors) == len(results)):
            raise errors[-1]

    def _rank(self, worker: Worker) -> tuple[bool, int]:
        is_telling = worker.status in _TELLING_FIRST
        return worker.is_stale, _TELLING_FIRST.index(worker.status) if is_telling else len(_TELLING_FIRST)

    async def _log(self, worker: Worker) -> None:
        url = f"{self._url}/workers/{quote(worker.id, safe='')}/logs"
        (lines, error), (system_lines, system_error) = await asyncio.gather(
            self._stream(url, "container", MOST_LOG_LINES), self._stream(url, "system", _SYSTEM_LINES)
        )
        details = self._details
        if lines or system_lines:
            log = log_of(worker.id, lines, system_lines, self._now, details.wrong_since or self._now)
            others = [one for one in details.logs if one.worker != worker.id]
            # A container that has just been started again has said nothing yet.
            log.lines = log.lines or next((one.lines for one in details.logs if one not in others and not lines), [])
            details.logs = [log, *others][:_KEPT_LOGS]
        if problems := [one for one in (error, system_error) if one]:
            raise max(problems, key=_pause_asked)

    async def _stream(self, url: str, source: str, tail: int) -> tuple[list[Entry], Exception | None]:
        """Whatever came is kept, however it ended."""
        body = bytearray()
        problem: Exception | None = None
        try:
            async with self._client.listen(f"{url}?source={source}&tail={tail}", DEADLINE_SECONDS) as (head, chunks):
                if head.status != 404:  # the worker has gone
                    _raise_unless_ok(head)
                    while chunk := await asyncio.wait_for(anext(chunks, b""), QUIET_SECONDS * (1 if body else 3)):
                        body += chunk
        except RequestFailed as failure:
            # A stream with nothing to say may not even send its headers.
            problem = None if body or failure.fault is Fault.TIMEOUT else failure
        except PlatformError as error:
            problem = error
        return entries_of(body.decode(errors="replace"), source, tail, self._secret), problem


def _pause_asked(error: BaseException) -> float:
    return (error.retry_after_seconds or 0) if isinstance(error, PlatformError) else 0


def _raise_unless_ok(answer: Answer) -> None:
    if answer.status == 429:
        raise PlatformError(f"{TITLE} asks gpulse to slow down (status 429)", retry_after(answer))
    if answer.status in (401, 403):
        raise PlatformError(f"{TITLE} refuses the key (status {answer.status})", _AFTER_REFUSAL.total_seconds())
    if not answer.ok:
        raise PlatformError(f"{TITLE} answers with status {answer.status}")
