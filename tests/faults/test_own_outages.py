"""Real processes, with default settings, whose database or Redis fails. Most wait out the minute before a page."""

import signal

import pytest

from tests.faults.disk import small_disk
from tests.faults.stack import GPULSE, Stack
from tests.support.services import wait_for
from tests.support.tcp_proxy import TcpProxy

pytestmark = [pytest.mark.real, pytest.mark.timeout(400)]


def heard(stack):
    pages = [incident for request in list(stack.hook.requests) for incident in request.body["incidents"]]
    return [(page["cause"], page["state"]) for page in pages if page["rule"] == "evaluation-stopped"]


def is_told_once_and_resolved_once(stack, cause, repair):
    wait_for(lambda: heard(stack), "the page", 120)
    repair()
    stack.wait_for_item("incidents", timeout=120, rule="evaluation-stopped", state="resolved")
    assert heard(stack) == [(cause, "open"), (cause, "resolved")]
    assert "Traceback" not in stack.output


def start_agent(stack):
    agent = stack.add_agent("node-0").start()
    stack.settle()
    return agent


@pytest.fixture
def stack(tmp_path, cleanup):
    return cleanup(Stack(tmp_path))


def test_five_processes_page_once_when_postgresql_stops(stack):
    stack.open_distributed()
    start_agent(stack)
    stack.postgres.stop(signal.SIGQUIT)
    is_told_once_and_resolved_once(stack, "database-away", stack.postgres.start)


def test_two_machines_without_redis_page_once_when_no_worker_is_left(stack):
    stack.open_distributed("worker 1")
    stack.start("beat", env={"GPULSE_DATA_DIR": str(stack.folder / "another machine")})
    start_agent(stack)
    stack.redis.stop(signal.SIGKILL)
    stack.kill("worker 1")
    is_told_once_and_resolved_once(stack, "unknown", lambda: stack.revive("worker 1"))


def test_up_starts_and_pages_while_redis_is_down(stack):
    stack.use_redis_and_postgres()
    stack.redis.stop(signal.SIGKILL)
    stack.open_embedded()  # which, given Redis, starts a worker and beat
    stack.break_a_card(start_agent(stack))
    stack.settle()


def test_a_server_that_restarts_without_its_database_pages_and_then_starts(stack):
    stack.open_on_postgres()
    start_agent(stack)
    stack.postgres.stop(signal.SIGQUIT)
    stack.kill("up")
    stack.revive("up")

    def repair():
        stack.postgres.start()
        wait_for(lambda: len(heard(stack)) == 2, "the resolution", 120)

    is_told_once_and_resolved_once(stack, "database-away", repair)
    assert "Waiting to start, because gpulse cannot use the database" in stack.output


def test_an_embedded_server_pages_when_its_disk_is_full(tmp_path, cleanup):
    disk = cleanup(small_disk(tmp_path / "data", 32))
    stack = cleanup(Stack(tmp_path, [*disk.prefix, *GPULSE]))
    stack.open_embedded()
    agent = start_agent(stack)
    disk.fill(stack.roles["up"])
    wait_for(lambda: len(agent.spool) > 1, "reports to be refused", 120)
    is_told_once_and_resolved_once(stack, "disk-full", lambda: disk.empty(stack.roles["up"]))


def test_evaluation_goes_on_after_a_proxy_silences_every_connection(stack, cleanup):
    stack.use_redis_and_postgres()
    proxy = cleanup(TcpProxy(stack.postgres.port))
    stack.env["GPULSE_DATABASE_URL"] = stack.postgres.url.replace(str(stack.postgres.port), str(proxy.port))
    del stack.env["GPULSE_AGENT_BROKER_URL"]
    stack.open_embedded()  # which, given Redis, starts a worker and beat
    agent = start_agent(stack)
    proxy.silence_after = b"pg_try_advisory_lock"  # so that a silent session holds a lock
    wait_for(lambda: proxy.silence_after is None, "a lock to be taken")
    proxy.silence_open_connections()
    stack.break_a_card(agent)
    wait_for(stack.notifications, "the page of the broken GPU", 120)
    assert "the connection to PostgreSQL went silent" in stack.output
    assert "Traceback" not in stack.output
