"""Splits the Capacity pages' tables into pages. A page may have two tables, so each names its query parameter."""

from dataclasses import dataclass

from django.core.paginator import Page, Paginator
from django.http import HttpRequest

PAGE_SIZE = 50
SHORT_PAGE_SIZE = 20  # for a table that has another table or a form below it


@dataclass(frozen=True)
class TablePage:
    """Which rows of a table are shown, and the links to the others. See capacity/pagination.html."""

    page: "Page[int]"
    previous_url: str
    next_url: str

    @property
    def rows(self) -> slice:
        return slice(max(0, self.page.start_index() - 1), self.page.end_index())


def table_page(request: HttpRequest, count: int, parameter: str = "page", size: int = PAGE_SIZE) -> TablePage:
    """Return the requested page of a table of `count` rows. The links scroll to the element whose id is `parameter`."""
    page = Paginator(range(count), size).get_page(request.GET.get(parameter))

    def url(number: int) -> str:
        query = request.GET.copy()
        query[parameter] = str(number)
        return f"?{query.urlencode()}#{parameter}"

    return TablePage(page, url(page.number - 1), url(page.number + 1))
