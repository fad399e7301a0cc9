"""The job that reads the history which `memory-growth` has asked for, since rules make no queries."""

from datetime import timedelta

from fleet.history import MIB
from fleet.models import Node
from gpulse.alerts.models import RuleState
from gpulse.alerts.rule_kinds import MEMORY_GROWTH
from gpulse.alerts.rules.memory_growth.backlog import (
    REQUEST_PREFIX,
    RESPONSES,
    GpuMemoryHistory,
    HistoryRequest,
)
from gpulse.alerts.rules.memory_growth.trend import SAMPLE_SECONDS
from gpulse.core.db import bulk
from gpulse.core.timeseries.query import SeriesReader

EVERY_SECONDS = 10
_MAX_NODES = 4  # in a run
_MAX_HISTORY = timedelta(hours=12)


def read_memory_history() -> None:
    """Store a response to each new request, and delete the responses whose requests are gone."""
    rows = RuleState.objects.filter(rule=MEMORY_GROWTH, subject__startswith=REQUEST_PREFIX).order_by("pk")
    requests = {row.subject: HistoryRequest.model_validate_json(row.value_json) for row in rows}
    responses = RuleState.objects.filter(rule=RESPONSES)
    answered = {row.subject: GpuMemoryHistory.model_validate_json(row.value_json).at for row in responses}
    if finished := answered.keys() - requests.keys():
        responses.filter(bulk.AnyOf("subject", finished)).delete()
    waiting = [subject for subject, request in requests.items() if answered.get(subject) != request.at]
    for subject in waiting[:_MAX_NODES]:
        if node := Node.objects.filter(pk=subject.removeprefix(REQUEST_PREFIX)).first():
            text = _read(node, requests[subject]).model_dump_json()
            bulk.upsert(
                [RuleState(rule=RESPONSES, subject=subject, value_json=text)], ["rule", "subject"], "value_json"
            )


def _read(node: Node, request: HistoryRequest) -> GpuMemoryHistory:
    """Return one reading of each GPU for each minute, which is as often as the rule samples."""
    end = node.to_server_time(request.at)
    columns = {uuid: f"{uuid} memory_used_bytes" for uuid in request.gpu_uuids}
    reader = SeriesReader(node.series, end - _MAX_HISTORY, end, node.interval, only=set(columns.values()))
    history = GpuMemoryHistory(at=request.at)
    for uuid, column in columns.items():
        line = reader.line(column, metric="", subject="", scale=MIB)
        times = (round(request.at - end.timestamp() + ms / 1000) for ms in line.times_ms)
        pairs = zip(times, line.values, strict=True)
        by_minute = {at // SAMPLE_SECONDS: (at, round(used)) for at, used in pairs if used is not None}
        history.used_bytes[uuid] = list(by_minute.values())
    return history
