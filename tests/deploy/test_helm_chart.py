import os
import re
import subprocess
import sys

import pytest
import yaml

from gpulse import environment
from gpulse.fleetfile.fleet_file import read_fleet_file
from tests.deploy.test_files import parsed
from tests.support.helm import CHART, DISTRIBUTED, ONLY_RBAC, by_name, helm, pod_of, render

EXTRAS = {
    "ingress": {"enabled": True, "host": "gpulse.example", "tlsSecret": "tls"},
    "serviceMonitor": {"enabled": True},
    "oidc": {"issuer": "https://id.example", "clientId": "123", "groupRoles": {"a: $(b)": "admin", "c": "viewer"}},
    "existingSecret": "mine",
}


@pytest.fixture(scope="module")
def default():
    return render()


@pytest.fixture(scope="module")
def everything():
    return render(DISTRIBUTED | EXTRAS)


def variables(workload):
    return {
        entry["name"]: entry.get("value") or entry["valueFrom"] for entry in pod_of(workload)["containers"][0]["env"]
    }


def of_kind(manifests, *kinds):
    return [manifest for manifest in manifests.values() if manifest["kind"] in kinds]


def fleet_of(manifests):
    return manifests["ConfigMap/gpulse-fleet"]["data"]["fleet.yaml"]


@pytest.mark.parametrize("values", [None, DISTRIBUTED | EXTRAS])
def test_helm_lint_has_no_warning(values):
    result = helm("lint", "--strict", CHART, values=values)
    assert result.returncode == 0, result.stdout


def test_every_container_runs_a_command_that_exists_and_gets_no_service_links(default, everything):
    for workload in of_kind(default | everything, "Deployment", "DaemonSet", "Job"):
        pod = pod_of(workload)
        assert pod["enableServiceLinks"] is False
        for container in pod.get("initContainers", []) + pod["containers"]:
            parsed(container["args"])
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert {mount["name"] for mount in container["volumeMounts"]} <= {item["name"] for item in pod["volumes"]}


def test_the_embedded_server_and_beat_never_run_twice(default, everything):
    for workload in (default["Deployment/gpulse"], everything["Deployment/gpulse-beat"]):
        assert (workload["spec"]["replicas"], workload["spec"]["strategy"]) == (1, {"type": "Recreate"})


def test_only_the_embedded_server_starts_although_its_fleet_fails(default, everything):
    embedded, web = (pod_of(found) for found in (default["Deployment/gpulse"], everything["Deployment/gpulse-web"]))
    assert [parsed(pod["initContainers"][0]["args"])["alert_on_error"] for pod in (embedded, web)] == [True, False]


def test_a_worker_is_not_restarted_for_a_failed_health_check(everything):
    (worker,) = pod_of(everything["Deployment/gpulse-worker"])["containers"]
    assert [key for key in worker if key.endswith("Probe")] == ["readinessProbe"]


def test_the_daemonset_takes_no_gpu_and_no_api_right_and_keeps_its_key_on_the_host(default):
    pod = pod_of(default["DaemonSet/gpulse-agent"])
    (container,) = pod["containers"]
    assert pod["automountServiceAccountToken"] is False
    assert {name for asked in container["resources"].values() for name in asked} == {"cpu", "memory"}

    (writable,) = (mount for mount in container["volumeMounts"] if not mount.get("readOnly"))
    assert str(parsed(container["args"])["state_dir"]) == writable["mountPath"]
    assert "hostPath" in next(volume for volume in pod["volumes"] if volume["name"] == writable["name"])


