"""A small fleet to which random things happen, and which knows the truth about whom it is failing.

Its own time, `elapsed`, only ever goes forward, whatever happens to the server's clock.
"""

import math
import random
from datetime import timedelta

from gpulse.alerts.evaluation.evaluate import Evaluator
from gpulse.clients.health_check import Health
from tests.support.engine_process import BAD_FLAG_LOG, CLEAN_LOG, OOM_LOG, EngineProcess, deploy

STEP = 10
# An endpoint that serves for less than this between two failures has had one failure: nobody may have seen it serve.
SHORTEST_RECOVERY = 60


class Truth:
    """What one endpoint's users have met with."""

    def __init__(self, engines):
        self.engines = engines
        self.failure_began = None  # of the present failure, short recoveries included
        self.served_at = self.failed_at = self.silenced_until = 0
        self.unfrozen_at = 0  # when any of its engines was last not frozen

    def observe(self, elapsed):
        if not all(engine.phase == "frozen" for engine in self.engines):
            self.unfrozen_at = elapsed
        if any(engine.phase == "serving" and engine.server.health == Health.OK for engine in self.engines):
            self.served_at = elapsed
            if elapsed - self.failed_at >= SHORTEST_RECOVERY:
                self.failure_began = None
        else:
            self.failed_at = elapsed
            self.failure_began = elapsed - STEP if self.failure_began is None else self.failure_began


