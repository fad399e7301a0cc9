"""The API route that searches the whole fleet."""

from django.http import HttpRequest
from ninja import Query, Router

from gpulse.core.api.pagination import Page, Pagination
from gpulse.dashboard.search import Searchable, SearchHit, SearchQuery

router = Router(tags=["overview"])


@router.get("/search", response=Page[SearchHit])
def search(request: HttpRequest, pagination: Query[Pagination], query: Query[SearchQuery]) -> Page[SearchHit]:
    """Find nodes, endpoints, models, GPUs, users, pods, containers, Slurm jobs and processes, best match first."""
    return pagination.of(query.filter_by_kind(query.search_all()), Searchable.as_hit)
