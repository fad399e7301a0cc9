"""A fleet on a clock that the test moves. Reports go through ingest, and probe results through the recorder."""

import asyncio
import itertools
from datetime import timedelta

from django.utils import timezone

from endpoints.changes.job import judge_due
from endpoints.latency.outliers import job as outliers
from endpoints.models import Endpoint
from endpoints.node_retirement import retire_departed_nodes
from endpoints.snapshot_loader import load_snapshot
from endpoints.spec import EndpointSpec
from fleet import enrolment
from fleet.ingest.reports import heartbeat_name, ingest
from fleet.models import Node, Transport
from gpulse.alerts import baselines
from gpulse.alerts.evaluation.evaluate import Evaluator
from gpulse.alerts.models import Incident
from gpulse.alerts.settings import AlertSettings
from gpulse.clients.generation_probe import Generation, ProbeOutcome
from gpulse.clients.health_check import Health, HealthCheck, ServerIdentity
from gpulse.clients.http import Fault
from gpulse.clients.metrics import Metrics, SchedulerMetrics
from gpulse.clients.platforms.base import PlatformError
from gpulse.common.sizes import GIB, MIB
from gpulse.core import heartbeats
from gpulse.protocol import report as schema
from gpulse.protocol.envelope import EnrolRequest, Envelope
from probes import discovery, platforms, record, schedule
from probes.child.messages import Finished, StillWaiting
from tests.support.endpoints import save_endpoint


def gpu(uuid="GPU-0", processes=(), *, total_mib=81559, reserved_mib=479, **fields):
    used = sum(process.memory_used_bytes or 0 for process in processes or ())
    defaults = {
        "index": int(uuid[-1]),
        "name": "NVIDIA H100 80GB HBM3",
        "memory_total_bytes": total_mib * MIB,
        "memory_reserved_bytes": reserved_mib * MIB,
        "memory_used_bytes": used,
        "utilization_percent": 0,
    }
    return schema.Gpu(uuid=uuid, processes=processes, **defaults | fields)


def process(gib, engine=None, name="VLLM::EngineCore", pid=101, **fields):
    size = None if gib is None else round(gib * GIB)
    return schema.GpuProcess(pid=pid, name=name, memory_used_bytes=size, engine_id=engine and engine.id, **fields)


class FakeServer:
    """What probes find at one address. Change its attributes, then let time pass."""

    def __init__(self, model="org/model"):
        self.identity = ServerIdentity(engine="vllm", version="0.32.0", models=[model])
        self.health, self.addresses = Health.OK, []
        self.has_metrics, self.metrics_fields = True, {}
        self.running = self.waiting = self.tokens = self.tokens_per_second = self.kv_usage = 0
        self.steps = self.steps_per_second = self.kv_usage_per_second = 0
        self.asleep = False
        self.probe_outcome, self.probe_ttft_ms, self.probe_itl_ms = ProbeOutcome.ANSWERED, 50, None

    def freeze(self):
        self.tokens_per_second, self.probe_outcome = 0, ProbeOutcome.UNANSWERED

    def thaw(self):
        self.tokens_per_second, self.probe_outcome = 10 * self.running, ProbeOutcome.ANSWERED

    def close_port(self):
        self.health = Health.UNREACHABLE

    def respond_to(self, job):
        return self.check()

    def check(self):
        if self.health == Health.UNREACHABLE:
            return HealthCheck(health=self.health, fault=Fault.REFUSED, detail="refused", addresses=self.addresses)
        load = SchedulerMetrics(
            running=self.running,
            waiting=self.waiting,
            generation_tokens=self.tokens,
            kv_usage=self.kv_usage,
            steps=self.steps,
            asleep=self.asleep,
        )
        metrics = Metrics(**{"loads": {"0": load}} | self.metrics_fields) if self.has_metrics else None
        return HealthCheck(health=self.health, identity=self.identity, metrics=metrics, addresses=self.addresses)


