"""A simulated, healthy fleet of 100 nodes, and what happens to it in a day.

Each happening is a generator that changes the fleet and yields the seconds until its next change.
"""

import hashlib
import math
import random
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta

from fleet.ingest.reports import ingest
from fleet.models import Transport
from gpulse.alerts.models import Notification, Receiver
from gpulse.clients.generation_probe import ProbeOutcome
from gpulse.clients.health_check import Health
from gpulse.core.models import Heartbeat
from probes import record, schedule
from probes.child.messages import Finished
from tests.support.kubernetes import STARTED, workload
from tests.support.quiet_day_server import CAPACITY, QuietDayServer
from tests.support.rig import FakeNode, Rig, gpu, process

NODES, CARDS, CALM_STEP = 100, 4, 600
SHARED_ENDPOINTS = ["classify", "embed", "rerank", "translate"]
_CLEAN = ["INFO:     Shutting down", "INFO:     Application shutdown complete."]


class WatchfulRig(Rig):
    """A long step stands for many short ones in which nothing happened, so it is no gap in gpulse's watch."""

    def step(self, seconds):
        self._last_pass = self.now
        Heartbeat.objects.update(at=self.now + timedelta(seconds=seconds))
        self.run(seconds, seconds)

    def _report(self):
        batch = [node.seal(node.report()) for node in self.nodes if node.is_reporting]
        assert ingest(batch, Transport.HTTP, self.now) == []

    def _probe(self):
        for job in schedule.claim_checks(self.now):
            check = self.servers[job.url].check()
            record.write([(job, Finished(check, self._last_pass or job.claimed_at, self.now))])
        super()._probe()


@dataclass(eq=False)
class Seat:
    """One card, and the engine on it."""

    node: FakeNode
    card: int
    server: QuietDayServer
    engine: object = None
    pod: object = None
    is_scripted: bool = False  # a happening sets its load, and not the time of day

    def start(self, age=0, **details):
        port = 8000 + self.card
        self.engine = self.node.launch(port=port, age=age, listening=bool(age), **details)
        self.server.restart()
        self.server.health = Health.OK if age else Health.UNREACHABLE
        self._hold(73.3 if age else 20)

    def open(self):
        self.node.engines.remove(self.engine)
        self.engine = self.engine.model_copy(update={"listening": True})
        self.node.engines.append(self.engine)
        self.server.restart()
        self.server.health = Health.OK
        self._hold(73.3)
        if self.pod:
            self.pod.ready()

    def stop(self, **evidence):
        self.node.end(self.engine, was_ready=True, **evidence)
        self.server.close_port()
        self._hold(0)

    def _hold(self, gib):
        held = [process(gib, self.engine, pid=self.engine.pid)] if gib else []
        self.node.gpus[self.card] = gpu(self.node.gpus[self.card].uuid, held, utilization_percent=95 if gib else 0)


