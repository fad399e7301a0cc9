"""Renders the live pages that may have changed, all from one picture of the fleet."""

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

# For what no basis covers, such as uptime. Longer than the usual time between reports, which render a page anyway.
MAX_REUSE = timedelta(seconds=15)


@dataclass(frozen=True)
class PageTopic:
    page: str  # a path and its query string
    allowed: tuple[tuple[str, bool], ...]

    @cached_property
    def route(self) -> tuple[LivePage, dict[str, Any]]:
        """Its screen, and the arguments in its path."""
        arguments = dict(resolve(unquote(urlsplit(self.page).path)).kwargs)
        return arguments.pop("screen"), arguments


def is_live_page(page: str) -> bool:
    try:
        return isinstance(resolve(unquote(urlsplit(page).path)).kwargs.get("screen"), LivePage)
    except (Resolver404, ValueError):
        return False


@dataclass(frozen=True)
class RenderedPage:
    title: str
    html: str
    basis: object
    rendered_at: datetime

    @cached_property
    def members(self) -> str:
        """As a part of a JSON object, written once for every socket."""
        return json.dumps({"title": self.title, "html": self.html})[1:-1]


@dataclass(frozen=True)
class LiveFrame:
    content: RenderedPage
    now_ms: int
    evaluated_ms: int
    cost: RenderCost
    is_new: bool  # whether its content was rendered for it

    @property
    def html(self) -> str:
        return self.content.html

    def as_text(self, pace_ms: int, has: RenderedPage | None = None) -> str:
        """Only the times, for a browser that has its content."""
        times = json.dumps({"now_ms": self.now_ms, "evaluated_ms": self.evaluated_ms, "pace_ms": pace_ms})
        return times if has is self.content else f"{times[:-1]}, {self.content.members}}}"


def render_frames(
    topics: Iterable[PageTopic], fleet: Presenter | None = None, earlier: Mapping[PageTopic, RenderedPage] | None = None
) -> dict[PageTopic, LiveFrame]:
    fleet, frames = fleet or Presenter(timezone.now()), {}
    evaluated_ms = to_ms(fleet.evaluated_at) if fleet.evaluated_at else 0
    for topic in topics:
        stopwatch, before = Stopwatch(), earlier.get(topic) if earlier else None
        try:
            content = _content(topic, fleet, before)
        except Exception:
            logger.exception("Rendering %r failed; its browsers will say that they are stale", topic.page)
            continue
        frames[topic] = LiveFrame(content, to_ms(timezone.now()), evaluated_ms, stopwatch.read(), content is not before)
    return frames


def _content(topic: PageTopic, fleet: Presenter, earlier: RenderedPage | None) -> RenderedPage:
    screen, arguments = topic.route
    basis = screen.basis(fleet, **arguments) if screen.basis else object()
    if earlier and earlier.basis == basis and abs(fleet.now - earlier.rendered_at) < MAX_REUSE:
        return earlier
    try:
        title, html = screen.render(fleet, dict(parse_qsl(urlsplit(topic.page).query)), arguments, dict(topic.allowed))
    except Http404:
        title, html = "Not found", render_to_string("screens/gone.html")
    return RenderedPage(title, html, basis, fleet.now)
