"""The connection pool, against a real PostgreSQL."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import OperationalError
from django.db.utils import ConnectionHandler

from gpulse.core.db import pool, query_deadlines
from gpulse.core.db.postgresql import base
from tests.support.services import PostgresServer, wait_for
from tests.support.tcp_proxy import TcpProxy


@pytest.fixture(scope="module")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def proxy(postgres, cleanup):
    return cleanup(TcpProxy(postgres.port))


@pytest.fixture
def connections(proxy, monkeypatch, django_db_blocker):
    address = {"HOST": "127.0.0.1", "PORT": proxy.port, "NAME": "postgres", "USER": "gpulse"}
    handler = ConnectionHandler(
        {"default": {"ENGINE": "gpulse.core.db.postgresql", "CONN_HEALTH_CHECKS": True, **address}}
    )
    monkeypatch.setattr(pool, "connections", handler)
    monkeypatch.setattr(base.DatabaseWrapper, "_connection_pools", {})
    with django_db_blocker.unblock():
        yield handler
        handler.close_all()
        base.DatabaseWrapper.close_pool()


def ask(connections, sql="SELECT pg_backend_pid()"):
    with connections["default"].cursor() as cursor:
        return cursor.execute(sql).fetchone()[0]


def request(connections):
    with pool.pooled_connection():
        return ask(connections)


def wait_for_reuse(connections):
    seen = []
    wait_for(lambda: seen.append(request(connections)) or len(set(seen)) < len(seen), "a connection to be used again")


def test_a_request_says_that_postgresql_is_down_and_the_first_one_after_succeeds(connections, postgres):
    wait_for_reuse(connections)
    postgres.stop(signal.SIGINT)
    with pytest.raises(OperationalError, match="connection failed"):
        request(connections)
    postgres.start()
    assert request(connections)
    wait_for_reuse(connections)


def test_a_request_does_not_use_a_pooled_connection_that_has_gone_silent(connections, proxy, monkeypatch):
    monkeypatch.setattr(query_deadlines, "MAX_SILENCE_SECONDS", 0.3)
    wait_for_reuse(connections)
    proxy.silence_open_connections()
    assert request(connections)


def test_more_requests_than_the_pool_holds_run_at_once_and_their_extra_connections_are_closed(connections):
    size = base._POOL_OPTIONS["max_size"]
    everyone = threading.Barrier(size + 3, timeout=30)

    def slow_request(_):
        with pool.pooled_connection():
            return ask(connections), everyone.wait()

    with ThreadPoolExecutor(everyone.parties) as threads:
        assert len({pid for pid, _ in threads.map(slow_request, range(everyone.parties))}) == everyone.parties
    others = "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"
    wait_for(lambda: ask(connections, others) <= size, "the extra connections to close")


def test_closing_a_jobs_connection_frees_its_locks(connections):
    wait_for_reuse(connections)
    ask(connections, "SELECT pg_advisory_lock(1)")
    connections["default"].close()
    locks = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"
    wait_for(lambda: ask(connections, locks) == 0, "the lock to be freed")
