"""Signed reports from one node, through ingest, the rules, history and the pages. None may break any of them.

The input is a JSON list with the edits to each of a few reports that have every field.
"""

import contextlib
import html
import json
import logging
import random
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any
from unittest import mock

from django.db import transaction
from django.test import Client
from django.utils import timezone

from fleet.ingest.reports import ingest
from fleet.models import Transport
from gpulse.alerts.evaluation.evaluate import evaluate
from gpulse.alerts.incidents.charts import copy_charts
from gpulse.alerts.models import Incident
from gpulse.alerts.receivers.service import save_receiver
from gpulse.alerts.receivers.spec import ReceiverSpec
from gpulse.capacity.cost.gpu_time import record_holdings
from gpulse.core.auth.principals import create_token
from gpulse.core.models import Role
from gpulse.core.timeseries import store
from gpulse.protocol.envelope import Envelope
from probes.relayed import record_relayed_probes
from tests.support.rig import FakeNode, Rig
from tests.upgrades.reports import full_report
from tools.fuzz.report_edits import Edits, edited, more_edits

_START = datetime(2026, 1, 1, 0, 9, 30, tzinfo=UTC)
_STEP = timedelta(seconds=10)
_MAX_REPORTS = 3
_PAGES = ["/", "/nodes", "/nodes/gpu-1", "/endpoints/chat", "/supply", "/restart-check", "/compatibility", "/metrics"]
_ROUTES = ["nodes/gpu-1", "history/nodes/gpu-1", "history/endpoints/chat", "gpus.csv", "events", "ledgers", "cost"]
_ROUTES += ["endpoints/chat", "incidents", "discoveries", "compatibility", "orphans", "demand"]


def seeds() -> list[bytes]:
    sick = {"gpus/1/status": "lost", "gpus/0/remap_failed": True, "probed/0/check/health": "failing"}
    crashed = {"engines": [], "events/2/id": "exit-2", "events/2/engine/id": "launch-2", "events/2/engine/port": 8000}
    crashed |= {"events/2/cards/0/processes/0/engine_id": "launch-2", "probed/0/check/health": "unreachable"}
    return [json.dumps(series).encode() for series in ([{}, sick], [{}, crashed])]


def mutate(data: bytes, choices: random.Random) -> bytes:
    series = _series(data) or [{}, {}]
    for number in range(len(series)):
        # What a rule must see twice has to stay in the next report.
        if number and choices.random() < 0.4:
            series[number] = series[number - 1]
        elif choices.random() < 0.8:
            series[number] = more_edits(_report("gpu-1", number), series[number], choices)
    return json.dumps(series).encode()


def check(data: bytes) -> None:
    if not (series := _series(data)):
        return
    rig = Rig()
    rig.now = _START
    with mock.patch.object(timezone, "now", lambda: rig.now), _raising_what_is_logged(), transaction.atomic():
        node, neighbour = rig.node("gpu-1"), rig.node("gpu-2")
        rig.configure(pending="0s", group_wait="0s")
        rig.endpoint()
        save_receiver(ReceiverSpec(name="ops", webhook="http://hooks.invalid/"))
        for number, edits in enumerate(series):
            rig.now = _START + number * _STEP
            _send(node, neighbour, number, edits)
            record_relayed_probes(rig.now)
            evaluate(rig.now)
            record_holdings()
        copy_charts(rig.now)
        store.pack(rig.now + timedelta(minutes=20))
        _read_pages()
        transaction.set_rollback(True)


def _series(data: bytes) -> list[Edits]:
    with contextlib.suppress(ValueError, RecursionError):
        series = json.loads(data)
        if isinstance(series, list) and all(isinstance(edits, dict) for edits in series):
            return series[:_MAX_REPORTS]
    return []


def _report(node: str, number: int) -> dict[str, Any]:
    """Build an edited report. It includes the envelope's `sent_at`, so that edits reach that too."""
    at = (_START + number * _STEP).timestamp()
    return dict(full_report(node, at, number, _START.timestamp()).model_dump(), sent_at=at)


def _send(node: FakeNode, neighbour: FakeNode, number: int, edits: Edits) -> None:
    now, report = node.rig.now, edited(_report(node.name, number), edits)
    is_a_time = isinstance(report["sent_at"], int | float) and 0 <= report["sent_at"] <= 2**33
    envelope = Envelope.seal(
        node.name, node.key, json.dumps(report), report["sent_at"] if is_a_time else now.timestamp()
    )
    refusals = ingest([envelope, neighbour.seal(neighbour.report(sequence=number + 1))], Transport.HTTP, now)
    assert len(refusals) <= 1 and neighbour.row.sequence == number + 1, "it cost another node its report"


def _read_pages() -> None:
    client = Client(headers={"Authorization": f"Bearer {create_token('fuzz', Role.VIEWER)}"})
    incidents = [f"/incidents/{pk}" for pk in Incident.objects.values_list("pk", flat=True)[:10]]
    ledgers = re.findall(r'href="(/ledger\?[^"]+)"', client.get("/nodes/gpu-1").text)[:1]
    for path in (*_PAGES, *incidents, *map(html.unescape, ledgers), *(f"/api/v1/{route}" for route in _ROUTES)):
        answer = client.get(path)
        assert answer.status_code == 200, f"{path} answered {answer.status_code}"
        if "json" in answer["Content-Type"]:
            json.dumps(answer.json(), allow_nan=False)
        else:
            answer.getvalue()


@contextlib.contextmanager
def _raising_what_is_logged() -> Iterator[None]:
    """Turn logged errors into failures. The server logs a failing rule and continues, but no rule should fail."""
    records: list[logging.LogRecord] = []
    handler = logging.Handler(logging.ERROR)
    with mock.patch.object(handler, "emit", records.append), mock.patch.object(logging.root, "handlers", [handler]):
        yield
    for record in records:
        raise (record.exc_info and record.exc_info[1]) or AssertionError(record.getMessage())