class FakePlatform:
    """Set `answer` to a Snapshot or a PlatformError. Left at None, the real adapter reads the endpoint's address."""

    answer = None

    def read(self, job):
        try:
            return self.answer or asyncio.run(job.request())
        except PlatformError as error:
            return error


class FakeNode:
    def __init__(self, rig, name, **host):
        self.rig, self.name, self.host = rig, name, schema.Host(hostname=name, **host)
        request = EnrolRequest(name=name, claim=f"claim-of-{name}".ljust(16, "x"))
        self.key = enrolment.enrol(request, may_replace=False, address="", now=rig.now).key
        self.gpus, self.engines, self.events = [], [], []
        self.driver = schema.Driver(version="580.65.06", cuda_version="13.0")
        self.ephemeral, self.labels, self.activity = False, {}, None
        self.is_reporting, self.run_id, self.sequence = True, "run-1", itertools.count()

    @property
    def row(self):
        return Node.objects.get(name=self.name)

    def report(self, **fields):
        defaults = {
            "node": self.name,
            "run_id": self.run_id,
            "sequence": next(self.sequence),
            "taken_at": self.rig.now.timestamp(),
            "interval_seconds": 10,
        }
        state = {name: getattr(self, name) for name in ("driver", "host", "gpus", "engines", "events", "ephemeral")}
        return schema.Report(**defaults | state | {"labels": self.labels, "activity": self.activity} | fields)

    def seal(self, report, sent_at=None):
        return Envelope.seal(self.name, self.key, report.model_dump_json(), sent_at or self.rig.now.timestamp())

    def send(self, report=None, sent_at=None):
        assert ingest([self.seal(report or self.report(), sent_at)], Transport.HTTP, self.rig.now) == []

    def launch(self, utilization=None, port=8000, age=3600, flags=None, **fields):
        number = next(self.rig.numbers)
        defaults = {
            "id": f"launch-{number}",
            "pid": 1000 + number,
            "started_at": self.rig.now.timestamp() - age,
            "version": "0.32.0",
            "model": "org/model",
            "flags": ({"gpu-memory-utilization": str(utilization)} if utilization else {}) | (flags or {}),
            "port": port,
            "listening": True,
            "routes": [schema.Route(port=port)],
        }
        self.engines.append(schema.Engine(**defaults | fields))
        return self.engines[-1]

    def end(self, engine, **evidence):
        self.engines.remove(engine)
        at = self.rig.now.timestamp()
        self.events.append(schema.EngineExitEvent(id=f"exit-{engine.id}", at=at, engine=engine, **evidence))


