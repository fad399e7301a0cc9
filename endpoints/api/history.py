"""The API route for an endpoint's history: its replicas' readings, its users' requests and its GPUs."""

from django.http import HttpRequest
from django.utils import timezone
from ninja import Query, Router
from pydantic import Field

from endpoints.api.endpoints import view_by_name
from endpoints.gpu_history import GPU_METRICS, gpu_lines
from endpoints.history import history_of
from endpoints.latency.chart_lines import ServedCharts
from gpulse.core.timeseries.query import HistoryMark, LabelledHistory, TimeRange
from gpulse.core.timeseries.selection import LineFilter, history_route
from gpulse.core.timeseries.store import to_ms
from gpulse.protocol.latency import Latency

router = Router(tags=["endpoints"])
_MAX_MARKS = 50


class EndpointHistory(LabelledHistory):
    latency: Latency = Field(description="Of users' requests in the whole span")


@history_route(router, "/history/endpoints/{path:name}", "endpoint-history")
def endpoint_history(
    request: HttpRequest, name: str, query: Query[TimeRange], choice: Query[LineFilter]
) -> EndpointHistory:
    endpoint, (start, end) = view_by_name(name), query.span(timezone.now())
    history, served = history_of(endpoint.row, start, end), ServedCharts(endpoint, start, end)
    history.lines += served.lines()
    if not choice.metric or not set(choice.metric).isdisjoint(GPU_METRICS):
        history.lines += gpu_lines(endpoint.gpus, start, end)
    changes = endpoint.row.changes.filter(at__range=(start, end))[:_MAX_MARKS]
    history.marks = [HistoryMark(at_ms=to_ms(change.at), kind=change.kind, text=change.summary) for change in changes]
    return EndpointHistory.model_construct(
        **dict(choice.of(history)), latency=served.latency(), labels=endpoint.replica_labels
    )
