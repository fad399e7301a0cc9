import os
import signal

import psutil
import pytest

from gpulse.agent.engines import orphans
from tests.support.nvml import card
from tests.support.services import wait_for
from tests.support.vllm_process import IDLE, LISTEN

HELPER = "helper = subprocess.Popen(['sleep', '3600'])\n" + LISTEN


def hold(nvml, *pids):
    nvml.set_gpus([card(processes=[(pid, 100) for pid in pids])])


def flags(agent):
    return [process.orphaned for process in agent.collect().gpus[0].processes]


def kill_only(pid):
    children = psutil.Process(pid).children()
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: all(child.ppid() != pid for child in children), "its children to be adopted")


def test_the_members_of_an_ended_launch_are_orphans_once_a_shutdown_would_be_over(nvml, collector, vllm, monkeypatch):
    server, agent = vllm(code=HELPER), collector()
    hold(nvml, *(child.pid for child in psutil.Process(server.pid).children()), os.getpid())
    assert flags(agent) == [False, False, False]
    kill_only(server.pid)
    assert sorted(flags(agent), key=str) == [False, None, None]
    monkeypatch.setattr(orphans, "GRACE_SECONDS", 0)
    assert sorted(flags(agent)) == [False, True, True]
    monkeypatch.setattr(orphans, "GRACE_SECONDS", 15)
    agent.close()
    assert sorted(flags(collector())) == [False, True, True]


@pytest.mark.parametrize("title", ["VLLM::EngineCore", "VLLM::Worker_TP1", "sglang::scheduler_TP0"])
def test_an_agent_that_starts_after_the_fact_knows_an_orphan_by_its_title(nvml, collector, vllm, title):
    server = vllm(title=title)
    hold(nvml, server.core_pid)
    kill_only(server.pid)
    assert flags(collector()) == [True]


@pytest.mark.parametrize(
    "options",
    [
        {"launcher": ["-m", "my_app"]},
        {"launcher": ["-m", "my_app"], "title": "VLLM::Worker_TP0"},
        {"launcher": ["-m", "my_app"], "title": "sglang::scheduler"},
        {"launcher": ["-m", "vllm.entrypoints.cli.main", "serve", "m", "--headless"], "title": "VLLM::Worker_TP9"},
    ],
)
def test_the_children_of_a_script_or_of_a_headless_rank_are_not_orphans(nvml, collector, vllm, options):
    hold(nvml, vllm(code=IDLE, **options).core_pid)
    assert not any(flags(collector()))


def test_a_rank_that_ray_or_torchrun_started_in_its_own_group_is_not_an_orphan(nvml, collector, vllm, stack):
    code = "subprocess.Popen(['VLLM::Worker_TP1', '60'], executable='sleep', process_group=0)\nready()"
    starter = vllm(launcher=["-m", "my_app"], title="idle", code=code)
    [rank] = [child for child in psutil.Process(starter.pid).children() if child.pid != starter.core_pid]
    stack.callback(rank.kill)
    hold(nvml, rank.pid)
    assert flags(collector()) == [None]


def test_a_scripts_second_engine_is_not_orphaned_by_the_end_of_its_first(nvml, collector, vllm, monkeypatch):
    monkeypatch.setattr(orphans, "GRACE_SECONDS", 0)
    code = "subprocess.Popen(['VLLM::EngineCore', '60'], executable='sleep')\nready()"
    script, agent = vllm(launcher=["-m", "my_app"], code=code), collector()
    hold(nvml, *(child.pid for child in psutil.Process(script.pid).children() if child.pid != script.core_pid))
    agent.collect()
    os.kill(script.core_pid, signal.SIGKILL)
    wait_for(lambda: psutil.Process(script.core_pid).status() == "zombie", "the first core to die")
    assert not any(flags(agent))
