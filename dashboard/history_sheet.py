"""Any history as a CSV file. Its subject is in the query string, since a name may itself end in `.csv`."""

from django.http import HttpRequest, HttpResponse
from ninja import Query, Router

import alerts.api
import endpoints.api
from core.errors import InputError
from core.history.choice import Choice, history_csv
from core.history.query import Range
from core.names import Line
from fleet.api import history_of_fleet, node_history

router = Router(tags=["history"])


@router.get("/history.csv", url_name="history-csv")
def history_as_csv(
    request: HttpRequest,
    query: Query[Range],
    choice: Query[Choice],
    node: Line | None = None,
    endpoint: Line | None = None,
    incident: int | None = None,
    fleet: bool = False,
) -> HttpResponse:
    """Of one node, endpoint or incident, or of the fleet."""
    match node, endpoint, incident, fleet:
        case str(name), None, None, False:
            return history_csv("node-history", node_history(request, name, query, choice))
        case None, str(name), None, False:
            return history_csv("endpoint-history", endpoints.api.endpoint_history(request, name, query, choice))
        case None, None, int(number), False:
            return history_csv(f"incident-{number}", alerts.api.get_history(request, number, query, choice))
        case None, None, None, True:
            return history_csv("fleet-history", history_of_fleet(request, query, choice))
    raise InputError("give one of node, endpoint and incident, or fleet=true")
