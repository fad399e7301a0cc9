"""The kernel is played by files in a folder, so that no test has to run a machine out of memory."""

import shutil

import pytest

from gpulse.agent.procfs import HostPaths
from tests.agent.reports import engine_of

pytestmark = pytest.mark.usefixtures("nvml")

ROOT, CORE, NEIGHBOUR = 100, 101, 200
CONTAINER = f"/system.slice/docker-{'a' * 64}.scope"
SESSION = "/user.slice/user-1000.slice/session-3.scope"


class Kernel:
    def __init__(self, folder, cgroup, version, kmsg):
        self.roots = HostPaths(folder / "proc", folder / "cgroup", folder / "kmsg")
        self.cgroup, self.version, self.kills, self.counts = cgroup, version, 0, {}
        self.write(self.roots.proc / "stat", "btime 1700000000\n")
        self.write(self.roots.proc / "meminfo", "MemTotal:       1000 kB\nMemFree: 1 kB\nMemAvailable:    400 kB\n")
        self.write(self.roots.proc / "vmstat", "pgfault 5\noom_kill 0\n")
        self.boot("first-boot")
        if kmsg:
            self.write(self.roots.kmsg, "3,1,5,-;Out of memory: Killed process 100 (earlier) total-vm:1kB\n")
        for name in (cgroup, "/system.slice/other.service"):
            self.count(name, 0)
        self.write(self.folder(cgroup) / ("memory.max" if version == 2 else "memory.limit_in_bytes"), "8000\n")
        self.start(ROOT, 1, "python", "/bin/vllm", "serve", "m")
        self.start(CORE, ROOT, "VLLM::EngineCore")

    def write(self, path, text, mode="w"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            file.write(text)

    def boot(self, boot_id):
        self.write(self.roots.proc / "sys/kernel/random/boot_id", boot_id)

    def folder(self, cgroup):
        return self.roots.cgroup / ("" if self.version == 2 else "memory") / cgroup.lstrip("/")

    def count(self, cgroup, rise):
        file = "memory.events" if self.version == 2 else "memory.oom_control"
        for name in [cgroup, cgroup.rpartition("/")[0]][: self.version]:
            self.counts[name] = self.counts.get(name, 3) + rise
            self.write(self.folder(name) / file, f"oom_kill_disable 0\noom_kill {self.counts[name]}\n")

    def start(self, pid, parent, *arguments):
        folder = self.roots.proc / str(pid)
        self.write(folder / "stat", f"{pid} (a) b) S {parent} {ROOT} {'0 ' * 16}500 0 0\n")
        self.write(folder / "cmdline", "\0".join(arguments))
        self.write(folder / "cgroup", f"0::{self.cgroup}\n" if self.version == 2 else f"4:memory:{self.cgroup}\n0::/\n")
        self.write(self.folder(self.cgroup) / "cgroup.procs", f"{pid}\n", "a")

    def end(self, *pids):
        for pid in pids:
            shutil.rmtree(self.roots.proc / str(pid), ignore_errors=True)

    def oom_kill(self, pid, cgroup=None):
        self.kills += 1
        self.count(cgroup or self.cgroup, 1)
        self.write(self.roots.proc / "vmstat", f"oom_kill {self.kills}\n")
        if self.roots.kmsg.exists():
            victim = f"oom-kill:constraint=CONSTRAINT_MEMCG,task_memcg={cgroup or self.cgroup},task=py,pid={pid},uid=0"
            killed = f"Memory cgroup out of memory: Killed process {pid} (py (x)) total-vm:9kB, anon-rss:8kB"
            self.write(
                self.roots.kmsg, f"6,{self.kills}0,{2**60},-;{victim}\n3,{self.kills}1,{2**60},-;{killed}\n", "a"
            )
        self.end(pid)


@pytest.fixture
def node(tmp_path, collector):
    def make(cgroup=CONTAINER, version=2, kmsg=False, neighbour=False):
        kernel = Kernel(tmp_path, cgroup, version, kmsg)
        if neighbour:
            kernel.start(NEIGHBOUR, 1, "jupyter")
        agent = collector(roots=kernel.roots)
        assert not agent.collect().events
        return kernel, agent

    return make


def ending(kernel, agent):
    kernel.end(ROOT, CORE)
    [event] = [event for event in agent.collect().events if event.kind == "engine-exit"]
    return event


def test_the_hosts_memory_and_disks_are_reported(node):
    report = node()[1].collect()
    host = report.host
    assert (host.memory_total_bytes, host.memory_available_bytes, host.oom_kills) == (1024000, 409600, 0)
    assert (host.boot_id, host.disks[0].path) == ("first-boot", "/")
    assert 0 <= host.disks[0].free_bytes < host.disks[0].total_bytes
    assert "127.0.0.1" not in host.addresses
    assert report.engines[0].container_id == "a" * 64


@pytest.mark.parametrize(("kmsg", "victim"), [(True, (NEIGHBOUR, "py (x)")), (False, (None, None))])
def test_each_new_kill_is_one_event(node, kmsg, victim):
    kernel, agent = node(kmsg=kmsg)
    kernel.oom_kill(NEIGHBOUR, "/system.slice/other.service")
    agent.collect()
    report = agent.collect()
    assert [(event.pid, event.name) for event in report.events] == [victim]
    assert report.host.oom_kills == 1


@pytest.mark.parametrize("version", [1, 2])
def test_a_kill_in_the_engines_own_cgroup_is_its_own_though_the_server_lingers(node, version):
    kernel, agent = node(version=version)
    kernel.oom_kill(CORE)
    agent.collect()
    agent.collect()
    event = ending(kernel, agent)
    assert (event.cgroup_oom_kills, event.cgroup_memory_limit_bytes) == (1, 8000)


def test_an_ordinary_end_has_no_kills(node):
    event = ending(*node(kmsg=True))
    assert (event.cgroup_oom_kills, event.kernel_lines) == (0, [])


@pytest.mark.parametrize(
    ("victim", "cgroup", "kills"), [(ROOT, None, 1), (NEIGHBOUR, "/system.slice/other.service", None)]
)
def test_a_cgroup_that_goes_with_its_container_leaves_its_kills_in_the_parent(node, victim, cgroup, kills):
    kernel, agent = node()
    kernel.oom_kill(victim, cgroup)
    shutil.rmtree(kernel.folder(CONTAINER))
    assert ending(kernel, agent).cgroup_oom_kills == kills


@pytest.mark.parametrize(
    "setting",
    [{"cgroup": SESSION}, {"neighbour": True}, {"cgroup": SESSION, "kmsg": True}, {"neighbour": True, "kmsg": True}],
)
def test_a_neighbours_kill_in_a_shared_cgroup_is_not_the_engines(node, setting):
    kernel, agent = node(**setting)
    kernel.oom_kill(NEIGHBOUR)
    event = ending(kernel, agent)
    assert not event.cgroup_oom_kills
    assert event.kernel_lines == []


def test_a_kill_that_cost_the_engine_no_process_is_not_its_own(node):
    kernel, agent = node()
    kernel.oom_kill(NEIGHBOUR)
    agent.collect()
    agent.collect()
    assert ending(kernel, agent).cgroup_oom_kills == 0


def test_the_kernel_log_names_the_engine_even_in_a_shared_cgroup(node):
    kernel, agent = node(cgroup=SESSION, kmsg=True)
    kernel.oom_kill(NEIGHBOUR)
    kernel.oom_kill(CORE)
    event = ending(kernel, agent)
    assert [str(CORE) in line for line in event.kernel_lines] == [True, True]
    assert event.cgroup_oom_kills == 1


def test_a_kill_while_the_agent_was_away_is_found_in_the_kernel_log(node, collector):
    kernel, agent = node(kmsg=True)
    agent.close()
    kernel.oom_kill(ROOT)
    assert f"Killed process {ROOT} (py" in ending(kernel, collector(roots=kernel.roots)).kernel_lines[-1]


def test_after_a_reboot_the_same_pid_is_another_launch(node, collector):
    kernel, agent = node()
    [before] = agent.collect().engines
    agent.close()
    kernel.boot("second-boot")
    report = collector(roots=kernel.roots).collect()
    assert [event.engine.id for event in report.events] == [before.id]
    assert engine_of(report, before).id != before.id