class World:
    def __init__(self, rig, operator, cleanup, seed):
        self.rig, self.operator, self.cleanup, self.random = rig, operator, cleanup, random.Random(seed)
        self.elapsed = self.watched_since = 0
        self._pauses = []
        self.story, self._later, self._silences, self._powered_off = [], [], [], set()
        self.endpoints = self.deploy_fleet()
        self.engines = {
            f"{name}/{number}": engine
            for name, truth in self.endpoints.items()
            for number, engine in enumerate(truth.engines)
        }
        self.reported_at = {node.name: 0 for node in rig.nodes}
        rig.run(60)

    def deploy_fleet(self):
        rig = self.rig
        first, second = rig.node("gpu-1"), rig.node("gpu-2")
        pair = rig.endpoint("pair", url=None, replicas=["gpu-2:8000", "pair.test:8000"])
        return {
            "chat": Truth([deploy(rig, "chat", first)]),
            "code": Truth([deploy(rig, "code", first, port=8001)]),
            "remote": Truth([deploy(rig, "remote")]),
            "pair": Truth([EngineProcess(pair[0], second), EngineProcess(pair[1])]),
        }

    def step(self):
        due = [scheduled for scheduled in self._later if scheduled[0] <= self.elapsed]
        self._later = [scheduled for scheduled in self._later if scheduled[0] > self.elapsed]
        for _, action in due:
            action()
        self.elapsed += STEP
        for truth in self.endpoints.values():
            truth.observe(self.elapsed)
        self.reported_at |= {node.name: self.elapsed for node in self.rig.nodes if node.is_reporting}
        self.rig.run(STEP, STEP)

    def watched_for(self, since):
        """The seconds since then in which gpulse was running."""
        return self.elapsed - since - sum(seconds for ended, seconds in self._pauses if ended > since)

    def weights(self):
        return {
            self.crash: 6,
            self.freeze: 3,
            self.block_port: 2,
            self.recover: 8,
            self.power_off: 1,
            self.stop_agent: 1,
            self.acknowledge: 4,
            self.silence: 1,
            self.deploy: 4,
            self.end_silence: 1,
            self.restart_gpulse: 1,
            self.step_clock: 1,
        }

    def have_something_happen(self):
        weights = self.weights()
        (action,) = self.random.choices(list(weights), list(weights.values()))
        if (what := action()) is not None:
            self.story.append(f"{self.elapsed}: {action.__name__} {what}")

    def after(self, seconds, action):
        self._later.append((self.elapsed + seconds, action))

    def pick(self, *phases):
        wanted = [
            name
            for name, engine in self.engines.items()
            if engine.phase in phases and engine.node not in self._powered_off
        ]
        name = self.random.choice(wanted) if wanted else None
        return name, self.engines.get(name)

    def start(self, engine, loading):
        if engine.phase == "dead" and engine.node not in self._powered_off:
            engine.start()
            launch = engine.launches
            self.after(loading, lambda: engine.phase == "loading" and engine.launches == launch and engine.serve())

    def crash(self):
        name, engine = self.pick("serving", "loading", "frozen")
        if engine:
            logs = {"oom": OOM_LOG, "bad flag": BAD_FLAG_LOG, "no log": []}
            why, loading = self.random.choice(list(logs)), self.random.choice([None, 0, 20, 60, 300, math.inf])
            engine.exit(logs[why])
            if loading is not None:
                self.start(engine, loading)
            return f"{name}, {why}, loading {loading}"
        return None

    def freeze(self):
        name, engine = self.pick("serving")
        if engine:
            engine.freeze()
        return name

    def block_port(self):
        name, engine = self.pick("serving")
        if engine:
            engine.server.close_port()
            engine.phase = "blocked"
        return name

    def recover(self):
        name, engine = self.pick("frozen", "blocked", "dead")
        if engine is None:
            return None
        if engine.phase == "blocked" or (engine.phase == "frozen" and self.random.random() < 0.5):
            engine.serve()
            return name
        engine.exit()
        self.start(engine, loading := self.random.choice([10, 60, 240]))
        return f"{name} by a restart, loading {loading}"

    def power_off(self):
        node = self.random.choice(self.rig.nodes)
        if not node.is_reporting:
            return None
        engines = [engine for engine in self.engines.values() if engine.node is node]
        node.is_reporting = False
        self._powered_off.add(node)
        for engine in engines:
            engine.exit(is_reported=False)

        def power_on():
            node.is_reporting = True
            self._powered_off.discard(node)
            for engine in engines:
                self.start(engine, self.random.choice([20, 120]))

        self.after(seconds := self.random.choice([60, 150, 400]), power_on)
        return f"{node.name} for {seconds}"

    def stop_agent(self):
        node = self.random.choice(self.rig.nodes)
        if not node.is_reporting:
            return None
        node.is_reporting = False
        self.after(seconds := self.random.choice([40, 200, 500]), lambda: setattr(node, "is_reporting", True))
        return f"{node.name} for {seconds}"

    def acknowledge(self):
        for incident in self.operator.get("/api/v1/incidents?state=open").json()["items"]:
            assert self.operator.post(f"/api/v1/incidents/{incident['id']}/acknowledgement").status_code == 200
        return "all"

    def silence(self, name=None, seconds=None):
        name, seconds = name or self.random.choice(list(self.endpoints)), seconds or self.random.choice([60, 300])
        if self.endpoints[name].silenced_until > self.elapsed:
            return None
        wanted = {"endpoint": name, "duration": f"{seconds}s"}
        response = self.operator.post("/api/v1/silences", wanted, content_type="application/json")
        self._silences.append((name, response.json()["id"]))
        self.endpoints[name].silenced_until = self.elapsed + seconds
        return f"{name} for {seconds}"

    def end_silence(self):
        if not self._silences:
            return None
        name, id = self._silences.pop()
        self._silences = [pair for pair in self._silences if pair[0] != name]
        assert self.operator.delete(f"/api/v1/silences/{id}").status_code < 300
        self.endpoints[name].silenced_until = min(self.endpoints[name].silenced_until, self.elapsed)
        return name

    def deploy(self):
        """A planned restart, with or without a silence. It may load quickly, slowly or never."""
        name, engine = self.pick("serving")
        if engine is None:
            return None
        silence = self.silence(name.partition("/")[0], 120) if self.random.random() < 0.5 else None
        engine.exit(CLEAN_LOG)
        self.start(engine, loading := self.random.choice([60, 140, 400, math.inf]))
        return f"{name}, loading {loading}, silence {silence}"

    def restart_gpulse(self):
        seconds = self.random.choice([0, 30, 120])
        self.rig.evaluator = Evaluator()
        self.rig.lose_probes_in_flight()
        self.rig.now += timedelta(seconds=seconds)
        self.elapsed += seconds
        self._pauses.append((self.elapsed, seconds))
        if seconds:
            self.watched_since = self.elapsed
        return f"after {seconds}"

    def step_clock(self):
        seconds = self.random.choice([-30, -3600, -86400, 3600])
        self.rig.now += timedelta(seconds=seconds)
        if seconds > 0:  # from inside, that is a pause, in which silences run out
            self.watched_since = self.elapsed
            for truth in self.endpoints.values():
                truth.silenced_until = min(truth.silenced_until, self.elapsed)
        return f"by {seconds}"

    def mend_everything(self):
        self._later, self._powered_off = [], set()
        for node in self.rig.nodes:
            node.is_reporting = True
        for engine in self.engines.values():
            if engine.phase == "dead":
                engine.start()
            engine.serve()
        self.story.append(f"{self.elapsed}: everything is mended")
