"""TLS, RBAC, paging, the scheduler's messages and a Deployment's pods are real. Containers' statuses are scripted."""

import contextlib
import secrets
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import yaml

from gpulse.clients.platforms.base import InstancePhase, PlatformError
from gpulse.clients.platforms.kubernetes import access, api
from tests.real import kubernetes_lab
from tests.support.helm import ONLY_RBAC, render
from tests.support.kubernetes import NO_FREE_MEMORY, PROBE, Pod, read, stamp
from tests.support.services import wait_for

pytestmark = [pytest.mark.real, pytest.mark.timeout(1200)]
PATIENCE = 180


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    kubernetes_lab.install()
    with kubernetes_lab.RealCluster(tmp_path_factory.mktemp("kubernetes")) as cluster:
        cluster.launch()
        yield cluster


class Namespace:
    """With the chart's role. No node named in it exists, so the API server has no kubelet to call."""

    def __init__(self, cluster):
        self.cluster, self.name = cluster, f"test-{secrets.token_hex(4)}"
        self.pods = f"/api/v1/namespaces/{self.name}/pods"
        cluster.create(None, {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name}})
        for manifest in render(ONLY_RBAC | {"rbac": {"namespaces": [self.name], "nodes": False}}, self.name).values():
            cluster.create(self.name, manifest)
        self.token = cluster.token_of(self.name, "gpulse")
        self.where = {"namespace": self.name, "selector": "app=chat"}
        self.settings = self.where | {"api_url": cluster.url, "ca": cluster.ca.read_text()}
        once_allowed(self.read)

    def read(self, **settings):
        return read(self.settings | settings, self.token)

    def add(self, pod):
        metadata = {"name": pod.name, "labels": pod["metadata"]["labels"]}
        self.cluster.create(self.name, {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod["spec"]})
        self.cluster.patch(f"{self.pods}/{pod.name}/status", {"status": pod["status"]})


def once_allowed(reading):
    """A new binding takes a moment to reach the authorizer."""

    def attempt():
        with contextlib.suppress(PlatformError):
            return reading()

    return wait_for(attempt, "a role to take effect", PATIENCE)


def pod(*arguments, **options):
    return Pod(SimpleNamespace(now=datetime.now(UTC)), *arguments, **options)


@pytest.fixture
def namespace(cluster):
    return Namespace(cluster)


def test_the_charts_role_allows_all_that_is_read_and_nothing_in_another_namespace(cluster, namespace):
    namespace.add(pod(livenessProbe=PROBE).start(500).exit(137).wait())
    event = {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": "killing"},
        "involvedObject": {"kind": "Pod", "namespace": namespace.name, "name": "chat-0"},
        "message": "Container vllm failed startup probe, will be restarted",
        "lastTimestamp": stamp(datetime.now(UTC)),
    }
    cluster.create(namespace.name, event)
    snapshot = namespace.read()
    assert (snapshot.instances[0].phase, snapshot.notes) == (InstancePhase.CRASH_LOOPING, [])
    assert snapshot.terminations[0].trouble.cause == "probe-killed-startup"
    assert namespace.read(selector="app=other").notes == []
    with pytest.raises(PlatformError, match='cannot list resource "pods"'):
        namespace.read(namespace="default")


def test_a_wrong_token_an_unknown_ca_and_a_bad_selector_each_say_so(namespace):
    with pytest.raises(PlatformError, match=r"refuses the token \(status 401\)"):
        read(namespace.settings, "wrong")
    with pytest.raises(PlatformError, match="TLS failed"):
        namespace.read(ca=None)
    with pytest.raises(PlatformError, match="rejects the selector"):
        namespace.read(selector="app in chat")


def test_a_list_is_read_page_by_page(namespace, monkeypatch):
    monkeypatch.setattr(api, "PAGE_SIZE", 2)
    for number in range(9):
        namespace.add(pod(f"chat-{number}", {"app": "other"} if 2 <= number < 6 else {}))
    assert [instance.key for instance in namespace.read().instances] == [f"chat-{number}" for number in (0, 1, 6, 7, 8)]


def test_a_kubeconfig_user_who_may_only_list_pods_is_enough(cluster, namespace):
    common = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "least"}}
    rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}]
    binding = {"roleRef": {"kind": "Role", "name": "least"}, "subjects": [{"kind": "User", "name": "watcher"}]}
    cluster.create(namespace.name, common | {"kind": "Role", "rules": rules})
    cluster.create(namespace.name, common | {"kind": "RoleBinding"} | binding)
    namespace.add(pod(livenessProbe=PROBE).start(60).exit(137).wait())
    path = cluster.kubeconfig("watcher", **{"client-certificate": "watcher.crt", "client-key": "watcher.key"})
    snapshot = once_allowed(lambda: read(namespace.where | {"kubeconfig": str(path)}))
    assert snapshot.terminations[0].trouble.cause == "probe-killed-startup"
    assert [note.partition(" may not be read")[0] for note in snapshot.notes] == ["pods/log", "events"]


def test_a_service_accounts_files_work_as_in_a_pod_and_a_deleted_pod_drains(cluster, namespace, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(namespace.token)
    (tmp_path / "ca.crt").write_text(cluster.ca.read_text())
    monkeypatch.setattr(access, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    namespace.add(pod())
    assert read(namespace.where).instances[0].phase == InstancePhase.READY
    cluster.admin.delete(f"{namespace.pods}/chat-0").raise_for_status()
    assert read(namespace.where).instances[0].phase == InstancePhase.DRAINING


def test_a_deployment_finds_no_gpu_and_is_then_scaled_to_zero(cluster, namespace):
    room = {"cpu": "8", "memory": "64Gi", "pods": "10"}
    node = {"metadata": {"name": "no-gpu"}, "status": {"capacity": room, "allocatable": room}}
    cluster.create(None, {"apiVersion": "v1", "kind": "Node", **node})
    labels, container = {"app": "chat"}, pod(resources={"limits": {"nvidia.com/gpu": 1}}).container
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    cluster.create(
        namespace.name, {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "chat"}, "spec": spec}
    )

    def short_of_a_gpu():
        return [instance for instance in namespace.read().instances if "no node has a free GPU" in instance.reason]

    [blocked] = wait_for(short_of_a_gpu, "the scheduler to refuse the pod", PATIENCE)
    assert (blocked.phase, blocked.trouble.cause) == (InstancePhase.BLOCKED, "unschedulable") and blocked.revision
    cluster.patch(f"/apis/apps/v1/namespaces/{namespace.name}/deployments/chat", {"spec": {"replicas": 0}})
    wait_for(lambda: namespace.read().desired == 0, "the pod to be removed", PATIENCE)


def test_the_server_reads_a_fleet_file_with_a_ca_file_and_opens_the_incident(cluster, namespace, gpulse):
    namespace.add(pod().start(20).exit(message=NO_FREE_MEMORY).wait())
    where = namespace.where | {"api_url": cluster.url, "ca_file": str(cluster.ca), "token": namespace.token}
    endpoint = {"name": "chat", "probe": "off", "interval": "1s", "kubernetes": where}
    gpulse.serve("up", "--no-agent", fleet=yaml.safe_dump({"endpoints": [endpoint]}))
    gpulse.wait_for_item("incidents", PATIENCE, rule="crash-loop", cause="startup-free-memory")
