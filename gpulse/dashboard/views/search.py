"""The page of search results."""

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from gpulse.dashboard.query_params import parse_params
from gpulse.dashboard.search import SearchQuery
from gpulse.dashboard.views.lists import PAGE_SIZE

_TITLES = {"gpu": "GPU", "job": "Slurm job"}


def page(request: HttpRequest) -> HttpResponse:
    chosen = parse_params(SearchQuery, request.GET.dict())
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
