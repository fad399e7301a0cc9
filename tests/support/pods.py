"""Pods of one Kubernetes endpoint on the rig, each with a fake engine behind it."""

from gpulse.clients.health_check import Health
from tests.support.kubernetes import FakeCluster, workload
from tests.support.rig import FakeServer


class Pods:
    def __init__(self, rig, name="chat", subnet=0):
        self._rig, self._name, self._subnet, self._added = rig, name, subnet, 0
        self.cluster = FakeCluster(rig)

    def add(self, is_new=False):
        """Add a pod that has served for an hour, or a new one that is loading its model."""
        number, self._added = self._added, self._added + 1
        pod = self.cluster.pod(f"{self._name}-{number}", age=0 if is_new else 3600)
        pod["status"]["podIP"] = address = f"127.0.{self._subnet}.{number + 2}"
        pod.server = self._rig.servers.setdefault(f"http://{address}:8000", FakeServer())
        pod.server.running = 2
        pod.server.thaw()
        self.cluster.lists["deployments"] = [workload(len(self.cluster.pods))]
        if is_new:
            stop(pod.start())
        return pod

    def remove(self, pod):
        self.cluster.pods.remove(pod)


def stop(pod):
    pod.server.close_port()
    pod.server.tokens = pod.server.tokens_per_second = 0


def serve(pod):
    pod.ready()
    pod.server.health = Health.OK
    pod.server.thaw()
