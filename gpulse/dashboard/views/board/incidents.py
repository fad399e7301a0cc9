"""The list of incidents, open and resolved."""

from typing import Literal

from gpulse.alerts.api.incidents import IncidentFilter
from gpulse.alerts.matchers import has_labels
from gpulse.common.names import TextLine
from gpulse.dashboard.incident_groups import LIST_COLUMNS, paginate_groups
from gpulse.dashboard.live import page_versions
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.query_params import LabelParams, parse_params
from gpulse.dashboard.views.live_pages import Context, LivePage, Query


class IncidentListParams(LabelParams):
    state: Literal["open", "resolved"] | None = None
    rule: TextLine | None = None
    endpoint: TextLine | None = None
    node: TextLine | None = None
    min_severity: Literal["info", "warning", "critical"] | None = None


def _incidents(fleet: Presenter, query: Query) -> Context:
    chosen = parse_params(IncidentListParams, query)
    wanted, labels = IncidentFilter(**chosen.wanted.model_dump(exclude={"label"})), chosen.wanted.labels
    rows = wanted.incidents().only(*LIST_COLUMNS)
    if labels:
        # SQLite cannot look inside JSON as PostgreSQL can, and there are far fewer sets of labels than incidents.
        sets = rows.order_by().values_list("labels", flat=True).distinct()
        rows = rows.filter(labels__in=[one for one in sets if has_labels(one, labels)])
    page, folds = paginate_groups(rows, query.get("page"))
    return {**chosen.context, "title": "Incidents", "page": page, "incidents": folds, "subject": wanted.subject}


INCIDENTS = LivePage("screens/incidents.html", _incidents, page_versions.of_incident_list)
