"""A real gpulse with default settings, which may only list pods, and a real API server and Deployment controller.

Containers' statuses are scripted, and each pod's IP address is a loopback one.
"""

import asyncio

import pytest
import yaml

from gpulse.clients.platforms.base import PlatformError
from gpulse.clients.platforms.kubernetes.discovery import list_workloads, listing
from gpulse.clients.platforms.settings import KubernetesDiscoverySettings
from tests.real import kubernetes_lab
from tests.real.test_kubernetes import PATIENCE, once_allowed, pod
from tests.support.kubernetes import NO_FREE_MEMORY
from tests.support.scripted_server import ScriptedServer, recorded_vllm
from tests.support.services import wait_for

pytestmark = [pytest.mark.real, pytest.mark.timeout(1200)]
KSERVE = {"serving.kserve.io/inferenceservice": "chat", "component": "predictor", "team": "search"}
LLM_D = {"llm-d.ai/inference-serving": "true", "llm-d.ai/model": "code", "team": "tools"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    kubernetes_lab.install()
    with kubernetes_lab.RealCluster(tmp_path_factory.mktemp("discovery")) as cluster:
        cluster.launch()
        yield cluster


class Team:
    """A namespace, and an account in it that may only list pods, there or everywhere."""

    def __init__(self, cluster, name, role):
        self.cluster, self.name, self.pods = cluster, name, f"/api/v1/namespaces/{name}/pods"
        cluster.create(None, {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
        cluster.create(name, {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "gpulse"}})
        common = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": name}}
        rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}]
        subjects = [{"kind": "ServiceAccount", "name": "gpulse", "namespace": name}]
        binding = {"kind": f"{role}Binding", "roleRef": {"kind": role, "name": name}, "subjects": subjects}
        for manifest in ({"kind": role, "rules": rules}, binding):
            cluster.create(name if role == "Role" else None, common | manifest)
        self.token = cluster.token_of(name, "gpulse")

    def deploy(self, name, labels, port):
        """Create a Deployment, wait for its pod, and make that pod ready."""
        ready = pod(args=["org/model", "--port", str(port)], readinessProbe={"httpGet": {"port": port}})
        template = {"metadata": {"labels": labels}, "spec": ready["spec"]}
        spec = {"selector": {"matchLabels": labels}, "template": template}
        manifest = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}
        self.cluster.create(self.name, manifest)
        self.set_status(name, ready)

    def _pod_of(self, deployment, field="name"):
        """Wait for a pod of the Deployment whose metadata has this field, and return its name."""

        def find():
            listed = (item["metadata"] for item in self.cluster.admin.get(self.pods).json()["items"])
            return next(
                (item["name"] for item in listed if item["name"].startswith(deployment) and field in item), None
            )

        return wait_for(find, f"a pod of {deployment} with a {field}", PATIENCE)

    def set_status(self, deployment, scripted):
        name = self._pod_of(deployment)
        self.cluster.patch(f"{self.pods}/{name}/status", {"status": scripted["status"]})

    def delete(self, name):
        self.cluster.admin.delete(f"/apis/apps/v1/namespaces/{self.name}/deployments/{name}").raise_for_status()
        return self._pod_of(name, "deletionTimestamp")

    def finish_terminating(self, pod_name):
        self.cluster.admin.delete(f"{self.pods}/{pod_name}?gracePeriodSeconds=0").raise_for_status()


def test_a_namespaced_role_is_enough_for_its_own_namespace(cluster, cleanup, monkeypatch):
    monkeypatch.setattr(listing, "_METADATA_PAGE_SIZE", 1)
    team, port = Team(cluster, "own", "Role"), cleanup(ScriptedServer()).port
    for name in ("one", "two"):
        team.deploy(name, {"app": name}, port)

    def discover(*namespaces):
        settings = KubernetesDiscoverySettings(api_url=cluster.url, ca=cluster.ca.read_text(), namespaces=namespaces)
        return asyncio.run(list_workloads(settings, team.token))

    assert [found.key for found in once_allowed(lambda: discover("own"))] == [
        "own/deployment/one",
        "own/deployment/two",
    ]
    with pytest.raises(PlatformError, match="at the cluster scope"):
        discover()
    with pytest.raises(PlatformError, match='in the namespace "default"'):
        discover("own", "default")
    for name in ("one", "two"):
        team.finish_terminating(team.delete(name))
    wait_for(lambda: not discover("own"), "the pods to be removed", PATIENCE)


def test_models_appear_unasked_and_a_deleted_one_retires_while_a_crashing_one_pages(cluster, gpulse, cleanup):
    team, pager = Team(cluster, "inference", "ClusterRole"), cleanup(ScriptedServer({"/": "ok"}))
    chat, code, embed = (cleanup(ScriptedServer(recorded_vllm())).port for _ in range(3))
    team.deploy("chat-predictor", KSERVE, chat)
    team.deploy("ms-code", LLM_D, code)
    rule = {"kubernetes": {"api_url": cluster.url, "ca_file": str(cluster.ca), "token": team.token}}
    fleet = {"discover": [rule], "receivers": [{"name": "pager", "webhook": f"{pager.url}/"}]}
    gpulse.serve("up", "--no-agent", fleet=yaml.safe_dump(fleet))
    for name, owner in (("chat", "search"), ("code", "tools")):
        labels = gpulse.wait_for_item("endpoints", PATIENCE, name=name, state="serving")["labels"]
        assert (labels["team"], labels["namespace"]) == (owner, "inference")
        assert "pod-template-hash" not in labels

    team.deploy("embed", {"app": "embed"}, embed)
    gpulse.wait_for_item("endpoints", PATIENCE, name="embed", state="serving")

    terminating = team.delete("ms-code")
    team.set_status("chat-predictor", pod().start(20).exit(message=NO_FREE_MEMORY).wait())
    gpulse.wait_for_item("incidents", PATIENCE, rule="crash-loop", endpoint="chat")
    wait_for(lambda: any("crash-loop" in str(request.body) for request in pager.requests), "the page", PATIENCE)
    gpulse.wait_for_item("endpoints", PATIENCE, name="code", state="unknown")  # a poll has seen it terminate
    team.finish_terminating(terminating)
    wait_for(lambda: {item["name"] for item in gpulse.items("endpoints")} == {"chat", "embed"}, "retirement", PATIENCE)
    assert {incident["endpoint"] for incident in gpulse.items("incidents")} == {"chat"}
    assert not any('"code"' in str(request.body) for request in pager.requests)