def test_each_operator_gets_the_node_selector_that_it_pauses():
    manifests = render({"agent": {"nodeSelector": {"gpu": True}}})
    new, old = (pod_of(manifests[f"DaemonSet/gpulse-{name}"]) for name in ("agent", "agent-legacy"))
    assert (new["nodeSelector"], "affinity" in new) == ({"gpu": "true", "nvidia.com/gpu.deploy.client": "true"}, False)
    assert old["nodeSelector"] == {"gpu": "true", "nvidia.com/gpu.deploy.operator-validator": "true"}
    (term,) = old["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert term["matchExpressions"] == [{"key": "nvidia.com/gpu.deploy.client", "operator": "DoesNotExist"}]


def test_a_bad_fleet_fails_a_hook_that_cannot_touch_the_servers_data(tmp_path):
    database = {"name": "GPULSE_DATABASE_URL", "value": "postgresql://127.0.0.1:1/real"}
    manifests = render({"fleet": {"receivers": [{"name": "ops", "slack": "${UNSET}"}]}, "server": {"env": [database]}})
    job = manifests["Job/gpulse-check"]
    assert job["metadata"]["annotations"]["helm.sh/hook"] == "pre-upgrade"
    assert not manifests["Service/gpulse"]["spec"]["selector"].items() <= job["metadata"]["labels"].items()
    assert not any("persistentVolumeClaim" in volume for volume in pod_of(job)["volumes"])

    (container,) = pod_of(job)["containers"]
    (tmp_path / "fleet.yaml").write_text(manifests["ConfigMap/gpulse-check"]["data"]["fleet.yaml"])
    arguments = [word.replace("/etc/gpulse/fleet", str(tmp_path)) for word in container["args"]]
    env = {entry["name"]: entry["value"] for entry in container["env"]} | {"GPULSE_DATA_DIR": str(tmp_path / "data")}
    command = [sys.executable, "-P", "-m", "gpulse", *arguments]
    result = subprocess.run(command, env=env | {"PATH": os.defpath}, capture_output=True, text=True)
    assert (result.returncode, "UNSET" in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize("release", ["1.monitoring", "m" * 53])
def test_any_release_name_gives_valid_names_that_agents_can_reach(release):
    manifests = by_name(helm("template", release, CHART).stdout)
    for manifest in of_kind(manifests, "Service", "Job", "Deployment"):
        assert re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", manifest["metadata"]["name"])
    (service,) = of_kind(manifests, "Service")
    for daemons in of_kind(manifests, "DaemonSet"):
        url = f"http://{service['metadata']['name']}.default.svc:8470"
        assert f"--server={url}" in pod_of(daemons)["containers"][0]["args"]


def test_image_values_are_taken_as_other_charts_take_them():
    pod = pod_of(
        render({"image": {"registry": "r.example/", "pullSecrets": ["a", {"name": "b"}]}})["Deployment/gpulse"]
    )
    assert pod["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]
    assert pod["containers"][0]["image"].startswith("r.example/gpulse:")


def test_on_gke_the_agent_loads_the_hosts_libraries():
    daemons = render({"agent": {"platform": "gke"}})["DaemonSet/gpulse-agent"]
    pod = pod_of(daemons)
    assert ("runtimeClassName" in pod, pod["containers"][0]["securityContext"]["privileged"]) == (False, True)
    assert variables(daemons)["LD_LIBRARY_PATH"] == pod["containers"][0]["volumeMounts"][-1]["mountPath"] + "/lib64"


def test_with_an_existing_secret_each_rendering_is_the_same_and_tokens_match(everything):
    assert render(DISTRIBUTED | EXTRAS) == everything
    web, agent = (variables(everything[name]) for name in ("Deployment/gpulse-web", "DaemonSet/gpulse-agent"))
    (scrape,) = everything["ServiceMonitor/gpulse"]["spec"]["endpoints"]
    assert web["GPULSE_ENROLMENT_TOKEN"] == agent["GPULSE_TOKEN"]
    assert web["GPULSE_METRICS_TOKEN"]["secretKeyRef"] == scrape["authorization"]["credentials"]


def test_the_server_reads_the_ingresss_url_and_the_oidc_values(everything, monkeypatch):
    web = variables(everything["Deployment/gpulse-web"])
    assert web["GPULSE_OIDC_GROUP_ROLES"] == "a: $$(b)=admin,c=viewer"  # Kubernetes would expand $(b)
    for name, value in web.items():
        if isinstance(value, str):
            monkeypatch.setenv(name, value.replace("$$", "$"))
    oidc = environment.oidc()
    assert environment.public_url() == "https://gpulse.example"
    assert (oidc.client_id, oidc.group_roles) == ("123", EXTRAS["oidc"]["groupRoles"])


def test_the_fleet_is_a_valid_file_with_discovery_and_its_change_rolls_the_pod(default, tmp_path):
    fleet = {"endpoints": [{"name": "chat", "url": "http://chat:8000", "api_key": "${KEY}"}]}
    changed = render({"fleet": fleet, "rbac": {"namespaces": ["a"]}})
    assert yaml.safe_load(fleet_of(default)) == {"discover": [{"kubernetes": {}}]}
    assert yaml.safe_load(fleet_of(changed)) == fleet | {"discover": [{"kubernetes": {"namespaces": ["a"]}}]}
    before, after = (manifests["Deployment/gpulse"]["spec"]["template"] for manifests in (default, changed))
    assert before["metadata"] != after["metadata"]
    for manifests in (default, changed):
        (tmp_path / "fleet.yaml").write_text(fleet_of(manifests))
        read_fleet_file(tmp_path / "fleet.yaml", {"KEY": "secret"})


def test_the_fleets_own_kubernetes_rule_replaces_the_charts():
    fleet = {"discover": [{"kubernetes": {"selector": "team=a"}}]}
    assert yaml.safe_load(fleet_of(render({"fleet": fleet}))) == fleet


def test_a_server_elsewhere_can_get_only_the_roles_or_only_the_agents():
    roles = render(ONLY_RBAC | {"rbac": {"namespaces": ["a"], "nodes": False}})
    assert {manifest["kind"] for manifest in roles.values()} == {"ServiceAccount", "Role", "RoleBinding"}
    outside = {"server": {"enabled": False}, "rbac": {"create": False}, "existingSecret": "mine"}
    agents = render(outside | {"agent": {"server": "https://gpulse.example"}})
    assert set(agents) == {"ServiceAccount/gpulse-agent", "DaemonSet/gpulse-agent", "DaemonSet/gpulse-agent-legacy"}
    assert "--server=https://gpulse.example" in pod_of(agents["DaemonSet/gpulse-agent"])["containers"][0]["args"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"server": {"replicas": 2}}, "replicas"),
        ({"server": {"publicUrl": "https://example.org/gpulse"}}, "publicUrl"),
        ({"server": {"enabled": False}}, "agents need agent.server"),
        ({"distributed": {"enabled": True}}, "database-url and redis-url"),
        ({"serviceAccount": {"create": False}}, "needs serviceAccount.name"),
        ({"fleet": {"discover": ["kubernetes"]}}, "must be a mapping"),
        ({"ingress": {"enabled": True}}, "needs ingress.host"),
        ({"agent": {"platform": "other"}}, "needs agent.nodeSelector"),
        ({"oidc": EXTRAS["oidc"]}, "needs an Ingress or server.publicUrl"),
    ],
)
def test_bad_values_are_refused_with_their_cause(values, cause):
    result = helm("template", "gpulse", CHART, values=values)
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