class Day:
    def __init__(self, rig, cluster, seed, fine_step):
        self.rig, self.cluster, self.random, self.fine_step = rig, cluster, random.Random(seed), fine_step
        rig.now = rig.now.replace(second=seed * 17 % 60, microsecond=0)  # tallies go by the minute
        self.began, self.seats, self.passes, self.happened = rig.now, [], 0, Counter()
        Receiver.objects.create(name="on-call", kind="webhook")
        self.pools = [self._pool(name) for name in ("chat", "code", "summarise")]
        shared = self._node("shared")
        self.shared = [self._seat(shared, card) for card in range(CARDS)]
        for name, seat in zip(SHARED_ENDPOINTS, self.shared, strict=True):
            seat.start(age=3600)
            rig.endpoint(name, f"http://{shared.name}:{8000 + seat.card}")
        self.apps = {"assistant": [], "spot-pool": [], "on-demand": []}
        for app, count in (("assistant", 2), ("spot-pool", 3)):
            rig.endpoint(app, None, kubernetes=cluster.settings | {"selector": f"app={app}"})
            for _ in range(count):
                self._pod(app, self._node("worker", ephemeral=app == "spot-pool"), age=3600)
        rig.endpoint("on-demand", None, kubernetes=cluster.settings | {"selector": "app=on-demand"})
        self.spare = self._node("worker")
        self._want(0)
        self.batch = [self._batch_node(ephemeral=True) for _ in range(10)]
        while len(rig.nodes) < NODES:
            self._batch_node()

    @property
    def pages(self):
        return list(Notification.objects.all())

    @property
    def hours(self):
        return (self.rig.now - self.began) / timedelta(hours=1)

    def calm(self, seconds):
        for _ in range(round(seconds / CALM_STEP)):
            self._pass(CALM_STEP)

    def busy_spell(self):
        """Every kind of happening at once, each at a place and a moment of the seed's choosing."""
        deployed, burst, filled = self.random.sample(self.pools, 3)
        prefilling, restarted, saturated = self.random.sample(self.shared, 3)
        self._play(
            self.rolling_deploy(deployed),
            self.restart_in_place(restarted),
            self.kubernetes_rollout(),
            self.cold_start(),
            self.spot_worker_replaced(),
            self.spot_batch_node_replaced(),
            self.long_prefill(prefilling),
            self.burst(burst),
            self.saturation(saturated),
            self.full_cache(filled),
        )

    def outage(self):
        self._play(self.node_switched_off())

    def rolling_deploy(self, pool):
        image = f"vllm:{next(self.rig.numbers)}"
        ways = [{"log_lines": _CLEAN}, {}, {"stopped_on_purpose": True}]
        for seat, evidence in zip(pool, self.random.sample(ways, 3), strict=True):
            seat.stop(**evidence)
            yield self.random.randint(10, 30)  # a replica with no process for longer than `pending` is down
            seat.start(image=image)
            yield self.random.randint(40, 80)
            seat.open()

    def restart_in_place(self, seat):
        """The only replica is back within 2.5 minutes, even where each wait is rounded up to a step of 30 s."""
        seat.stop(log_lines=_CLEAN, exit_code=0)
        yield 10
        seat.start()
        yield self.random.randint(60, 120)
        seat.open()

    def kubernetes_rollout(self):
        """Each new pod gets a new node, and the autoscaler then deletes the old one."""
        revision = f"r{next(self.rig.numbers)}"
        for old in list(self.apps["assistant"]):
            new = self._pod("assistant", self._node("worker"), revision=revision)
            yield self.random.randint(60, 90)
            new.open()
            old.pod.delete()
            yield 10
            old.stop()
            yield 10
            self._remove_pod("assistant", old)
            old.node.is_reporting = False
            yield 20
            self.cluster.deleted_nodes.add(old.node.name)

    def cold_start(self):
        self._want(1)
        seat = self._pod("on-demand", self.spare)
        yield self.random.randint(180, 270)
        seat.open()
        yield 60
        self._want(0)
        seat.pod.delete()
        seat.stop(log_lines=_CLEAN)
        yield 10
        self._remove_pod("on-demand", seat)

    def spot_worker_replaced(self):
        """With no notice. Kubernetes takes a while to see it, and longer to give the pod up."""
        lost = self.random.choice(self.apps["spot-pool"])
        lost.node.is_reporting = False
        lost.server.close_port()
        yield 40
        lost.pod["status"]["conditions"][0]["status"] = "False"
        yield 120
        self.cluster.deleted_nodes.add(lost.node.name)
        self._remove_pod("spot-pool", lost)
        new = self._pod("spot-pool", self._node("worker", ephemeral=True))
        yield self.random.randint(90, 150)
        new.open()

    def spot_batch_node_replaced(self):
        gone, paused = self.random.sample(self.batch, 2)
        gone.end(gone.engines[0], was_ready=True)
        yield 10
        gone.is_reporting = paused.is_reporting = False
        yield self.random.randint(90, 240)
        paused.is_reporting = True
        self.batch[self.batch.index(gone)] = self._batch_node(ephemeral=True)

    def long_prefill(self, seat):
        server, seat.is_scripted = seat.server, True
        server.start_long_prefill(seconds := self.random.randint(90, 120))
        server.probe_outcome = ProbeOutcome.UNANSWERED
        yield seconds
        server.end_long_prefill()
        server.probe_outcome, seat.is_scripted = ProbeOutcome.ANSWERED, False

    def burst(self, seats):
        """More requests than fit: the KV cache fills, requests are preempted, and TTFT misses its objective."""
        for seat in seats:
            seat.is_scripted, seat.server.requests_per_second = True, CAPACITY * self.random.uniform(1.2, 1.4)
        yield self.random.randint(30, 60)
        for seat in seats:
            seat.is_scripted = False

    def saturation(self, seat):
        """Clients keep the replica full for minutes, and each request waits a few seconds."""
        seat.is_scripted, seat.server.requests_per_second, seat.server.max_waiting = True, 1.5 * CAPACITY, 40
        yield self.random.randint(120, 210)
        seat.is_scripted, seat.server.max_waiting = False, math.inf

    def full_cache(self, seats):
        for seat in seats:
            seat.server.kv_usage = 0.99
        yield 360
        for seat in seats:
            seat.server.kv_usage = None

    def node_switched_off(self):
        node = self.shared[0].node
        node.is_reporting = False
        for seat in self.shared:
            seat.server.close_port()
        yield 180
        node.is_reporting, node.engines, node.events, node.run_id = True, [], [], "after-the-outage"
        for seat in self.shared:
            seat.start()
        yield 120
        for seat in self.shared:
            seat.open()

    def _play(self, *happenings):
        self.happened.update(happening.__name__ for happening in happenings)
        due = {happening: self.random.randint(0, 30) for happening in happenings}
        while due:
            for happening, left in list(due.items()):
                if left <= 0 and (left := next(happening, None)) is None:
                    del due[happening]
                else:
                    due[happening] = left - self.fine_step
            self._pass(self.fine_step)

    def _pass(self, seconds):
        daytime = (1 - math.cos(2 * math.pi * self.hours / 24)) / 2
        for seat in self.seats:
            if not seat.is_scripted:
                seat.server.requests_per_second = 0.5 + 8 * daytime * self.random.uniform(0.8, 1.2)
        for node in self.rig.nodes:
            node.events = [event for event in node.events if self.rig.now.timestamp() - event.at < 60]
        self.rig.step(seconds)
        self.passes += 1

    def _node(self, kind, ephemeral=False):
        number = len(self.rig.nodes)
        node = self.rig.node(f"sim-{kind}-{number}")
        node.ephemeral, node.gpus = ephemeral, [gpu(f"GPU-{number}-{card}") for card in range(CARDS)]
        return node

    def _batch_node(self, ephemeral=False):
        """An engine that no endpoint watches, beside training jobs that fill their cards."""
        node = self._node("batch", ephemeral)
        held = [process(73.3, node.launch()), *(process(78.9, name="python train.py", pid=pid) for pid in (7, 8, 9))]
        node.gpus = [
            gpu(card.uuid, [gpu_process], utilization_percent=100)
            for card, gpu_process in zip(node.gpus, held, strict=True)
        ]
        return node

    def _seat(self, node, card=0, host=None):
        self.seats.append(Seat(node, card, QuietDayServer(self.rig, f"http://{host or node.name}:{8000 + card}")))
        return self.seats[-1]

    def _pool(self, name):
        seats = [self._seat(self._node(name)) for _ in range(3)]
        for seat in seats:
            seat.start(age=3600, image="vllm:0")
        urls = [f"http://{seat.node.name}:8000" for seat in seats]
        self.rig.endpoint(name, None, replicas=urls, objectives={"ttft": "2s", "itl": "100ms", "error_percent": 1})
        return seats

    def _pod(self, app, node, age=0, revision="r0"):
        number = len(self.seats)
        name, address = f"{app}-{number}", f"192.0.2.{number}"
        container = hashlib.sha256(name.encode()).hexdigest()
        seat = self._seat(node, host=address)
        seat.start(age, container_id=container, own_network=True)
        seat.pod = self.cluster.pod(name, {"app": app, "pod-template-hash": revision}, age=age).ready(bool(age), age)
        seat.pod["spec"]["nodeName"], seat.pod.state["containerID"] = node.name, f"containerd://{container}"
        seat.pod["status"]["podIP"] = address
        self.cluster.logs[name] = STARTED
        self.apps[app].append(seat)
        return seat

    def _remove_pod(self, app, seat):
        self.cluster.pods.remove(seat.pod)
        self.apps[app].remove(seat)

    def _want(self, replicas):
        self.cluster.lists["deployments"] = [workload(replicas, {"app": "on-demand"})]
