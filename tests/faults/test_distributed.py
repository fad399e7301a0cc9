"""Two web processes, two workers, beat, Redis and PostgreSQL. Each test breaks something, and leaves it running."""

import contextlib
import itertools
import shutil
import signal
import sys

import psutil
import psycopg
import pytest

from gpulse.agent.delivery.uplink import BUSY_QUEUE_LENGTH
from gpulse.core.db.locks import advisory_key
from gpulse.server.limits import MAX_CONCURRENT_REQUESTS
from tests.faults.agents import FIRST_SERIAL
from tests.faults.stack import HAS_FAILED, Stack, StackKeeper
from tests.faults.watcher import Watcher
from tests.support.services import port_is_open, wait_for

WORKERS = ("worker 1", "worker 2")
HOUR = 3600
HANGS_IN_EVALUATION = """
import runpy, threading
from gpulse.server.startup import load_django
load_django()
from gpulse.core import heartbeats
beat = heartbeats.beat
heartbeats.beat = lambda name, now: threading.Event().wait() if name == heartbeats.EVALUATION else beat(name, now)
runpy.run_module("gpulse", run_name="__main__")
"""
_numbers = itertools.count()


@pytest.fixture(scope="module")
def keeper(tmp_path_factory):
    def start(keeper):
        stack = keeper.enter_context(Stack(tmp_path_factory.mktemp("distributed")))
        stack.open_distributed()
        keeper.callback(stack.kill, *stack.roles)
        return stack

    with StackKeeper(start) as keeper:
        yield keeper


@pytest.fixture
def stack(keeper, request):
    """With three new nodes: one on Celery, and one on each web process."""
    with keeper.lend(request) as stack:
        wait_for(lambda: port_is_open(stack.second_port) and stack.listening_workers() == 2, "every role", 90)
        for options in ({"transport": "celery"}, {}, {"url": stack.second_url}):
            stack.add_agent(new_name(), **options).start()
        stack.settle()
        yield stack
        if not request.node.stash.get(HAS_FAILED, False):
            for agent in list(stack.agents):
                stack.remove_agent(agent)


def new_name():
    return f"node-{next(_numbers)}"


@contextlib.contextmanager
def frozen(stack, *roles):
    for role in roles:
        stack.roles[role].send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for role in roles:
            stack.roles[role].send_signal(signal.SIGCONT)


def leader(stack):
    """Return the worker whose connection holds the leader's lock."""

    def find():
        holder = "SELECT client_port FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE objid = %s"
        ports = {port for (port,) in database.execute(holder, [advisory_key("leader")])}
        for worker in (worker for worker in WORKERS if stack.roles[worker].poll() is None):
            if ports & {socket.laddr.port for socket in psutil.Process(stack.roles[worker].pid).net_connections()}:
                return worker
        return None

    with psycopg.connect(stack.postgres.url, autocommit=True) as database:
        return wait_for(find, "a leader", 90)


def node_of(stack, agent):
    return stack.wait_for_item("nodes", name=agent.name)


def test_two_workers_and_two_webs_share_the_load(stack):
    with Watcher(stack) as first, Watcher(stack, url=stack.second_url) as second:
        for agent in stack.agents:
            stack.break_a_card(agent)
        summaries = [f"{agent.name} GPU 0 reported Xid 48" for agent in stack.agents]
        for watcher in (first, second):
            watcher.wait_for(lambda message: all(summary in message.get("html", "") for summary in summaries))
    stack.settle()
    assert [node_of(stack, agent)["transport"] for agent in stack.agents] == ["celery", "http", "http"]


def test_the_standby_takes_over_when_the_leader_is_killed(stack):
    killed = leader(stack)
    stack.kill(killed)
    stack.break_a_card(stack.agents[0])
    stack.settle()
    assert leader(stack) != killed
    stack.revive(killed)


def test_the_standby_takes_over_when_the_leader_freezes_in_mid_evaluation(stack, cleanup):
    stopped, database = leader(stack), cleanup(psycopg.connect(stack.postgres.url))
    database.execute("LOCK TABLE alerts_incident")
    is_evaluation_blocked = "SELECT 1 FROM pg_locks WHERE objid = %s AND cardinality(pg_blocking_pids(pid)) > 0"
    wait_for(lambda: database.execute(is_evaluation_blocked, [advisory_key("evaluation")]).fetchone(), "a pass")
    with frozen(stack, stopped):
        database.rollback()
        stack.break_a_card(stack.agents[1])
        stack.settle(timeout=45)  # an idle session would lose the evaluation's lock by itself only after 60 s
        assert leader(stack) != stopped
    stack.break_a_card(stack.agents[2])
    stack.settle()


