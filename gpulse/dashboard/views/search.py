"""The page of search results."""

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from gpulse.dashboard.query_params import parse_params
from gpulse.dashboard.search import SearchQuery
from gpulse.dashboard.views.lists import PAGE_SIZE

_TITLES = {"gpu": "GPU", "job": "Slurm job"}


def page(request: HttpRequest) -> HttpResponse:
    parsed = parse_params(SearchQuery, request.GET.dict())
    results = parsed.params.search_all()
    shown = Paginator(parsed.params.filter_by_kind(results), PAGE_SIZE).get_page(request.GET.get("page"))
    kinds = [result.kind for result in results]
    context = {
        **parsed.context,
        "title": "Search",
        "searched": parsed.params.q.strip(),
        "page": shown,
        "hits": [(_TITLES.get(result.kind, result.kind), result.as_hit()) for result in shown],
        "kinds": [(kind, _TITLES.get(kind, kind), kinds.count(kind)) for kind in dict.fromkeys(kinds)],
    }
    return render(request, "search.html", context, status=400 if parsed.errors else 200)
