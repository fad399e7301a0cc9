"""From the real agent, through the real server, to a state or an incident."""

from gpulse.simulator.engine import SimulatedVllm
from tests.agent.supervised import OPENING, READY
from tests.support.docker_daemon import DockerDaemon

FLEET = """
defaults: {{interval: 1s, stuck_after: 2s}}
alerts: {{pending: 0s, group_wait: 0s}}
endpoints: [{{name: chat, url: "{url}", node: gpu-1}}]
"""


def test_a_containers_oom_and_a_frozen_engine_reach_the_server(gpulse, nvml, stack):
    daemon, engine = stack.enter_context(DockerDaemon()), SimulatedVllm().start()
    stack.callback(engine.stop)
    container = daemon.create().start(OPENING, READY)
    gpulse.env["DOCKER_HOST"] = daemon.host
    gpulse.serve("up", "--no-agent", fleet=FLEET.format(url=engine.url))
    gpulse.start_agent(nvml, "--docker", "--probe-url", engine.url)
    gpulse.wait_for_item("nodes", name="gpu-1")
    gpulse.wait_for_item("endpoints", name="chat", state="serving")

    engine.set_frozen(True)
    container.oom()
    container.die(137)
    container.start()
    assert gpulse.wait_for_item("incidents", rule="oom-restart")["node"] == "gpu-1"
    gpulse.wait_for_item("endpoints", name="chat", state="stuck")
    assert not any(word in gpulse.output for word in ("Traceback", "key-1234"))
