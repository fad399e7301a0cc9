import base64
import json
import tracemalloc
import zlib

import pytest
import redis
from celery import Celery
from django.db import OperationalError

from fleet import history
from fleet.ingest import queue
from fleet.ingest.queue import BATCH_SIZE, ReportQueue
from fleet.ingest.reports import REFUSED_COUNTERS
from gpulse.agent.delivery.celery_transport import CeleryTransport
from gpulse.core import heartbeats
from gpulse.core.models import Sample
from gpulse.protocol.envelope import MAX_COMPRESSED_BYTES, REPORT_QUEUE, REPORT_TASK, Envelope
from gpulse.protocol.report_size import report_json
from tests.support.services import redis_server


@pytest.fixture
def url(cleanup):
    return cleanup(redis_server())


@pytest.fixture
def broker(url, cleanup):
    return cleanup(redis.Redis.from_url(url))


@pytest.fixture
def push(url, rig):
    transport, node = CeleryTransport(url), rig.node()
    yield lambda: transport.send(node.seal(node.report()))
    transport.close()


def test_a_backlog_is_taken_in_batches_and_in_order(url, broker, push, rig):
    for _ in range(BATCH_SIZE + 5):
        push()
    ReportQueue(url).take_reports()
    assert (Sample.objects.count(), broker.llen(REPORT_QUEUE)) == (BATCH_SIZE + 5, 0)
    assert rig.nodes[0].row.sequence == BATCH_SIZE + 4


def test_whatever_else_is_on_the_queue_is_counted_and_dropped_and_never_run(url, broker, push):
    junk = [b"\xff", "null", "[" * 100_000, json.dumps({"headers": {"task": "gpulse.report"}, "body": 7})]
    broker.lpush(REPORT_QUEUE, *junk, " " * 5 * 2**20)
    with Celery(broker=url, set_as_current=False, fixups=[]) as app:
        app.send_task("gpulse.pack_history", queue=REPORT_QUEUE)
    push()
    ReportQueue(url).take_reports()
    assert heartbeats.read_counters(REFUSED_COUNTERS) == {"malformed": 5, "oversized": 1}
    assert (Sample.objects.count(), broker.llen(REPORT_QUEUE)) == (1, 0)


def test_a_report_too_large_to_be_compressed_is_sent_plain_and_stored(url, broker, rig):
    node, transport = rig.node(), CeleryTransport(url)
    for padding in (0, MAX_COMPRESSED_BYTES - 20_000, MAX_COMPRESSED_BYTES):
        transport.send(
            Envelope.seal(node.name, node.key, report_json(node.report()) + " " * padding, rig.now.timestamp())
        )
    transport.close()
    messages = reversed(broker.lrange(REPORT_QUEUE, 0, -1))
    assert ["compression" in json.loads(message)["headers"] for message in messages] == [True, True, False]
    ReportQueue(url).take_reports()
    assert Sample.objects.count() == 3


def test_a_small_message_that_would_unpack_to_much_is_refused_unread():
    body = base64.b64encode(zlib.compress(b" " * 100_000_000)).decode()
    message = json.dumps({"headers": {"task": REPORT_TASK, "compression": "application/x-gzip"}, "body": body})
    tracemalloc.start()
    refusal, peak = queue.unwrap(message), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (refusal.reason, str(MAX_COMPRESSED_BYTES) in refusal.detail) == ("oversized", True)
    assert peak < 2_000_000


def test_a_report_stays_queued_until_it_is_committed(url, broker, push, monkeypatch):
    def fail(*arguments, **options):
        raise OperationalError

    push()
    with monkeypatch.context() as patch, pytest.raises(OperationalError):
        patch.setattr(queue, "ingest", fail)
        ReportQueue(url).take_reports()
    assert (broker.llen(REPORT_QUEUE), heartbeats.last_beat("ingest:celery")) == (1, None)
    ReportQueue(url).take_reports()
    assert Sample.objects.count() == 1


def test_a_report_that_cannot_be_stored_is_dropped_alone(url, broker, push, monkeypatch):
    def fail_at_the_third(node, report, at, sample_of=history.sample_of):
        if report.sequence == 2:
            raise OverflowError
        return sample_of(node, report, at)

    for _ in range(7):
        push()
    monkeypatch.setattr(history, "sample_of", fail_at_the_third)
    ReportQueue(url).take_reports()
    assert sorted(Sample.objects.values_list("sequence", flat=True)) == [0, 1, 3, 4, 5, 6]
    assert (broker.llen(REPORT_QUEUE), heartbeats.read_counters(REFUSED_COUNTERS)) == (0, {"malformed": 1})


def test_a_worker_that_was_overtaken_removes_nothing_that_it_did_not_store(url, broker, push, monkeypatch):
    def be_overtaken(*arguments, **options):
        monkeypatch.undo()
        ReportQueue(url).take_reports()
        push()
        queue.ingest(*arguments, **options)

    push()
    monkeypatch.setattr(queue, "ingest", be_overtaken)
    ReportQueue(url).take_reports()
    assert (Sample.objects.count(), broker.llen(REPORT_QUEUE)) == (1, 1)


def test_a_batch_is_bounded_in_bytes_too(url, broker, push, monkeypatch):
    sizes, real = [], queue.ingest
    monkeypatch.setattr(
        queue, "ingest", lambda batch, *rest, **more: sizes.append(len(batch)) or real(batch, *rest, **more)
    )
    broker.lpush(REPORT_QUEUE, *[" " * 3 * 2**20] * 7)
    push()
    ReportQueue(url).take_reports()
    assert (sizes, Sample.objects.count()) == ([3, 3, 2], 1)
