"""The page of search results."""

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from pydantic import BaseModel

from endpoints.snapshot import load_picture
from gpulse.common.names import Line
from gpulse.dashboard.views.board.choices import choose
from gpulse.dashboard.views.board.finding import Kind, Thing, find
from gpulse.dashboard.views.board.lists import PAGE_SIZE

_TITLES = {"gpu": "GPU", "job": "Slurm job"}


class Search(BaseModel):
    q: Line = ""
    kind: Kind | None = None

    def of_any_kind(self) -> list[Thing]:
        return find(load_picture(timezone.now()), self.q) if self.q.strip() else []

    def narrowed(self, things: list[Thing]) -> list[Thing]:
        return [thing for thing in things if self.kind in (None, thing.kind)]


def page(request: HttpRequest) -> HttpResponse:
    chosen = choose(Search, request.GET.dict())
    things = chosen.wanted.of_any_kind()
    shown = Paginator(chosen.wanted.narrowed(things), PAGE_SIZE).get_page(request.GET.get("page"))
    kinds = [thing.kind for thing in things]
    context = {
        **chosen.context,
        "title": "Search",
        "searched": chosen.wanted.q.strip(),
        "page": shown,
        "hits": [(_TITLES.get(thing.kind, thing.kind), thing.as_hit()) for thing in shown],
        "kinds": [(kind, _TITLES.get(kind, kind), kinds.count(kind)) for kind in dict.fromkeys(kinds)],
    }
    return render(request, "board/search.html", context, status=400 if chosen.mistakes else 200)
