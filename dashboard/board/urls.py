from django.urls import path

from dashboard.board import search
from dashboard.board.incidents import INCIDENTS
from dashboard.board.lists import ENDPOINTS, NODES
from dashboard.board.overview import OVERVIEW
from dashboard.screens import show

urlpatterns = [
    path("", show, {"screen": OVERVIEW}, name="overview"),
    path("endpoints", show, {"screen": ENDPOINTS}, name="endpoints"),
    path("nodes", show, {"screen": NODES}, name="nodes"),
    path("incidents", show, {"screen": INCIDENTS}, name="incidents"),
    path("search", search.page, name="search"),
]
