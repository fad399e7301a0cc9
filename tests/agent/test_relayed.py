from datetime import timedelta

import pytest

from endpoints.discovery.unwatched import discoveries
from endpoints.models import Replica
from endpoints.snapshot_loader import load_snapshot
from gpulse.core.models import Sample
from gpulse.protocol import report as schema
from gpulse.protocol.relayed import PendingGeneration, ProbedServer, RelayedCheck, RelayedGeneration
from probes.relayed import record_relayed_probes

URL = "http://127.0.0.1:8000"


class ProbingNode:
    """An agent that probes one loopback-bound engine. What this server finds at any address is a closed port."""

    def __init__(self, rig, name="gpu-1", has_process=True):
        self.rig, self.node, self.frozen_at = rig, rig.node(name, boot_id=name), None
        self.node.is_reporting = False
        self.engine = self.node.launch(routes=[schema.Route(host="127.0.0.1", port=8000)]) if has_process else None
        self.health, self.tokens, self.generations = "ok", 0, []

    def run(self, seconds, reports=True):
        for server in self.rig.servers.values():
            server.close_port()
        for second in range(0, seconds, 5):
            if reports and second % 10 == 0:
                self.node.send(self.node.report(probed=[self._probe(self.rig.now.timestamp())]))
            record_relayed_probes(self.rig.now + timedelta(seconds=5))
            self.rig.run(5)

    def _probe(self, now):
        if self.frozen_at is None:
            answer = {"outcome": "answered", "path": "/v1/completions", "ttft_ms": 42}
            self.tokens += 8
            self.generations = [*self.generations[-2:], RelayedGeneration(sent_at=now - 1, at=now, **answer)]
        check = RelayedCheck(
            at=now,
            health=self.health,
            identity={"engine": "vllm", "models": ["org/model"]},
            metrics={"loads": {"0": {"running": 0, "waiting": 0, "generation_tokens": self.tokens}}},
        )
        waiting = self.frozen_at and PendingGeneration(sent_at=self.frozen_at, as_of=now)
        engine_id = self.engine and self.engine.id
        return ProbedServer(url=URL, engine_id=engine_id, check=check, generations=self.generations, waiting=waiting)


@pytest.mark.parametrize(
    ("url", "has_process"), [(URL, True), ("http://localhost:8000", False), ("http://gpu-1:8000", True)]
)
def test_an_endpoint_out_of_reach_is_serving_and_then_stuck_by_its_agents_probes(rig, url, has_process):
    agent = ProbingNode(rig, has_process=has_process)
    rig.endpoint(url=url, node="gpu-1")
    agent.run(20)
    assert (rig.state(), rig.view().latency("ttft_ms")) == ("serving", 42)
    agent.frozen_at = rig.now.timestamp()
    agent.run(90)
    assert rig.state() == "stuck"
    agent.frozen_at = None
    agent.run(10)
    assert rig.state() == "serving"


def test_each_result_enters_history_once(rig):
    agent = ProbingNode(rig)
    rig.endpoint(url=URL, node="gpu-1")
    agent.run(30)
    replica = Replica.objects.get()
    series = (replica.check_series, replica.generation_series)
    assert [Sample.objects.filter(series=name).count() for name in series] == [3, 3]


def test_a_node_speaks_only_for_replicas_that_are_on_it(rig):
    agent = ProbingNode(rig, "gpu-2")
    rig.endpoint(url=URL, node="gpu-1")
    rig.endpoint("unplaced", url=URL)
    agent.run(20)
    assert (rig.state(), rig.state("unplaced")) == ("down", "down")


def test_probe_off_ignores_the_agents_results_and_passive_its_generations(rig):
    agent = ProbingNode(rig)
    rig.endpoint("off", url=URL, node="gpu-1", probe="off")
    rig.endpoint(url=URL, node="gpu-1", probe="passive")
    agent.run(20)
    assert rig.view("off").replicas[0].observation.checked_at is None
    assert (rig.state(), rig.view().replicas[0].observation.probes) == ("serving", [])


def test_when_the_agent_falls_silent_loopback_is_unknown_and_the_rest_is_probed_from_here(rig):
    agent = ProbingNode(rig)
    rig.endpoint(url=URL, node="gpu-1")
    rig.endpoint("named", url="http://gpu-1:8000", node="gpu-1")
    agent.run(20)
    agent.run(80, reports=False)
    assert (rig.state(), rig.state("named")) == ("unknown", "down")


def test_a_result_that_this_server_does_not_understand_is_passed_over(rig):
    agent = ProbingNode(rig)
    agent.health = "splendid"
    rig.endpoint(url=URL, node="gpu-1")
    agent.run(10)
    assert rig.state() == "unknown"


def test_a_loopback_bound_engine_can_be_watched_once_its_agent_probes_it(rig):
    agent = ProbingNode(rig)
    agent.node.send()
    assert [found.url for found in discoveries(load_snapshot(rig.now))] == [None]
    agent.run(5)
    assert [found.url for found in discoveries(load_snapshot(rig.now))] == [URL]
