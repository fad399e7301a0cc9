"""Deletes on a real PostgreSQL, each against a writer that is halfway through its transaction."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.faults.stack import FLEET, Stack, StackKeeper
from tests.support.services import free_port, wait_for

# gpulse's own jobs may wait for the writer too, with other statements than these.
_BLOCKED = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query ~ '^DELETE|FOR UPDATE'"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def keeper(tmp_path_factory):
    def start(keeper):
        stack = keeper.enter_context(Stack(tmp_path_factory.mktemp("deletes")))
        stack.open_on_postgres()
        return stack

    with StackKeeper(start) as keeper:
        yield keeper


@pytest.fixture
def stack(keeper, request):
    with keeper.lend(request) as stack:
        yield stack


def race(stack, delete, first, then):
    """Run `delete` between the two halves of another transaction. Return what it returned, once both have committed."""
    with ThreadPoolExecutor(1) as pool, psycopg.connect(stack.postgres.url) as writer:
        assert writer.execute(first).rowcount
        deleting = pool.submit(delete)
        with psycopg.connect(stack.postgres.url, autocommit=True) as observer:
            wait_for(lambda: deleting.done() or observer.execute(_BLOCKED).fetchone(), "the delete to wait", 90)
        assert writer.execute(then).rowcount
        writer.commit()
        return deleting.result()


def add_endpoint(stack):
    name = f"chat-{next(_numbers)}"
    spec = {"name": name, "url": f"http://127.0.0.1:{free_port()}"}
    stack.request("POST", "/api/v1/endpoints", json=spec).raise_for_status()
    return name, f"(SELECT id FROM endpoints_endpoint WHERE name = '{name}')"


@pytest.mark.parametrize(
    "then",
    [
        "UPDATE fleet_gpu SET name = 'renamed' WHERE node_id = {node}",
        "INSERT INTO fleet_event (node_id, event_id, kind, at, details_json, launch_id)"
        " VALUES ({node}, 'e', 'x', '2000-1-1', '', '')",
    ],
)
def test_a_node_is_removed_while_its_report_is_being_stored(stack, then):
    agent = stack.add_agent(f"node-{next(_numbers)}").start()
    stack.wait_for_item("nodes", name=agent.name, live=True)
    agent.stop()
    node = f"(SELECT id FROM fleet_node WHERE name = '{agent.name}')"
    response = race(
        stack,
        lambda: stack.request("DELETE", f"/api/v1/nodes/{agent.name}"),
        f"SELECT 1 FROM fleet_node WHERE id = {node} FOR UPDATE",
        then.format(node=node),
    )
    assert response.status_code == 204
    assert agent.name not in [node["name"] for node in stack.items("nodes")]


@pytest.mark.parametrize(
    ("first", "then"),
    [
        pytest.param(
            "SELECT 1 FROM endpoints_endpoint WHERE id = {endpoint} FOR UPDATE",
            "UPDATE endpoints_replica SET hold = 'it is starting' WHERE endpoint_id = {endpoint}",
            id="a platform's reading",
        ),
        pytest.param(
            "UPDATE endpoints_endpoint SET traits = '{{}}' WHERE id = {endpoint}",
            "INSERT INTO endpoints_change (endpoint_id, at, kind, summary) VALUES ({endpoint}, now(), 'restart', '')",
            id="a restart that the rules note",
        ),
        pytest.param(
            "SELECT 1 FROM endpoints_replica WHERE endpoint_id = {endpoint} FOR NO KEY UPDATE",
            "SELECT 1 FROM endpoints_endpoint WHERE id = {endpoint} FOR KEY SHARE",
            id="a probe's result, whose foreign key is checked at commit",
        ),
    ],
)
def test_an_endpoint_is_removed_while_something_is_written_about_it(stack, first, then):
    name, endpoint = add_endpoint(stack)
    statements = (sql.format(endpoint=endpoint) for sql in (first, then))
    response = race(stack, lambda: stack.request("DELETE", f"/api/v1/endpoints/{name}"), *statements)
    assert response.status_code == 204
    assert name not in [endpoint["name"] for endpoint in stack.items("endpoints")]


def test_probes_are_claimed_without_waiting_for_a_lock_on_their_endpoint(stack):
    """Whoever holds that lock may lock the replicas next, so waiting for it could deadlock."""
    _, endpoint = add_endpoint(stack)
    of_endpoint = f"WHERE endpoint_id = {endpoint}"
    claimed = f"SELECT 1 FROM endpoints_replica {of_endpoint} AND check_due_at > '2001-1-1'"
    with psycopg.connect(stack.postgres.url) as holder, psycopg.connect(stack.postgres.url, autocommit=True) as other:
        holder.execute(f"SELECT 1 FROM endpoints_endpoint WHERE id = {endpoint} FOR UPDATE")
        other.execute(
            f"UPDATE endpoints_replica SET check_due_at = '2000-1-1', generation_due_at = now() {of_endpoint}"
        )
        wait_for(lambda: other.execute(claimed).fetchone(), "the health check to be claimed", 20)


def test_a_fleet_file_changes_and_prunes_endpoints_while_their_probes_are_recorded(stack):
    (kept, earlier), (changed, later), _ = (add_endpoint(stack) for _ in range(3))
    endpoints = [{"name": name, "url": f"http://127.0.0.1:{free_port()}"} for name in (changed, kept)]
    (stack.folder / "pruned.yaml").write_text(f"{FLEET.format(url=stack.hook.url)}endpoints: {json.dumps(endpoints)}")
    result = race(
        stack,
        lambda: stack.call("apply", "--prune", "pruned.yaml"),
        f"SELECT 1 FROM endpoints_replica WHERE endpoint_id = {earlier} FOR NO KEY UPDATE",
        f"UPDATE endpoints_replica SET hold = '' WHERE endpoint_id = {later}",
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert {endpoint["name"] for endpoint in stack.items("endpoints")} == {kept, changed}


@pytest.mark.parametrize("rounds", [4, pytest.param(60, marks=pytest.mark.real)])
def test_nodes_and_endpoints_come_and_go_under_load(stack, rounds):
    def come_and_go(_):
        agent = stack.add_agent(f"node-{next(_numbers)}", every_seconds=0.1).start()
        name, _ = add_endpoint(stack)
        stack.wait_for_item("nodes", name=agent.name, live=True)
        agent.break_a_card()
        paths = [f"nodes/{agent.name}/missing-gpus", f"nodes/{agent.name}", f"endpoints/{name}"]
        statuses = [stack.request("DELETE", f"/api/v1/{path}").status_code for path in paths]
        agent.stop()
        return statuses

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(come_and_go, range(rounds))) == [[200, 204, 204]] * rounds
    assert "Traceback" not in stack.output
