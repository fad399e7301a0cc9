"""A VMware ModelEndpoint in CrashLoopBackOff, with a real server and a real agent."""

import subprocess
import sys

from tests.support.kubernetes import NO_FREE_MEMORY, FakeCluster
from tests.support.nvml import FakeNvml, card
from tests.support.services import running, wait_for

FLEET = """
defaults: {{interval: 1s}}
endpoints:
  - name: chat
    probe: "off"
    kubernetes: {{api_url: "{url}", token: hush-hush, namespace: pais, selector: app=chat}}
"""


def test_a_crash_loop_names_its_cause_the_holder_and_the_new_model_endpoint(gpulse, tmp_path, cleanup):
    cluster = cleanup(FakeCluster())
    pod = cluster.pod(age=30, image="registry.example/engine/vllm:v0.32.0").start(30).exit().wait()
    pod.owned_by("ModelEndpoint", "pais.vmware.com/v1alpha1")
    pod.container["name"] = pod.state["name"] = "main"
    cluster.logs["chat-0/previous"] = NO_FREE_MEMORY
    holder = cleanup(running([sys.executable, "-c", "input()"], stdin=subprocess.PIPE))
    nvml = FakeNvml(tmp_path / "nvml")
    nvml.set_gpus([card(name="NVIDIA A40-24Q", total_mib=24576, reserved_mib=2048, processes=[(holder.pid, 3400)])])
    gpulse.serve("up", "--no-agent", fleet=FLEET.format(url=cluster.url))
    gpulse.start_agent(nvml)

    def with_holder():
        loops = (incident for incident in gpulse.items("incidents") if incident["rule"] == "crash-loop")
        return next((opened for opened in loops if f"pid {holder.pid}" in " ".join(opened["evidence"])), None)

    incident = wait_for(with_holder, "the crash loop to name who holds the memory", 90)
    assert (incident["cause"], incident["endpoint"], incident["node"]) == ("startup-free-memory", "chat", "gpu-1")
    assert incident["figures"]["max_utilization"] == 0.827
    setting = f"--gpu-memory-utilization={incident['figures']['safe_utilization']}"
    assert f'inferenceServerCustomization: {{cliArgs: ["{setting}"]}}' in incident["fix"]
    assert "create a new one" in incident["fix"]
    gpulse.wait_for_item("endpoints", name="chat", state="crash-looping")
    assert cluster.asked("log") == [cluster.asked("log")[0] | {"container": "main", "previous": "true"}]
    assert cluster.requests[0].headers["Authorization"] == "Bearer hush-hush" and "hush" not in gpulse.output
