"""Signed-in websocket clients. Like a browser, one on a page with charts also fetches them again and again."""

import asyncio
import html
import json
import random
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import aiohttp

from tools.perf.load.nodes import mark_of
from tools.perf.load.subprocess_runner import Loop

# The plain overview shows no reading, so a marked one is looked for where the grid is coloured by it.
MARKED_OVERVIEW = "/?colour=temperature"
NODE_PAGE, ENDPOINT_PAGE = "/nodes/", "/endpoints/"
MIX = {NODE_PAGE: 12, MARKED_OVERVIEW: 6, "/": 14, ENDPOINT_PAGE: 8, "/incidents": 5, "/endpoints": 3, "/nodes": 2}
_CHARTS_SECONDS = 15  # as in static/charts.js, for the hour that a page opens with
_CHART_ROUTE = re.compile(r'data-(?:history|marks)="([^"]+)"')
_ON_A_NODE_PAGE = re.compile(r">temperature</span> (\d+)")
_ON_THE_GRID = re.compile(r" \w \w+ (\d+)")


def chart_routes(page: str) -> list[str]:
    return [html.unescape(route) for route in _CHART_ROUTE.findall(page)]


def kinds_of_pages(count: int) -> list[str]:
    """Return a kind of page for each browser, in the proportions of MIX. The first two show marked readings."""
    turns = sorted(((turn / share, kind) for kind, share in MIX.items() for turn in range(count)), key=lambda t: t[0])
    return [kind for _, kind in turns[:count]]


def delays(sent: Sequence[tuple[float, int]], seen: Sequence[tuple[float, int]], until: float) -> list[float]:
    """For each report, the seconds until a frame showed its mark or a later report's.

    `sent` has times and sequences, and `seen` has times and marks. What was never shown counts up to `until`.
    """
    found: list[float] = []
    for seen_at, mark in seen:
        waiting = [(at, sequence) for at, sequence in sent[len(found) :] if at <= seen_at]
        shown = next((place + 1 for place, (_, sequence) in enumerate(waiting) if mark_of(sequence) == mark), 0)
        found += [seen_at - at for at, _ in waiting[:shown]]
    return found + [until - at for at, _ in sent[len(found) :]]


@dataclass
class Browser:
    url: str
    page: str
    cookie: str
    marked_nodes: Sequence[str] = ()
    frames: int = 0
    failures: list[str] = field(default_factory=list)
    seen: Mapping[str, list[tuple[float, int]]] = field(default_factory=lambda: defaultdict(list))  # as marks change

    async def run(self) -> None:
        headers = {"Cookie": self.cookie, "Origin": self.url}
        async with aiohttp.ClientSession(self.url, headers=headers) as session, asyncio.TaskGroup() as tasks:
            while True:
                try:
                    async with session.ws_connect("/ws/live", params={"page": self.page}, max_msg_size=0) as socket:
                        async for message in socket:
                            if not self.frames:
                                tasks.create_task(self._fetch_charts(session, json.loads(message.data)["html"]))
                            self._take(message.data)
                    self.failures.append(f"the socket of {self.page} was closed")
                except aiohttp.ClientError as error:
                    self.failures.append(f"the socket of {self.page}: {error}")
                await asyncio.sleep(2)

    def _take(self, frame: str) -> None:
        at, self.frames = time.time(), self.frames + 1
        page = json.loads(frame).get("html") if self.marked_nodes else None
        if page is None:  # a page that has not changed is not sent again
            return
        grid = page.find('id="gpu-lines"')
        for name in self.marked_nodes:
            if self.page == MARKED_OVERVIEW:
                found = _ON_THE_GRID.match(page, page.find(name, grid) + len(name))
            else:
                found = _ON_A_NODE_PAGE.search(page)
            if found and [mark for _, mark in self.seen[name][-1:]] != [int(found[1])]:
                self.seen[name].append((at, int(found[1])))

    async def _fetch_charts(self, session: aiohttp.ClientSession, page: str) -> None:
        routes = chart_routes(page)
        await asyncio.sleep(random.uniform(0, _CHARTS_SECONDS))
        while routes:
            await asyncio.gather(asyncio.sleep(_CHARTS_SECONDS), *(self._fetch(session, route) for route in routes))

    async def _fetch(self, session: aiohttp.ClientSession, route: str) -> None:
        try:
            async with session.get(route, raise_for_status=True, auto_decompress=False) as response:
                await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            self.failures.append(f"{route}: {error}")


class Browsers:
    def __init__(self, browsers: Sequence[Browser]) -> None:
        self.all, self._loop = browsers, Loop()
        self._tasks: list[asyncio.Task[None]] = []

    def open(self) -> None:
        async def start() -> None:
            for browser in self.all:
                self._tasks.append(asyncio.create_task(browser.run()))
                await asyncio.sleep(0.05)

        self._loop.run(start())

    def close(self) -> None:
        async def cancel() -> None:
            tasks, self._tasks = self._tasks, []
            for task in tasks:
                task.cancel()
            for outcome in await asyncio.gather(*tasks, return_exceptions=True):
                if isinstance(outcome, Exception):
                    raise outcome

        self._loop.run(cancel())
