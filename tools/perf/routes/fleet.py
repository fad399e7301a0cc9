"""Seeds a varied fleet. Reports and probe results enter through ingest and the recorder, on the test rig's clock."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from django.contrib.auth.models import User
from django.test import Client
from django.utils import timezone

from endpoints.discovery.retirement import REMOVED_BY_HAND
from endpoints.models import Endpoint
from endpoints.snapshot_loader import load_snapshot
from endpoints.state.uptime import record_uptime
from fleet import enrolment
from fleet.ingest.reports import ingest
from fleet.models import Transport
from gpulse.alerts.incidents.charts import keep_incident_charts
from gpulse.capacity.cost.gpu_time import record, record_holdings, sample_interval_seconds
from gpulse.capacity.figures import trends
from gpulse.capacity.figures.jobs import store_history_figures, store_traffic_figures
from gpulse.capacity.figures.trend_job import store_trend_point
from gpulse.capacity.tasks import precompute_steps
from gpulse.clients.engines.vllm import parse_metrics
from gpulse.clients.health_check import HealthCheck
from gpulse.clients.metrics import Metrics
from gpulse.core import heartbeats
from gpulse.core.auth.principals import create_token
from gpulse.core.middleware.rate_limit import UPLOADS
from gpulse.core.models import Role
from gpulse.protocol import report as schema
from gpulse.protocol.envelope import EnrolRequest, Envelope
from gpulse.simulator.models import MODEL_8B, MODEL_14B, MODEL_32B, MODEL_70B
from gpulse.simulator.node import H100, L40S
from tests.capacity.benchmarks import samples
from tests.support.rig import FakeServer, Rig
from tools.perf.load.nodes import Deployment, Node, Server, endpoint_name
from tools.perf.load.replica_history import recorded_page
from tools.perf.load.traffic_recordings import RATES, objectives_of
from tools.perf.routes import past
from tools.perf.routes.clock import hold_clock

PASSWORD = "a simulated password"
UNWATCHED_ENGINES = 5
_SHAPES = [(MODEL_70B, 8), (MODEL_32B, 4), (MODEL_14B, 2), (MODEL_8B, 1), (MODEL_70B, 4)]
_DOWN_EVERY = 40
_SWEPT_EVERY = 4
_SECONDS = 60  # long enough for the faults to become incidents


def replica_count(endpoint: int) -> int:
    return {0: 3, 5: 2}.get(endpoint % 10, 1)


def engine_count(endpoints: int) -> int:
    return sum(map(replica_count, range(endpoints))) + UNWATCHED_ENGINES


def deployment_of(endpoint: int) -> Deployment:
    """Return the endpoint's own model and settings, so that no answer can be reused for another endpoint."""
    chance, (shape, ranks) = random.Random(endpoint), _SHAPES[endpoint % len(_SHAPES)]
    gpu_model = L40S if ranks < 4 else H100
    utilization, context = chance.randrange(80, 94) / 100, 1024 * chance.randrange(8, 64)
    startup = replace(shape, width=shape.width - 128 * (endpoint // 5 % 40)).start(
        gpu_model.usable_bytes, utilization, ranks, context
    )
    startup = replace(startup, flags=startup.flags | {"gpu-memory-utilization": str(utilization)})
    return Deployment(f"simulated/model-{endpoint}", startup, gpu_model, ranks, utilization)


class _BusyServer(FakeServer):
    """A server with the traffic of a recording. Its KV cache's size is left to its own start-up log."""

    def __init__(self, model: str, number: int, rig: Rig) -> None:
        super().__init__(model)
        self._number, self._rig = number, rig

    def check(self) -> HealthCheck:
        check = super().check()
        if check.metrics:
            metrics = _recorded_metrics(self._number % len(RATES), self._rig.now)
            check.metrics = Metrics(loads=metrics.loads, histograms=metrics.histograms, counters=metrics.counters)
        return check


@cache
def _recorded_metrics(number: int, at: datetime) -> Metrics | None:
    return parse_metrics(recorded_page(number, at.timestamp()))


class _SeedingRig(Rig):
    """A rig whose nodes are the benchmark's, and report in one batch."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        super().__init__()
        self.keys = {}
        for node in nodes:
            request = EnrolRequest(name=node.name, claim=node.run_id)
            self.keys[node] = enrolment.enrol(request, may_replace=False, address="", now=self.now).key

    def _report(self) -> None:
        at = self.now.timestamp()
        envelopes = [Envelope.seal(node.name, key, self._text(node, at), at) for node, key in self.keys.items()]
        assert ingest(envelopes, Transport.HTTP, self.now) == []

    def _text(self, node: Node, at: float) -> str:
        text = node.report(at)
        if node.number % 100 != 7:
            return text
        event = schema.XidEvent(id="xid-1", at=at, xid=13, pci_address="0000:18:00")
        return json.dumps(json.loads(text) | {"events": [event.model_dump(mode="json")]})


def seed(node_count: int, endpoints: int, servers: Sequence[Server], closed_url: str) -> datetime:
    """Store the fleet and its past, and return the time at which it stands."""
    owners = [number for number in range(endpoints) for _ in range(replica_count(number))]
    nodes = [
        Node(number, servers[number], deployment=deployment_of(owners[number] if number < len(owners) else number))
        if number < len(servers)
        else Node(number)
        for number in range(node_count)
    ]
    rig = _SeedingRig(nodes)
    hold_clock(lambda: rig.now)
    api = Client(headers={"Authorization": f"Bearer {create_token('seeding', Role.ADMIN)}"})
    User.objects.create_superuser("admin", password=PASSWORD)

    def send(route: str, body: object, method: str = "post") -> None:
        response = getattr(api, method)(f"/api/v1/{route}", json.dumps(body), content_type="application/json")
        assert response.status_code < 300, (route, response.text)

    send("fleet.yaml", {"endpoints": list(_endpoints(endpoints, iter(nodes), rig))})
    send("prices", {"rates": [{"gpu": "H100", "per_hour": 2.99}, {"per_hour": 1.1}]}, "put")
    send("discovery-rules", {"agents": {"labels": {"tier": "none"}}})
    retired = {"settings": {"url": closed_url}, "discovery_key": "agents/retired", "retired_at": timezone.now()}
    Endpoint.with_retired.create(name="retired", retired_because=REMOVED_BY_HAND, **retired)
    send("receivers", {"name": "ops", "webhook": closed_url})
    send("silences", {"endpoint": endpoint_name(2), "duration": "4h"})
    send("maintenance-windows", {"name": "weekly", "node": nodes[4].name, "start": "02:00", "duration": "1h"})
    send("users", {"name": "on-call", "role": "operator"})
    rig.now += timedelta(seconds=1)
    rig.after_step += [record_uptime, record_holdings]
    rig.run(_SECONDS, step=10)
    # A running server has more than one sample of the holdings, but a large fleet's second is not due in this minute.
    record(load_snapshot(rig.now), sample_interval_seconds(rig.now))
    send("nodes", {"name": "scraped", "dcgm": closed_url})
    send("discovery-rules", {"prometheus": {"url": closed_url}})
    send(f"backfills/{endpoint_name(0)}", {})
    for number in range(0, endpoints, _SWEPT_EVERY):
        UPLOADS.forget()
        sweep = samples.file_of(samples.sweep(rig.now - timedelta(days=1 + number % 21)))
        response = samples.send(api, sweep, endpoint=endpoint_name(number), replicas=replica_count(number))
        assert response.status_code < 300, response.text
    keep_incident_charts()
    past.add(rig.now, watched_since=rig.now - timedelta(seconds=_SECONDS))
    list(precompute_steps(rig.now))  # as the running server's jobs would have
    heartbeats.beat(heartbeats.EVALUATION, rig.now)
    store_history_figures()
    store_traffic_figures()
    store_trend_point()
    *_, point = trends.stored_points(rig.now).values()
    for age in range(1, trends.POINTS):
        trends.save_point(point, rig.now - age * trends.STEP)
    return rig.now


def _endpoints(endpoints: int, nodes: Iterator[Node], rig: Rig) -> Iterator[dict[str, Any]]:
    """Yield each endpoint's settings, and give the rig a server for each of its replicas."""
    for number in range(endpoints):
        replicas = []
        for node in (next(nodes) for _ in range(replica_count(number))):
            assert node.server
            replicas.append({"url": f"http://127.0.0.1:{node.server.port}", "node": node.name})
            server = rig.servers[replicas[-1]["url"]] = _BusyServer(node.deployment.model, node.number, rig)
            if number % _DOWN_EVERY == _DOWN_EVERY - 1:
                server.close_port()
        labels = {"simulated": "true", "team": f"team-{number % 12}"}
        place = {"replicas": replicas} if len(replicas) > 1 else replicas[0]
        settings = {"labels": labels, "objectives": objectives_of(number), "allow_benchmarks": True}
        yield {"name": endpoint_name(number), **settings, **place}
