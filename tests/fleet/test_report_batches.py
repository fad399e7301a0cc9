import asyncio
import threading

import httpx
import pytest
from django.db import OperationalError, connections

from fleet import history
from fleet.api import agent_routes, report_batches
from fleet.api.report_batches import ReportBatcher
from fleet.ingest import availability
from fleet.ingest.availability import HttpIngestHeartbeat
from gpulse.core.models import Sample
from gpulse.protocol.envelope import KEY_CHECK, REPORT_PATH, Envelope, ReceiptRequest
from gpulse.server.request_handler import RequestHandler
from tests.support.rig import Rig


@pytest.fixture
def nodes(transactional_db):
    rig = Rig()
    return [rig.node(name) for name in ("a", "b", "c")]


@pytest.fixture
def post_together(nodes):
    """Post the bodies while the batcher's thread is busy, and return the responses."""
    batcher = ReportBatcher(RequestHandler())

    async def post(bodies):
        is_free = threading.Event()
        batcher._thread.submit(is_free.wait, 60)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(batcher), base_url="http://server") as client:
            responses = asyncio.gather(*(client.post(REPORT_PATH, content=body) for body in bodies))
            while len(batcher._waiting) < len(bodies):
                await asyncio.sleep(0)
            is_free.set()
            return await responses

    yield lambda *bodies: asyncio.run(post(bodies))
    batcher._thread.submit(connections.close_all).result()


def report_of(node):
    return node.seal(node.report()).model_dump_json()


def test_requests_that_wait_together_share_a_transaction_and_each_gets_its_own_response(
    nodes, post_together, monkeypatch
):
    sizes, ingest = [], agent_routes.ingest
    monkeypatch.setattr(agent_routes, "ingest", lambda batch, *rest: sizes.append(len(batch)) or ingest(batch, *rest))
    a, b, c = nodes
    responses = post_together(
        report_of(a),
        Envelope.seal(a.name, "another key", a.report().model_dump_json()).model_dump_json(),
        "not JSON",
        Envelope.seal(b.name, b.key, KEY_CHECK).model_dump_json(),
        Envelope.seal(b.name, b.key, ReceiptRequest(receipt_for=[]).model_dump_json()).model_dump_json(),
        report_of(c),
    )
    assert [response.status_code for response in responses] == [200, 401, 400, 200, 200, 200]
    assert (responses[3].json(), responses[4].json()["stored"]) == ({"detail": "the key is accepted"}, [])
    assert (sizes, set(Sample.objects.values_list("series", flat=True))) == ([4], {a.row.series, c.row.series})


def test_a_report_that_cannot_be_stored_is_refused_alone(nodes, post_together, monkeypatch):
    def fail_for_b(node, report, at, sample_of=history.sample_of):
        if node.name == "b":
            raise OverflowError
        return sample_of(node, report, at)

    monkeypatch.setattr(history, "sample_of", fail_for_b)
    assert [response.status_code for response in post_together(*map(report_of, nodes))] == [200, 400, 200]
    assert Sample.objects.count() == 2


@pytest.mark.parametrize(("failures", "statuses"), [(1, [200, 200]), (3, [503, 503])])
def test_after_an_outage_each_report_is_tried_again_and_acknowledged_only_if_stored(
    nodes, post_together, monkeypatch, failures, statuses
):
    errors, ingest = [OperationalError()] * failures, agent_routes.ingest

    def fail_at_first(*arguments):
        if errors:
            raise errors.pop()
        return ingest(*arguments)

    monkeypatch.setattr(agent_routes, "ingest", fail_at_first)
    monkeypatch.setattr(HttpIngestHeartbeat, "note_failure", lambda *_: None)
    assert [response.status_code for response in post_together(*map(report_of, nodes[:2]))] == statuses
    assert Sample.objects.count() == statuses.count(200)


def test_ingest_does_not_count_as_up_while_a_batch_is_stalled(nodes, post_together, monkeypatch):
    beats, ingest, heartbeat = [], agent_routes.ingest, HttpIngestHeartbeat()
    monkeypatch.setattr(report_batches, "http_ingest", heartbeat)
    monkeypatch.setattr(availability, "_STALLED_SECONDS", 0)
    monkeypatch.setattr(availability.heartbeats, "beat", lambda *_: beats.append("beat"))
    monkeypatch.setattr(agent_routes, "ingest", lambda *arguments: heartbeat.beat() or ingest(*arguments))
    assert (post_together(report_of(nodes[0]))[0].status_code, beats) == (200, [])
    heartbeat.beat()
    assert beats == ["beat"]


def test_a_client_that_disconnects_in_mid_body_stores_nothing_and_gets_no_response(nodes):
    messages = [{"type": "http.request", "body": report_of(nodes[0]).encode(), "more_body": True}]

    async def receive():
        return messages.pop() if messages else {"type": "http.disconnect"}

    scope = {"path": REPORT_PATH, "method": "POST", "query_string": b""}
    asyncio.run(ReportBatcher(RequestHandler())(scope, receive, pytest.fail))
    assert not Sample.objects.exists()