@pytest.mark.real
def test_the_standby_takes_over_when_the_leaders_evaluation_hangs(stack):
    stack.kill(*WORKERS)
    command, stack.command = stack.command, [sys.executable, "-P", "-c", HANGS_IN_EVALUATION]
    stack.revive("worker 1")
    stack.command = command
    assert leader(stack) == "worker 1"
    stack.revive("worker 2")
    stack.break_a_card(stack.agents[1])
    stack.settle(timeout=45)
    assert leader(stack) == "worker 2"
    stack.kill("worker 1")
    stack.revive("worker 1")


def test_paging_goes_on_while_beat_is_dead(stack):
    stack.kill("beat")
    stack.break_a_card(stack.agents[0])
    stack.settle()
    stack.revive("beat")


@pytest.mark.real
def test_while_redis_hangs_only_the_node_that_died_is_called_silent(stack):
    gone = stack.add_agent(new_name(), "celery").start()
    stack.settle()
    stack.redis.process.send_signal(signal.SIGSTOP)
    try:
        gone.stop()
        stack.agents.remove(gone)
        stack.silent_nodes.append(gone.name)
        stack.break_a_card(stack.agents[0])
        stack.settle()
    finally:
        stack.redis.process.send_signal(signal.SIGCONT)
    stack.outlast_the_silence()
    stack.settle()
    stack.agents.append(gone)


def test_nodes_are_not_called_silent_when_the_web_is_killed_but_one_that_stopped_is(stack):
    gone = stack.agents.pop()
    stack.kill("web 1", "web 2")
    gone.stop()
    stack.break_a_card(stack.agents[1])
    stack.outlast_the_silence()
    assert gone.name not in [notification["node"] for notification in stack.notifications()]
    stack.revive("web 1")
    stack.silent_nodes.append(gone.name)
    stack.settle()
    stack.revive("web 2")
    stack.agents.append(gone)


def test_a_flush_of_redis_costs_no_report(stack):
    by_celery = stack.agents[0]
    with frozen(stack, *WORKERS):
        stack.break_a_card(by_celery)
        wait_for(lambda: stack.waiting() > 5, "a backlog")
        stack.queue.flushall()
    stack.settle()

    # The count does notice a loss.
    assert stack.discrepancies({by_celery: {-1}}) == [f"{by_celery.name}: lost: [-1]"]


@pytest.mark.parametrize("appendonly", ["no", pytest.param("yes", marks=pytest.mark.real)])
def test_a_restart_of_redis_costs_no_report(stack, appendonly):
    by_celery = stack.agents[0]
    stack.queue.config_set("appendonly", appendonly, "appendfsync", "always")
    stack.redis.settings += ["--appendonly", appendonly]
    rewriting = ("aof_rewrite_in_progress", "aof_rewrite_scheduled")
    wait_for(lambda: not any(map(stack.queue.info().get, rewriting)), "Redis's first file")
    with Watcher(stack) as first, Watcher(stack, url=stack.second_url) as second:
        with frozen(stack, *WORKERS):
            wait_for(lambda: stack.waiting() > 3, "a backlog")
            stack.queue.client_pause(60_000, all=False)
            stack.redis.stop(signal.SIGKILL)
        stack.break_a_card(by_celery)
        first.hears_of("Redis is not responding")
        stack.wait_for_item("nodes", name=by_celery.name, transport="http")
        stack.redis.start()
        stack.settle()
        first.is_live_again()
        second.is_live_again()


def test_a_full_redis_is_emptied_and_costs_nothing(stack):
    by_celery = stack.agents[0]
    try:
        with frozen(stack, *WORKERS):
            wait_for(lambda: stack.waiting() > 3, "a backlog")
            stack.queue.config_set("maxmemory", 1)
        stack.break_a_card(by_celery)
        with Watcher(stack) as watcher:
            watcher.hears_of("Redis is full")
        stack.settle()
        assert (stack.waiting(), node_of(stack, by_celery)["transport"]) == (0, "http")
    finally:
        stack.queue.config_set("maxmemory", 0)


@pytest.mark.parametrize("how", [signal.SIGQUIT, pytest.param(signal.SIGINT, marks=pytest.mark.real)])
def test_postgresql_crashes_or_is_restarted(stack, how):
    with Watcher(stack) as watcher:
        stack.postgres.stop(how)
        stack.break_a_card(stack.agents[0])
        stack.break_a_card(stack.agents[1])
        watcher.hears_of("The database is not responding")
        answer = stack.request("GET", "/api/v1/nodes")
        stack.outlast_the_silence()
        stack.postgres.start()
        stack.settle()
        watcher.is_live_again()
    assert answer.status_code == 503
    assert answer.json() == {"detail": "gpulse cannot do this now: the database is not responding"}


