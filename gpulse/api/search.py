"""The API route that searches the whole fleet."""

from django.http import HttpRequest
from ninja import Query, Router

from gpulse.core.api.pagination import Page, Pagination
from gpulse.dashboard.search import Searchable, SearchHit, SearchQuery

router = Router(tags=["overview"])


@router.get("/search", response=Page[SearchHit])
def search(request: HttpRequest, window: Query[Pagination], wanted: Query[SearchQuery]) -> Page[SearchHit]:
    """Nodes, endpoints, models, GPUs, users, pods, containers, Slurm jobs and processes, the closest first."""
    return window.of(wanted.narrowed(wanted.of_any_kind()), Searchable.as_hit)
