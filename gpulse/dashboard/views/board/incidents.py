"""The list of incidents, open and resolved."""

from typing import Literal

from gpulse.alerts.api.incidents import IncidentFilter
from gpulse.alerts.matchers import has_labels
from gpulse.common.names import Line
from gpulse.dashboard.folding import LISTED, fold_page
from gpulse.dashboard.live import basis
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.views.board.choices import Labelled, choose
from gpulse.dashboard.views.live_pages import Context, Query, Screen


class IncidentChoices(Labelled):
    state: Literal["open", "resolved"] | None = None
    rule: Line | None = None
    endpoint: Line | None = None
    node: Line | None = None
    min_severity: Literal["info", "warning", "critical"] | None = None


def _incidents(fleet: Presenter, query: Query) -> Context:
    chosen = choose(IncidentChoices, query)
    wanted, labels = IncidentFilter(**chosen.wanted.model_dump(exclude={"label"})), chosen.wanted.labels
    rows = wanted.incidents().only(*LISTED)
    if labels:
        # SQLite cannot look inside JSON as PostgreSQL can, and there are far fewer sets of labels than incidents.
        sets = rows.order_by().values_list("labels", flat=True).distinct()
        rows = rows.filter(labels__in=[one for one in sets if has_labels(one, labels)])
    page, folds = fold_page(rows, query.get("page"))
    return {**chosen.context, "title": "Incidents", "page": page, "incidents": folds, "subject": wanted.subject}


INCIDENTS = Screen("screens/incidents.html", _incidents, basis.of_incident_list)
