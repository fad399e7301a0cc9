"""What gpulse's own slowness or absence must not be taken for. These run on the rig's clock."""

import logging
import sqlite3
from datetime import timedelta

import pytest
from django.db import OperationalError

from fleet.ingest.availability import QUEUE_UNAVAILABLE, ingest_heartbeat_for
from fleet.ingest.reports import heartbeat_name, ingest
from fleet.models import Transport
from gpulse.common.log_filters import OncePerMinuteFilter
from gpulse.core import heartbeats
from gpulse.core.db.outages import summarize_outage
from gpulse.core.models import Heartbeat
from gpulse.protocol.report import Host
from tests.support.rig import gpu

HTTP, CELERY = heartbeat_name(Transport.HTTP), heartbeat_name(Transport.CELERY)


def send_late(rig, node, late_seconds, **options):
    rig.now += timedelta(seconds=10)
    sent_at = rig.now.timestamp() - late_seconds
    assert not ingest([node.seal(node.report(taken_at=sent_at), sent_at)], Transport.HTTP, rig.now, **options)
    return node.row.clock_error.total_seconds()


def test_reports_that_the_server_kept_waiting_are_not_a_slow_clock_but_a_steady_lag_is(rig):
    node = rig.node()
    assert [send_late(rig, node, seconds) for seconds in (12, 8, 3, 0)] == [0, 0, 0, 0]
    assert [send_late(rig, node, 8) for _ in range(2)] == [0, pytest.approx(-8, abs=0.01)]
    assert send_late(rig, node, 0) == 0


@pytest.mark.parametrize(("late_seconds", "error"), [(50, 0), (7200, -7200), (-7200, 7200)])
def test_behind_a_backlog_only_what_the_wait_cannot_explain_is_the_clocks_fault(rig, late_seconds, error):
    node = rig.node()
    errors = [send_late(rig, node, late_seconds, queued_seconds=60) for _ in range(3)]
    assert errors == [pytest.approx(error, abs=0.01)] * 3


def test_a_spooled_report_from_before_the_clock_was_set_back_does_not_become_current(rig):
    node = rig.node()
    node.send(node.report(run_id="after"))
    node.send(node.report(run_id="before", taken_at=rig.now.timestamp() + 7200))
    assert node.row.run_id == "after"


@pytest.mark.parametrize(("uptime_seconds", "is_refused"), [(8, False), (600, True)])
def test_a_node_that_rebooted_is_not_its_own_twin(rig, uptime_seconds, is_refused):
    node = rig.node(boot_id="first")
    node.gpus = [gpu()]
    node.send()
    rig.now += timedelta(seconds=20)
    report = node.report(run_id="other", host=Host(boot_id="second", uptime_seconds=uptime_seconds))
    refusals = ingest([node.seal(report)], Transport.HTTP, rig.now)
    assert [refusal.reason for refusal in refusals] == ["copied-key"] * is_refused


def test_a_short_pause_restarts_the_time_against_silent_nodes_only_if_it_was_a_failure(rig):
    def since_after(seconds):
        rig.now += timedelta(seconds=seconds)
        heartbeats.beat("part", rig.now)
        return rig.now - heartbeats.read_all()["part"].since

    assert [since_after(0), since_after(8)] == [timedelta(0), timedelta(seconds=8)]
    heartbeats.record_interruption("part")
    assert [since_after(8), since_after(8)] == [timedelta(0), timedelta(seconds=8)]


def test_a_node_last_heard_by_http_may_be_waiting_in_the_queue(rig, settings):
    node, start = rig.node(), rig.now
    node.send()
    heartbeats = {
        HTTP: Heartbeat(since=start, at=start + timedelta(minutes=5)),
        CELERY: Heartbeat(since=start, at=start),
    }
    assert node.row.missed_its_reports(ingest_heartbeat_for(node.row, heartbeats))
    settings.REDIS_URL = "redis://127.0.0.1:1"
    assert not node.row.missed_its_reports(ingest_heartbeat_for(node.row, heartbeats))


def test_a_new_node_is_not_silent_while_the_queue_has_never_been_emptied(rig, settings):
    settings.REDIS_URL, node = "redis://127.0.0.1:1", rig.node().row
    running = Heartbeat(since=rig.now, at=rig.now + timedelta(minutes=5))
    assert not node.missed_its_reports(ingest_heartbeat_for(node, {HTTP: running}))
    assert node.missed_its_reports(ingest_heartbeat_for(node, {HTTP: running, CELERY: running}))


@pytest.mark.parametrize(("web_seconds", "is_silent"), [(300, True), (20, False)])
def test_while_redis_is_down_a_node_on_celery_is_judged_by_the_time_that_http_was_up(
    rig, settings, web_seconds, is_silent
):
    settings.REDIS_URL, node, start = "redis://127.0.0.1:1", rig.node(), rig.now
    assert not ingest([node.seal(node.report())], Transport.CELERY, start)
    heartbeats = {
        HTTP: Heartbeat(since=start, at=start + timedelta(seconds=web_seconds)),
        CELERY: Heartbeat(since=start, at=start),
        QUEUE_UNAVAILABLE: Heartbeat(since=start, at=start + timedelta(minutes=5)),
    }
    assert node.row.missed_its_reports(ingest_heartbeat_for(node.row, heartbeats)) == is_silent


def test_an_outage_is_one_line_a_minute_and_a_bug_keeps_its_traceback():
    def said(code):
        brief, error = OncePerMinuteFilter(summarize_outage), OperationalError("no room")
        error.__cause__ = sqlite3.OperationalError()
        error.__cause__.sqlite_errorcode = code
        fields = {"msg": "Storing failed", "exc_info": (OperationalError, error, None)}
        records = [logging.makeLogRecord(fields | {"created": second}) for second in range(90)]
        return [logging.Formatter().format(record) for record in records if brief.filter(record)]

    assert said(sqlite3.SQLITE_FULL) == ["Storing failed: the database's disk is full or failing (no room)"] * 2
    assert [len(text.splitlines()) > 1 for text in said(sqlite3.SQLITE_ERROR)] == [True] * 90
