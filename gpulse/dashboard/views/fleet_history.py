"""The page with the whole fleet's charts."""

from fleet.totals import history_length
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.query_params import RANGES, range_length
from gpulse.dashboard.views.live_pages import Context, LivePage, Query

_RANGES = [name for name in RANGES if name != "15m"]  # 15 minutes would hold one point at most


def _history(fleet: Presenter, query: Query) -> Context:
    chosen = query["range"] if query.get("range") in _RANGES else _default_range(fleet)
    return {"title": "History", "ranges": _RANGES, "range": chosen}


def _default_range(fleet: Presenter) -> str:
    """Return the shortest range that holds all the history. A longer one would merge a new fleet's few points."""
    length = history_length(fleet.now)
    return next((name for name in _RANGES if range_length(name) >= length), _RANGES[-1])


HISTORY = LivePage("live/history.html", _history)
