"""The random world of `world.py`, with Kubernetes pods in place of processes on nodes."""

import math

from tests.outages.world import Truth, World
from tests.support.engine_process import CLEAN_LOG, OOM_LOG
from tests.support.kubernetes import workload
from tests.support.pods import Pods, serve, stop


class PodEngine:
    """One replica of a Deployment, with the interface of `EngineProcess`. A planned exit replaces its pod."""

    node = None

    def __init__(self, world, pods, replicas):
        self._world, self._pods, self._replicas = world, pods, replicas
        self.pod, self.phase, self.launches, self._needs_pod = pods.add(), "serving", 1, False

    @property
    def server(self):
        return self.pod.server

    def exit(self, log=CLEAN_LOG):
        if log is CLEAN_LOG:
            self._remove(self.pod.delete(), after=self._world.random.choice([0, 30, 200]))
        else:
            self._pods.cluster.logs[f"{self.pod.name}/previous"] = "".join(f"{line}\n" for line in log)
            stop(self.pod.exit().wait())
        self.phase = "dead"

    def evict(self):
        self._remove(self.pod.evict(), after=60)
        self.phase = "dead"

    def _remove(self, pod, after):
        stop(pod)
        self._needs_pod = True
        self._world.after(after, lambda: self._pods.remove(pod))

    def start(self):
        if self._needs_pod:
            self.pod, self._needs_pod = self._pods.add(is_new=True), False
            self._pods.cluster.lists["deployments"] = [workload(self._replicas)]
        else:
            self.pod.start()
        self.phase, self.launches = "loading", self.launches + 1

    def serve(self):
        if self.phase != "serving":
            serve(self.pod)
        self.phase = "serving"

    def freeze(self):
        self.phase = "frozen"
        self.server.freeze()


class PodWorld(World):
    def deploy_fleet(self):
        endpoints = {}
        for subnet, (name, replicas) in enumerate({"chat": 1, "pair": 2}.items()):
            pods = Pods(self.rig, name, subnet)
            self.rig.endpoint(name, None, kubernetes=self.cleanup(pods.cluster).settings | {"port": 8000})
            endpoints[name] = Truth([PodEngine(self, pods, replicas) for _ in range(replicas)])
        return endpoints

    def weights(self):
        of_nodes = {self.power_off: 0, self.stop_agent: 0}
        return super().weights() | of_nodes | {self.evict: 1, self.loop: 3, self.replace_hung_pod: 2, self.recover: 12}

    def block_port(self):
        """The pod also fails its readiness probe."""
        if name := super().block_port():
            self.engines[name].pod.ready(False)
        return name

    def evict(self):
        name, engine = self.pick("serving", "frozen", "loading")
        if engine is None:
            return None
        engine.evict()
        self.start(engine, loading := self.random.choice([60, 300]))
        return f"{name}, loading {loading}"

    def loop(self):
        """Crash, back off, load and serve briefly, a few times. The last attempt may never load."""
        name, engine = self.pick("serving")
        if engine is None:
            return None
        log, serving = self.random.choice([OOM_LOG, []]), self.random.choice([20, 40, 90])
        loads = [self.random.choice([20, 100]) for _ in range(2)] + [self.random.choice([20, math.inf])]
        self._crash_and_back_off(engine, log, loads, serving)
        return f"{name}, {'oom' if log else 'no log'}, loading {loads}, serving {serving}"

    def _crash_and_back_off(self, engine, log, loads, serving):
        launch = engine.launches

        def crash_again():
            if engine.phase == "serving" and engine.launches == launch + 1:
                self._crash_and_back_off(engine, log, loads[1:], serving)

        engine.exit(log)
        self.after(20, lambda: self.start(engine, loads[0]))
        if loads[1:]:
            self.after(20 + loads[0] + serving, crash_again)

    def replace_hung_pod(self):
        """Freeze a pod, and delete it before the hang counts as stuck."""
        name, engine = self.pick("serving")
        if engine is None:
            return None
        hung, loading = self.random.choice([20, 50]), self.random.choice([60, 400])

        def replace():
            if engine.phase == "frozen":
                engine.exit()
                self.start(engine, loading)

        engine.freeze()
        self.after(hung, replace)
        return f"{name} after {hung}, loading {loading}"