@pytest.mark.parametrize(("on_celery", "on_http"), [(4, 1), pytest.param(36, 4, marks=pytest.mark.real)])
@pytest.mark.timeout(900)
def test_after_an_hour_away_every_agent_replays_at_once(stack, on_celery, on_http):
    transports = ["celery"] * on_celery + ["http"] * on_http
    returning = [stack.add_agent(new_name(), transport, every_seconds=len(transports) / 10) for transport in transports]
    for agent in returning:
        for ago in range(HOUR, 0, -10):
            agent.spool.add(agent.take(stack.began_at - 20 - ago))
    stack.kill(*WORKERS)
    with Watcher(stack) as watcher:
        for agent in returning:
            agent.start()
        stack.break_a_card(returning[0])
        watcher.hears_of("gpulse is behind")
        # Fresh reports never wait behind the whole of a replay.
        wait_for(lambda: stack.waiting() > BUSY_QUEUE_LENGTH, "the replay to fill the queue")
        stack.let_reports_pile_up()
        assert all(len(agent.spool) for agent in returning[:on_celery])
        stack.revive(*WORKERS)
        wait_for(lambda: not any(len(agent.spool) for agent in returning), "the spools to empty", 600)
        stack.settle()
        watcher.is_live_again()
    assert all(len(stack.stored(agent)) > HOUR / 10 for agent in returning)


def test_a_clock_that_is_hours_wrong_or_is_set_right_misdates_nothing(stack):
    skewed = {stack.add_agent(new_name(), transport): hours for transport in ("celery", "http") for hours in (-5, 3)}
    for agent, hours in skewed.items():
        agent.clock_error = hours * HOUR
        agent.start()
        stack.break_a_card(agent)
    stack.settle()
    for agent, hours in skewed.items():
        assert node_of(stack, agent)["clock_error_seconds"] == pytest.approx(hours * HOUR, abs=10)
        agent.stop()
        agent.clock_error = 0
        agent.start(as_a_new_run=hours > 0)
    stack.settle()
    assert all(abs(node_of(stack, agent)["clock_error_seconds"]) < 10 for agent in skewed)


def test_a_second_machine_with_a_nodes_name_or_its_key_changes_nothing(stack):
    rivals = []
    for node, transport, has_key in [(0, "celery", True), (1, "http", True), (2, "http", False)]:
        original, other = stack.agents[node], new_name()
        if has_key:
            shutil.copytree(original.folder, stack.folder / other, ignore=shutil.ignore_patterns("spool"))
        options = {"folder": stack.folder / other, "machine": other, "first_serial": 2 * FIRST_SERIAL}
        rivals.append(stack.add_agent(original.name, transport, **options).start())
    del stack.agents[3:]
    try:
        wait_for(lambda: len(rivals[1].spool) > 3 and len(rivals[2].spool) > 3, "the rivals to keep their reports")
        stack.settle()
    finally:
        for rival in rivals:
            rival.stop()
    cards = {agent.machine.gpu(index, 0).uuid for agent in stack.agents for index in range(8)}
    assert {gpu["uuid"] for gpu in stack.items("gpus")} == cards
    said = " ".join(stack.request("GET", "/api/v1/status").json()["own_troubles"])
    assert [f"two machines report as {agent.name}:" in said for agent in stack.agents] == [True, True, False]
    assert "asked for this name" in stack.request("GET", f"/nodes/{stack.agents[2].name}").text
    assert "a copy of its key" in stack.request("GET", f"/nodes/{stack.agents[1].name}").text


@pytest.mark.real
def test_nodes_whose_reports_a_busy_web_turns_away_are_not_called_silent(stack, cleanup):
    crowd = [stack.add_agent(new_name()).start() for _ in range(MAX_CONCURRENT_REQUESTS + 4)]
    crowd.append(stack.add_agent(new_name(), url=stack.second_url).start())
    stack.settle()
    database = cleanup(psycopg.connect(stack.postgres.url))
    with Watcher(stack) as watcher:
        # The first web process runs out of slots. The second is only stalled, and turns nobody away. Rules go on.
        database.execute("SELECT 1 FROM fleet_node WHERE name = ANY(%s) FOR UPDATE", [[agent.name for agent in crowd]])
        watcher.hears_of("behind with reports")
        stack.outlast_the_silence()
        database.rollback()
    stack.settle()


@pytest.mark.real
def test_a_worker_starts_on_a_full_redis_and_empties_it(stack):
    stack.kill(*WORKERS)
    stack.break_a_card(stack.agents[0])
    wait_for(lambda: stack.waiting() > 10, "a backlog", 60)
    stack.queue.config_set("maxmemory", 1)
    stack.revive(*WORKERS)
    wait_for(lambda: not stack.waiting(), "the workers to empty it", 90)
    stack.let_reports_pile_up(10)
    stack.queue.config_set("maxmemory", 0)
    stack.settle()
    assert [stack.roles[worker].poll() for worker in WORKERS] == [None, None]
