"""Claiming and recording for many replicas at once."""

import threading
from collections import Counter, defaultdict
from datetime import timedelta
from itertools import pairwise

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from endpoints.models import Replica
from endpoints.snapshot_loader import load_snapshot
from endpoints.spec import EndpointSpec
from fleet.models import Node
from gpulse.clients.generation_probe import Generation, ProbeOutcome
from gpulse.core.models import Sample
from probes import exporter_scrapes, platforms, record, schedule
from probes.child.messages import MAX_DELAY, Finished, Sent
from probes.pacing import ON_TICKS
from probes.tasks import dispatch_probes, record_polls
from tests.support.endpoints import save_endpoint
from tests.support.rig import FakeServer

SECOND = timedelta(seconds=1)
ANSWER = Generation(outcome=ProbeOutcome.ANSWERED, ttft_ms=50)


def add_replicas(count, name="chat", **settings):
    """Returns the time at which all are due. Nothing is sent to them."""
    save_endpoint(EndpointSpec(name=name, replicas=[f"{name}-{n}.invalid" for n in range(count)], **settings))
    schedule.make_all_due(now := timezone.now())
    return now


def checked(job):
    return job, Finished(FakeServer().check(), job.claimed_at, job.claimed_at)


def generated(job):
    return job, Finished(ANSWER, job.claimed_at, job.claimed_at)


def count_statements(function):
    """SQLite's `executemany` counts as one."""
    with CaptureQueriesContext(connection) as queries:
        function()
    return len(queries)


def test_a_round_of_probes_takes_as_many_statements_for_forty_as_for_two(db):
    def probe_all():
        checks = schedule.claim_checks(now)
        record.write([checked(job) for job in checks])
        generations = schedule.claim_generations(now)
        record.write([note for job in generations for note in ((job, Sent()), generated(job))])
        assert len(checks) == len(generations) == Replica.objects.count()

    now = add_replicas(2)
    few = count_statements(probe_all)
    for number in range(19):
        now = add_replicas(2, f"more-{number}")
    assert count_statements(probe_all) == few


def test_claiming_forty_exporters_takes_as_many_statements_as_two(db):
    def claim(count):
        now = timezone.now()
        fields = {"exporter_url": "http://gpu.invalid", "scrape_due_at": now, "enrolled_at": now}
        Node.objects.bulk_create(Node(name=f"gpu-{count}-{n}", **fields) for n in range(count))
        with CaptureQueriesContext(connection) as queries:
            assert len(exporter_scrapes.claim_scrapes(now)) == count
        return len(queries)

    claim(1)  # makes the heartbeat's row
    assert claim(2) == claim(40)


def test_a_tick_with_nothing_to_probe_is_one_read_however_much_later_it_comes(db, monkeypatch):
    add_replicas(3, probe="off")
    dispatch_probes()
    later = timezone.now() + timedelta(days=1)
    monkeypatch.setattr(timezone, "now", lambda: later)
    assert (count_statements(dispatch_probes), count_statements(record_polls)) == (1, 0)


def test_probes_that_fall_due_together_are_spread_and_keep_their_interval_however_the_ticks_come(db):
    first, starts = add_replicas(30, probe_interval="15s"), defaultdict(list)
    for tick in range(1, 24):
        now = first + tick * SECOND + tick % 5 * SECOND / 10
        for claim, note in ((schedule.claim_checks, checked), (schedule.claim_generations, generated)):
            jobs = claim(now, ON_TICKS)
            record.write([note(job) for job in jobs])
            for job in jobs:
                assert now <= job.claimed_at <= now + ON_TICKS.ahead
                starts[note, job.replica_id].append(job.claimed_at)
    for kind, seconds in ((checked, 10), (generated, 15)):
        own = [times for (note, _), times in starts.items() if note is kind]
        assert len(own) == 30 and min(map(len, own)) >= 2
        assert {later - earlier for times in own for earlier, later in pairwise(times)} == {seconds * SECOND}
        assert len({times[0] for times in own}) == 30


def test_a_crowd_too_large_for_the_usual_gap_is_spread_over_one_interval(db):
    now = add_replicas(100, interval="1s") + SECOND
    starts = [job.claimed_at for job in schedule.claim_checks(now, ON_TICKS)]
    assert starts == [now + n * SECOND / 100 for n in range(100)]


def test_two_workers_never_share_a_probe(transactional_db):
    now, claimed, together = add_replicas(30), [], threading.Barrier(2)

    def work():
        for minute in range(8):
            together.wait(30)
            claimed.extend((minute, job.replica_id) for job in schedule.claim_checks(now + 60 * minute * SECOND))
        connection.close()

    workers = [threading.Thread(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert Counter(Counter(claimed).values()) == {1: 8 * 30}


def test_probes_lost_with_their_worker_are_claimed_again_and_its_late_results_are_dropped(db):
    now = add_replicas(3)
    record.write([checked(job) for job in schedule.claim_checks(now)])
    lost = schedule.claim_generations(now)
    assert schedule.claim_generations(now + 10 * SECOND) == []
    later = lost[0].lease_until
    record.write([checked(job) for job in schedule.claim_checks(later)])
    again = schedule.claim_generations(later)
    record.write([generated(job) for job in (*lost, *again)])
    assert [[probe.at for probe in row.observation.probes] for row in Replica.objects.all()] == [[later]] * 3


def test_a_result_that_cannot_be_recorded_costs_no_other(db, caplog):
    bad, *good = schedule.claim_checks(add_replicas(3))
    spoilt = checked(bad)
    spoilt[1].result.detail = "\ud800"
    record.write([spoilt, *map(checked, good)])
    assert [bool(row.observation.checked_at) for row in Replica.objects.all()] == [False, True, True]
    assert Sample.objects.count() == 2 and "cannot be recorded" in caplog.text


def test_a_write_that_is_rolled_back_changes_nothing_that_readers_share(db):
    now = add_replicas(1)
    [shared], [job] = load_snapshot(now).replicas, schedule.claim_checks(now)
    before = shared.observation.model_dump()
    with pytest.raises(RuntimeError), transaction.atomic():
        record.write([checked(job)])
        raise RuntimeError
    assert shared.observation.model_dump() == load_snapshot(now).replicas[0].observation.model_dump() == before


def test_no_poll_is_planned_later_than_the_probe_process_will_wait(db, monkeypatch):
    monkeypatch.setattr(platforms, "_GAP", timedelta(seconds=4))
    for number in range(3):
        save_endpoint(EndpointSpec(name=f"ray-{number}", ray_serve={"dashboard_url": "http://ray:8265"}))
    now = timezone.now()
    assert max(job.call().start_at for job in platforms.claim_readings(now)) <= now + MAX_DELAY
