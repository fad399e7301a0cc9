"""Renders the live pages that may have changed, all from one snapshot of the fleet."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from django.http import Http404
from django.template.loader import render_to_string
from django.urls import Resolver404, resolve
from django.utils import timezone

from gpulse.core.timeseries.store import to_ms
from gpulse.dashboard.live.pacing import RenderCost, Stopwatch
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.views.live_pages import LivePage

logger = logging.getLogger(__name__)

# Render a page at least this often, for what its version does not cover, such as uptime. This is longer than the usual
# time between reports, each of which renders the page anyway.
MAX_REUSE = timedelta(seconds=15)


@dataclass(frozen=True)
class PageTopic:
    """A page as seen with one set of permissions. All sockets with the same topic share one rendering."""

    page: str  # a path and its query string
    permissions: tuple[tuple[str, bool], ...]

    @cached_property
    def route(self) -> tuple[LivePage, dict[str, Any]]:
        """Return the live page at this path, and the arguments in the path."""
        arguments = dict(resolve(unquote(urlsplit(self.page).path)).kwargs)
        return arguments.pop("live_page"), arguments


def is_live_page(page: str) -> bool:
    try:
        return isinstance(resolve(unquote(urlsplit(page).path)).kwargs.get("live_page"), LivePage)
    except (Resolver404, ValueError):
        return False


@dataclass(frozen=True)
class RenderedPage:
    title: str
    html: str
    version: object
    rendered_at: datetime

    @cached_property
    def json_members(self) -> str:
        """Return the title and HTML as members of a JSON object, serialized once for all sockets."""
        return json.dumps({"title": self.title, "html": self.html})[1:-1]


@dataclass(frozen=True)
class LiveFrame:
    content: RenderedPage
    now_ms: int
    evaluated_ms: int
    cost: RenderCost
    is_new: bool  # False if the content is a reused rendering

    def as_text(self, pace_ms: int, already_sent: RenderedPage | None = None) -> str:
        """Return the frame as JSON. If the browser already has the content, include only the times."""
        times = json.dumps({"now_ms": self.now_ms, "evaluated_ms": self.evaluated_ms, "pace_ms": pace_ms})
        return times if already_sent is self.content else f"{times[:-1]}, {self.content.json_members}}}"


def render_frames(
    topics: Iterable[PageTopic],
    fleet: Presenter | None = None,
    previous: Mapping[PageTopic, RenderedPage] | None = None,
) -> dict[PageTopic, LiveFrame]:
    fleet, frames = fleet or Presenter(timezone.now()), {}
    evaluated_ms = to_ms(fleet.evaluated_at) if fleet.evaluated_at else 0
    for topic in topics:
        stopwatch, last_content = Stopwatch(), previous.get(topic) if previous else None
        try:
            content = _content(topic, fleet, last_content)
        except Exception:
            logger.exception("Rendering %r failed; its browsers will say that they are stale", topic.page)
            continue
        frames[topic] = LiveFrame(
            content, to_ms(timezone.now()), evaluated_ms, stopwatch.read(), content is not last_content
        )
    return frames


def _content(topic: PageTopic, fleet: Presenter, previous: RenderedPage | None) -> RenderedPage:
    live_page, arguments = topic.route
    version = live_page.version(fleet, **arguments) if live_page.version else object()
    if previous and previous.version == version and abs(fleet.now - previous.rendered_at) < MAX_REUSE:
        return previous
    try:
        title, html = live_page.render(
            fleet, dict(parse_qsl(urlsplit(topic.page).query)), arguments, dict(topic.permissions)
        )
    except Http404:
        title, html = "Not found", render_to_string("parts/not_found.html")
    return RenderedPage(title, html, version, fleet.now)
