"""The DaemonSet and the optional role on a real kube-apiserver, and the unit's capabilities on real processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.real import kubernetes_lab
from tests.support.compose import ROOT
from tests.support.services import require_program, running, wait_for

pytestmark = [pytest.mark.real, pytest.mark.timeout(1200)]
STRICT_DRY_RUN = {"dryRun": "All", "fieldValidation": "Strict"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    kubernetes_lab.install()
    with kubernetes_lab.RealCluster(tmp_path_factory.mktemp("kubernetes")) as cluster:
        cluster.launch()
        yield cluster


def manifests(name):
    return list(yaml.safe_load_all((ROOT / "deploy" / name).read_text()))


def dry_run(cluster, path, manifest):
    answer = cluster.admin.post(path, json=manifest, params=STRICT_DRY_RUN)
    assert (answer.status_code, answer.headers.get("Warning")) == (201, None), answer.text


def may(cluster, account, verb, resource):
    spec = {"user": f"system:serviceaccount:{account}", "resourceAttributes": {"verb": verb, "resource": resource}}
    answer = cluster.admin.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", json={"spec": spec})
    return answer.json()["status"]["allowed"]


def test_the_daemonset_and_its_pod_pass_a_strict_dry_run(cluster):
    namespace, account, daemons = manifests("kubernetes-agent.yaml")
    cluster.create(None, namespace)
    cluster.create("gpulse-agent", account)
    dry_run(cluster, "/apis/apps/v1/namespaces/gpulse-agent/daemonsets", daemons)

    runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
    cluster.admin.post("/apis/node.k8s.io/v1/runtimeclasses", json=runtime).raise_for_status()
    pod = daemons["spec"]["template"] | {"metadata": {"name": "agent"}}
    dry_run(cluster, "/api/v1/namespaces/gpulse-agent/pods", pod)
    assert not may(cluster, "gpulse-agent:gpulse-agent", "get", "nodes")


def test_beyond_its_namespace_the_servers_account_may_only_get_nodes(cluster):
    cluster.create(None, {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "inference"}})
    for manifest in manifests("kubernetes-rbac.yaml"):
        cluster.create(None if manifest["kind"].startswith("Cluster") else "inference", manifest)
    wait_for(lambda: may(cluster, "inference:gpulse", "get", "nodes"), "the role to take effect", 180)
    for verb, resource in (("list", "nodes"), ("patch", "nodes"), ("list", "pods"), ("get", "secrets")):
        assert not may(cluster, "inference:gpulse", verb, resource)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can hand out capabilities")
def test_with_the_units_capabilities_a_plain_user_reads_an_engine_in_another_mount_namespace(tmp_path, cleanup):
    (tmp_path / "config.yaml").write_text("port: 8000")
    engine = cleanup(running(["unshare", "--mount", "sleep", "600"], env=os.environ | {"MARK": "mine"}))
    wait_for(lambda: Path(f"/proc/{engine.pid}/comm").read_text() == "sleep\n", "the engine to start")
    unit = (ROOT / "deploy/gpulse-agent.service").read_text()
    granted = re.search(r"^AmbientCapabilities=(.*)", unit, re.MULTILINE)[1].lower().replace("cap_", "+").split()
    user = [require_program("setpriv", package="util-linux"), "--reuid=65534", "--regid=65534", "--clear-groups"]
    capabilities = [f"--{kind}-caps={','.join(granted)}" for kind in ("inh", "ambient")]
    script = f"""
import pathlib, time
from gpulse.agent.engines.files import ProcessFiles
from gpulse.agent.procfs import ProcFs
proc = ProcFs(pathlib.Path("/proc"))
files = ProcessFiles(proc, {engine.pid}, time.time())
print(proc.environment({engine.pid}).get("MARK"), files.read("{tmp_path}/config.yaml"))
"""
    result = subprocess.run([*user, *capabilities, sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("mine port: 8000\n", "")
