from datetime import timedelta

import numpy as np
import pytest

from endpoints.history import CHECK_FIELDS, QUEUE_FIELDS, queue_series
from endpoints.history_import.file import parse_history
from endpoints.history_import.store import store_history
from endpoints.models import Endpoint
from gpulse.capacity.load import iter_loads
from gpulse.capacity.models import Run, RunState
from gpulse.core.timeseries import store
from tests.capacity.loads import MONDAY

HALF_HOUR = MONDAY, MONDAY + timedelta(minutes=30)
UNKNOWN = pytest.approx(np.nan, nan_ok=True)


@pytest.fixture
def endpoint(db):
    return Endpoint.objects.create(name="chat", settings={"url": "http://gpu-1:8000"})


def load_of(endpoint, start, end):
    return dict(iter_loads([endpoint], start, end))[endpoint]


def record(series, minutes, **values):
    stored = {name: value / (CHECK_FIELDS | QUEUE_FIELDS)[name] for name, value in values.items()}
    store.add(store.sample(series, MONDAY + timedelta(minutes=minute), stored) for minute in minutes)


def replica(endpoint, **fields):
    key = str(endpoint.replicas.count())
    return endpoint.replicas.create(key=key, check_due_at=MONDAY, generation_due_at=MONDAY, **fields).check_series


def test_replicas_add_up_whether_packed_or_fresh_and_a_gateway_is_not_counted_again(endpoint):
    for fields in ({}, {"retired_at": HALF_HOUR[1]}, {"is_gateway": True}):
        record(replica(endpoint, **fields), [*range(10), *range(20, 30)], up=1, requests_per_second=2)
    store.pack(MONDAY + timedelta(minutes=15))
    load = load_of(endpoint, *HALF_HOUR)
    assert load.requests_per_second.tolist() == [4, UNKNOWN, 4]
    assert load.replicas_up.tolist() == [2, UNKNOWN, 2]


def test_a_replica_that_replaces_another_is_not_a_second(endpoint):
    record(replica(endpoint), np.arange(0, 5, 0.25), up=1, requests_per_second=10)
    record(replica(endpoint), np.arange(5, 10, 0.25), up=1, requests_per_second=10)
    load = load_of(endpoint, *HALF_HOUR)
    assert (load.requests_per_second[0], load.replicas_up[0]) == pytest.approx((10, 1), rel=0.05)


def test_a_replica_that_is_down_adds_nothing_and_one_that_was_not_read_makes_the_sum_unknown(endpoint):
    first, second = replica(endpoint), replica(endpoint)
    record(first, range(30), up=1, requests_per_second=2)
    record(second, range(10), up=1, requests_per_second=2)
    record(second, range(10, 20), up=0)
    record(second, range(20, 30), up=1)
    assert load_of(endpoint, *HALF_HOUR).requests_per_second.tolist() == [4, 2, UNKNOWN]


def test_a_gateway_counts_where_its_replicas_have_no_metrics(endpoint):
    record(replica(endpoint), range(10), up=1)
    assert np.isnan(load_of(endpoint, *HALF_HOUR).requests_per_second).all()
    record(replica(endpoint, is_gateway=True), range(10), up=1, requests_per_second=3)
    assert load_of(endpoint, *HALF_HOUR).requests_per_second[0] == 3


def test_a_serverless_queue_gives_jobs_and_workers(endpoint):
    record(queue_series(endpoint), range(10), running=3, waiting=1, billed_workers=2)
    load = load_of(endpoint, *HALF_HOUR)
    assert (load.running[0], load.waiting[0], load.replicas_up[0]) == pytest.approx((3, 1, 2))


def test_a_benchmark_is_not_demand(endpoint):
    record(replica(endpoint), range(30), up=1, requests_per_second=2)
    began, ended = (MONDAY + timedelta(minutes=minute) for minute in (12, 14))
    times = {"created_at": began, "dated_at": began, "started_at": began, "ended_at": ended}
    Run.objects.create(endpoint=endpoint, state=RunState.FINISHED, **times)
    assert load_of(endpoint, *HALF_HOUR).requests_per_second.tolist() == [2, UNKNOWN, 2]


def test_an_import_fills_only_what_was_not_measured(endpoint):
    record(series := replica(endpoint), range(10), up=1, requests_per_second=2)
    record(series, range(10, 20), up=0)
    past = b"time,requests_per_second,replicas\n2025-03-03T00:30Z,9,0.5\n2025-03-03T01:00Z,7,1"
    store_history(endpoint, parse_history(past), MONDAY + timedelta(hours=1))
    load = load_of(endpoint, MONDAY, MONDAY + timedelta(minutes=70))
    assert load.requests_per_second.tolist() == [2, UNKNOWN, 9, 7, 7, 7, UNKNOWN]


def test_more_endpoints_take_no_more_queries(db, django_assert_num_queries):
    endpoints = [Endpoint.objects.create(name=str(number), settings={}) for number in range(5)]
    for listed_endpoint in endpoints:
        record(replica(listed_endpoint), [0], up=1, requests_per_second=1)
    with django_assert_num_queries(4):
        assert len(list(iter_loads(endpoints, *HALF_HOUR))) == 5


def test_a_replica_that_is_taken_out_leaves_its_load_behind(rig):
    rig.endpoint(url=None, replicas=["a:8000", "b:8000"])
    endpoint = Endpoint.objects.get()
    for endpoint_replica in endpoint.replicas.all():
        record(endpoint_replica.check_series, range(10), up=1, requests_per_second=2)
    rig.endpoint(url=None, replicas=["a:8000"])
    assert (len(rig.view().replicas), rig.view().retired) == (1, [])
    assert load_of(endpoint, *HALF_HOUR).requests_per_second[0] == 4
