from django.urls import path

from gpulse.dashboard.views import search
from gpulse.dashboard.views.board.incidents import INCIDENTS
from gpulse.dashboard.views.lists import ENDPOINTS, NODES
from gpulse.dashboard.views.live_pages import show
from gpulse.dashboard.views.overview import OVERVIEW

urlpatterns = [
    path("", show, {"screen": OVERVIEW}, name="overview"),
    path("endpoints", show, {"screen": ENDPOINTS}, name="endpoints"),
    path("nodes", show, {"screen": NODES}, name="nodes"),
    path("incidents", show, {"screen": INCIDENTS}, name="incidents"),
    path("search", search.page, name="search"),
]
