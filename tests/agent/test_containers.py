import os
import subprocess
import sys

import pytest

from gpulse.agent.engines import network
from gpulse.agent.procfs import ProcFs
from gpulse.protocol.report import Route
from tests.agent.reports import engine_of
from tests.support.services import require_program, wait_for

ID = "0123456789abcdef" * 4


@pytest.fixture
def in_network():
    """Words that run a command in a new network, whose only interface is loopback with one more address on it."""
    unshare, ip = require_program("unshare", package="util-linux"), require_program("ip", package="iproute2")
    if os.geteuid() != 0 or subprocess.run([unshare, "--net", "--mount", "true"]).returncode != 0:
        pytest.skip("making a network namespace needs root with CAP_SYS_ADMIN")
    script = f'{ip} link set lo up && {ip} address add "$0"/32 dev lo && exec "$@"'
    return lambda address: [unshare, "--net", "sh", "-c", script, address]


def docker_proxy(stack, host_ip, host_port, container_ip, protocol="tcp"):
    words = (
        f"-proto {protocol} -host-ip {host_ip} -host-port {host_port} -container-ip {container_ip} -container-port 8000"
    )
    command = ["/usr/bin/docker-proxy", "-c", "read line", *words.split()]
    stack.enter_context(subprocess.Popen(command, executable="sh", stdin=subprocess.PIPE))


def test_two_containers_on_port_8000_have_different_routes(nvml, collector, vllm, in_network, stack):
    first, second, private = (
        vllm(host=host, port=8000, wrapper=in_network(f"198.51.100.{number}"))
        for number, host in ((2, "0.0.0.0"), (3, "0.0.0.0"), (4, "127.0.0.1"))
    )
    docker_proxy(stack, "127.0.0.1", 9001, "198.51.100.2")
    docker_proxy(stack, "::", 8001, "198.51.100.2")
    docker_proxy(stack, "0.0.0.0", 8001, "198.51.100.2")
    docker_proxy(stack, "0.0.0.0", 8002, "198.51.100.3", protocol="udp")
    report = collector().collect()
    engines = [engine_of(report, server) for server in (first, second, private)]
    assert {(engine.port, engine.listening, engine.own_network) for engine in engines} == {(8000, True, True)}
    assert [engine.routes for engine in engines] == [
        [Route(port=8001), Route(host="127.0.0.1", port=9001), Route(host="198.51.100.2", port=8000)],
        [Route(host="198.51.100.3", port=8000)],
        [],
    ]


def test_a_containers_network_is_seen_without_privilege(vllm, in_network):
    server = vllm(host="0.0.0.0", port=8000, wrapper=in_network("198.51.100.2"))
    code = f"""
import os
from pathlib import Path
from gpulse.agent.engines import network
from gpulse.agent.procfs import ProcFs
from gpulse.protocol.report import Route
os.setuid(65534)
proc = ProcFs(Path("/proc"))
assert network.sockets_of(proc, {server.pid}) is None
assert network.namespace_of(proc, {os.getpid()}) == network.namespace_of(proc, "self")
assert network.namespace_of(proc, {server.pid}) not in (None, network.namespace_of(proc, "self"))
assert [listener.port for listener in network.listeners(proc, {server.pid})] == [8000]
assert network.container_routes(proc, {server.pid}, "", 8000, []) == [Route(host="198.51.100.2", port=8000)]
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_containers_files_are_read_from_its_own_mounts(nvml, collector, vllm, in_network, tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/serve.yaml").write_text("max-num-seqs: 1")
    script = 'mount -t tmpfs none etc && echo "max-num-seqs: 2" > etc/real && ln -s "$PWD/etc/real" etc/serve.yaml'
    wrapper = ["unshare", "--mount", "sh", "-c", script + ' && exec "$@"', "sh"]
    server = vllm("--config", tmp_path / "etc/serve.yaml", wrapper=wrapper)
    agent = collector()
    assert wait_for(lambda: engine_of(agent.collect(), server), "the engine").flags["max-num-seqs"] == "2"


@pytest.mark.parametrize("host", ["", "0.0.0.0", "::"])
def test_a_wildcard_bind_is_every_address_of_the_node(host):
    assert network.node_routes(host, 8000) == [Route(host=None, port=8000)]


@pytest.mark.parametrize(
    ("cgroup", "container_id"),
    [
        (f"0::/system.slice/docker-{ID}.scope", ID),
        (f"5:cpu:/\n4:memory:/docker/{ID}\n0::/", ID),
        (f"0::/kubepods.slice/kubepods-pod1_2.slice/cri-containerd-{ID}.scope", ID),
        (f"4:memory:/kubepods/burstable/pod1-2/{ID}", ID),
        (f"0::/system.slice/containerd.service/kubepods-pod1.slice:cri-containerd:{ID}", ID),
        (f"0::/kubepods.slice/crio-{ID}.scope/container", ID),
        (f"0::/user.slice/user@1000.service/user.slice/libpod-{ID}.scope/container", ID),
        (f"0::/docker/{'f' * 64}/docker/{ID}", ID),
        (f"0::/machine.slice/libpod-conmon-{ID}.scope", None),
        ("0::/user.slice/user-1000.slice/session-3.scope", None),
    ],
)
def test_a_container_is_known_by_its_cgroup(tmp_path, cgroup, container_id):
    (tmp_path / "7").mkdir()
    (tmp_path / "7/cgroup").write_text(cgroup + "\n")
    assert ProcFs(tmp_path).container_id(7) == container_id