class Rig:
    def __init__(self):
        self.now = timezone.now()
        self.numbers = itertools.count(1)
        self.nodes, self.servers, self.platforms = [], {}, {}
        self.is_ingest_up = True
        self.evaluator = Evaluator()  # replace it to restart gpulse
        self.slow_replicas = outliers.SlowReplicaFinder()
        self._compared_at = self.now
        self._learnt_at = self.now
        self.judges_changes = True
        self.after_step = []  # functions to call at the end of each step
        self._in_flight = []
        self._reported_at = self.now - timedelta(seconds=10)

    def node(self, name="gpu-1", **host):
        self.nodes.append(FakeNode(self, name, **host))
        return self.nodes[-1]

    def endpoint(self, name="chat", url="http://gpu-1:8000", **settings):
        """Returns the server behind it, a list of them where replicas are given, or its platform."""
        spec = EndpointSpec(name=name, url=url, **settings)
        save_endpoint(spec)
        schedule.make_all_due(self.now)
        servers = [self.servers.setdefault(target.url, FakeServer()) for target in spec.targets]
        if spec.gateway_url:
            self.servers.setdefault(spec.gateway_url, FakeServer())
        if spec.platform:
            return self.platforms.setdefault(name, FakePlatform())
        return servers if spec.replicas else servers[0]

    def configure(self, **settings):
        AlertSettings(**settings).store()

    def run(self, seconds, step=None):
        step = step or (10 if seconds >= 40 and seconds % 10 == 0 else 5)  # reports and checks come every 10 s
        for _ in range(0, seconds, step):
            self.now += timedelta(seconds=step)
            for server in self.servers.values():
                server.tokens += server.tokens_per_second * step
                server.steps += server.steps_per_second * step
                if server.kv_usage_per_second:
                    server.kv_usage += server.kv_usage_per_second * step
            if self.is_ingest_up:
                heartbeats.beat(heartbeat_name(Transport.HTTP), self.now)
                self._report()
            self._probe()
            retire_departed_nodes(self.now)
            self._compare_replicas()
            if self.judges_changes:
                judge_due(self.now)
            self.evaluator.run(self.now)
            self._learn_baselines()
            for function in self.after_step:
                function()

    def seconds_until(self, condition, limit=600, step=1):
        for elapsed in range(step, limit + 1, step):
            self.run(step, step)
            if condition():
                return elapsed
        raise AssertionError(f"it did not happen in {limit} s")

    def _compare_replicas(self):
        if abs(self.now - self._compared_at) >= timedelta(seconds=outliers.EVERY_SECONDS):
            self._compared_at = self.now
            self.slow_replicas.run(self.now)

    def _learn_baselines(self):
        if abs(self.now - self._learnt_at) >= timedelta(seconds=baselines.EVERY_SECONDS):
            self._learnt_at = self.now
            baselines.update_baselines(self.now)

    def _report(self):
        if not timedelta(0) <= self.now - self._reported_at < timedelta(seconds=10):  # the clock may have stepped
            self._reported_at = self.now
            for node in self.nodes:
                if node.is_reporting:
                    node.send()

    def _probe(self):
        for job in discovery.claim_rules(self.now):
            discovery.record_run(job, job.kind.request and FakePlatform().read(job), self.now)
        for job in platforms.claim_readings(self.now):
            platforms.record_reading(job, self.platforms.setdefault(job.spec.name, FakePlatform()).read(job), self.now)
        for job in schedule.claim_checks(self.now):
            check = self.servers.setdefault(job.url, FakeServer()).respond_to(job)
            record.write([(job, Finished(check, job.claimed_at, self.now))])
        jobs, self._in_flight = self._in_flight + schedule.claim_generations(self.now), []
        for job in jobs:
            server = self.servers[job.url]
            outcome = ProbeOutcome.UNREACHABLE if server.health == Health.UNREACHABLE else server.probe_outcome
            age = self.now - job.claimed_at
            if not timedelta(0) <= age <= schedule.generation_deadline(job.timing) + timedelta(seconds=45):
                continue  # the clock has stepped
            if outcome == ProbeOutcome.UNANSWERED and age < schedule.generation_deadline(job.timing):
                record.write([(job, StillWaiting(job.claimed_at, self.now))])
                self._in_flight.append(job)
                continue
            server.tokens += 8 * (outcome == ProbeOutcome.ANSWERED)
            timings = {"ttft_ms": server.probe_ttft_ms, "itl_ms": server.probe_itl_ms}
            result = Generation(outcome=outcome, **timings if outcome == ProbeOutcome.ANSWERED else {})
            record.write([(job, Finished(result, job.claimed_at, self.now))])

    def lose_probes_in_flight(self):
        self._in_flight = []

    def state(self, name="chat"):
        return Endpoint.objects.get(name=name).state

    def view(self, name="chat"):
        return next(view for view in load_snapshot(self.now).endpoints if view.row.name == name)

    def open(self, rule=None):
        return list(Incident.objects.filter(resolved_at=None, **{"rule": rule} if rule else {}))

    def ever(self):
        return list(Incident.objects.order_by("pk").values_list("rule", "cause"))
