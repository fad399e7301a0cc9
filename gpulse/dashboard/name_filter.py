"""Filters a long list by name and paginates it, for parts/name_filter.html and parts/pagination.html."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from django.core.paginator import Paginator
from django.http import HttpRequest

PAGE_SIZE = 50
T = TypeVar("T")


def filtered_page(request: HttpRequest, items: Iterable[T], name_of: Callable[[T], str]) -> dict[str, object]:
    """Return the template context for one page of the items whose name contains the query's `name`."""
    wanted = request.GET.get("name", "").strip().casefold()
    matching = [item for item in items if wanted in name_of(item).casefold()]
    return {"page": Paginator(matching, PAGE_SIZE).get_page(request.GET.get("page")), "query": request.GET}
