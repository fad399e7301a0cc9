"""A running gpulse with agents and a webhook, and the count of what went in against what came out."""

import contextlib
import sys
import time
from collections import Counter
from itertools import pairwise

import httpx
import pytest
import redis

from gpulse.common.sizes import MIB
from gpulse.protocol.envelope import REPORT_QUEUE
from tests.faults.agents import Agent
from tests.support.installation import Installation
from tests.support.scripted_server import ScriptedServer
from tests.support.services import PostgresServer, free_port, wait_for

GPULSE = [sys.executable, "-P", "-m", "gpulse"]
# With no `pending`, a node that seems silent for one evaluation is already an incident.
FLEET = """
alerts: {{pending: 0s, group_wait: 0s, stable_after: 1h}}
receivers: [{{name: ops, webhook: "{url}/hook"}}]
"""
# A history has 720 buckets, and none may hold two reports. Those from before the server's start are ten seconds apart.
_SLICE_SECONDS = 120
_DATING_SECONDS = 10
HAS_FAILED = pytest.StashKey[bool]()


def _of_the_fleet(incidents):
    """On a slow machine, a fault that a test makes may last long enough for gpulse to report its own outage."""
    return [incident for incident in incidents if incident["rule"] != "evaluation-stopped"]


class Stack(Installation):
    def __init__(self, folder, command=GPULSE):
        super().__init__(folder, command)
        self.env["GPULSE_SECRET_KEY"] = "k" * 50
        self.hook = self.enter_context(ScriptedServer({"/hook": ""}))
        (folder / "fleet.yaml").write_text(FLEET.format(url=self.hook.url))
        self.agents, self.broken_cards, self.silent_nodes, self.roles = [], [], [], {}
        self.stuck_endpoints = []
        self.began_at = time.time()
        self._client = self.enter_context(httpx.Client(trust_env=False, timeout=30))

    def open_embedded(self):
        self.roles["up"] = self.serve("up", "--no-agent", "--config", "fleet.yaml")
        self._agent_token = self.token("agent")

    def open_on_postgres(self):
        """One process, as embedded, but with a database that lets its threads write at once."""
        self.postgres = self.enter_context(PostgresServer())
        self.env["GPULSE_DATABASE_URL"] = self.postgres.url
        self.open_embedded()

    def open_distributed(self, *roles):
        """Start `web 1` and these roles, which by default are beat, two workers and a second web process."""
        self.use_redis_and_postgres()
        self.queue = self.enter_context(redis.Redis.from_url(self.redis.url))
        # Agents are handed no broker, so that each one's transport is the test's choice.
        self._broker_url = self.env.pop("GPULSE_AGENT_BROKER_URL")
        assert self.call("apply", "fleet.yaml").returncode == 0
        self.second_port = free_port()
        self.second_url = f"http://127.0.0.1:{self.second_port}"
        self.revive(*roles or ("beat", "worker 1", "worker 2", "web 2"))
        self.roles["web 1"] = self.serve("web")
        self._agent_token = self.token("agent")

    def request(self, method, path, url=None, **options):
        return self._client.request(method, (url or self.url) + path, headers=self.headers, **options)

    @property
    def headers(self):
        return {"Authorization": f"Bearer {self._token}"}

    def add_agent(self, name, transport="http", url=None, folder=None, **options):
        """It is not started."""
        broker = self._broker_url if transport == "celery" else None
        agent = Agent(name, folder or self.folder / name, url or self.url, self._agent_token, broker, **options)
        self.agents.append(agent)
        self.callback(agent.stop)
        return agent

    def remove_agent(self, agent):
        agent.stop()
        self.agents.remove(agent)
        response = self.request("DELETE", f"/api/v1/nodes/{agent.name}")
        assert response.status_code in (204, 404), response.text

    def kill(self, *roles):
        for role in roles:
            self.roles[role].kill()
        for role in roles:
            self.roles[role].wait()

    def revive(self, *roles):
        for role in roles:
            port = self.second_port if role == "web 2" else self.port
            flags = {"up": ["--no-agent", "--port", port], "web": ["--port", port]}
            command = role.split()[0]
            self.roles[role] = self.start(command, *flags.get(command, []))

    def break_a_card(self, agent):
        self.broken_cards.append(agent.break_a_card())

    def let_reports_pile_up(self, count=3):
        enough = {agent: len(agent.made) + count for agent in self.agents}
        wait_for(lambda: all(len(agent.made) >= least for agent, least in enough.items()), "more reports")

    def outlast_the_silence(self):
        """Until every node has been unheard for longer than would open an incident, were gpulse listening."""
        until = time.time() + 3.5 * max(agent.interval for agent in self.agents) + 1
        wait_for(lambda: all(max(agent.made.values()) > until for agent in self.agents), "the outage to last")

    def waiting(self):
        return self.queue.llen(REPORT_QUEUE)

    def listening_workers(self):
        return sum(int(client["psub"]) for client in self.queue.client_list())

    def stored(self, agent):
        """(serial, Unix time) of each point in the node's history."""
        first = min(agent.made.values())
        edges = [max(first, self.began_at) - _DATING_SECONDS]
        edges[:0] = [first - _DATING_SECONDS] if first < self.began_at else []
        while edges[-1] < time.time():
            edges.append(edges[-1] + _SLICE_SECONDS)
        points = []
        for start, end in pairwise(edges):
            span = {"start": round(start, 3), "end": round(end - 0.001, 3), "metric": "host_memory_available_bytes"}
            answer = self.request("GET", f"/api/v1/history/nodes/{agent.name}", params=span).raise_for_status()
            for line in answer.json()["lines"]:
                pairs = zip(line["values"], line["times_ms"], strict=True)
                points += [(value / MIB, at_ms / 1000) for value, at_ms in pairs if value is not None]
        return points

    def notifications(self):
        return _of_the_fleet(incident for request in list(self.hook.requests) for incident in request.body["incidents"])

    def discrepancies(self, made):
        """`made` is the serials of each agent that must be stored by now."""
        found = []
        for agent, serials in made.items():
            points = self.stored(agent)
            stored = Counter(serial for serial, _ in points)
            misdated = [serial for serial, at in points if abs(agent.made.get(serial, at) - at) > _DATING_SECONDS]
            for kind, wrong in {
                "lost": serials - stored.keys(),
                "stored twice": [serial for serial, count in stored.items() if count > 1],
                "never sent": stored.keys() - set(agent.made),
                "misdated": misdated,
            }.items():
                found += [f"{agent.name}: {kind}: {sorted(wrong)}"] if wrong else []
        wanted = Counter(
            [("xid", card) for card in self.broken_cards]
            + [("node-silent", node) for node in self.silent_nodes]
            + [("stuck-queue", endpoint) for endpoint in self.stuck_endpoints]
        )
        firing = [
            notification for notification in self.notifications() if notification["notification_kind"] != "resolved"
        ]
        for kind, listed in {
            "incidents": _of_the_fleet(self.items("incidents?limit=1000")),
            "notifications": firing,
        }.items():
            counted = Counter(
                (incident["rule"], incident["gpu"] or incident["node"] or incident["endpoint"]) for incident in listed
            )
            found += [f"{kind} missing: {list(wanted - counted)}"] if wanted - counted else []
            found += [f"{kind} too many: {list((counted - wanted).elements())}"] if counted - wanted else []
        return found

    def settle(self, timeout=90):
        """Every report made so far is stored once, and each broken card is one incident and one notification."""
        self.let_reports_pile_up(1)
        made, deadline = {agent: set(agent.made) for agent in self.agents}, time.monotonic() + timeout
        evaluated_after = time.time()
        while found := self._unsettled(made, evaluated_after):
            assert time.monotonic() < deadline, found
            time.sleep(0.5)
        assert [error for agent in self.agents for error in agent.fatal_errors] == []
        assert "Traceback" not in self.output

    def _unsettled(self, made, evaluated_after):
        if any(len(agent.spool) > 10 for agent in made):
            return ["spools are being emptied"]
        try:
            return ["not evaluated"] if self.evaluated_at() < evaluated_after else self.discrepancies(made)
        except httpx.HTTPError as error:
            return [repr(error)]

    def metric(self, name):
        lines = self.request("GET", "/metrics").raise_for_status().text.splitlines()
        return next((float(line.split()[-1]) for line in lines if line.startswith(f"gpulse_{name} ")), 0)

    def evaluated_at(self):
        return self.metric("last_evaluation_timestamp_seconds")


class StackKeeper(contextlib.ExitStack):
    """Shares one stack between a module's tests, since it is slow to start, and replaces it after a test fails.

    `start` is given an ExitStack for whatever it opens, and returns the running stack.
    """

    def __init__(self, start):
        super().__init__()
        self._start, self._stack = start, None

    @contextlib.contextmanager
    def lend(self, request):
        """For a fixture, whose own set-up and teardown go inside. pytest raises no test's failure in a fixture."""
        try:
            self._stack = self._stack or self._start(self)
            yield self._stack
        except BaseException:
            self._discard()
            raise
        if request.node.stash.get(HAS_FAILED, False):
            self._discard()

    def _discard(self):
        self._stack = None
        self.close()
