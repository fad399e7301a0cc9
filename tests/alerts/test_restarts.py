from types import SimpleNamespace

import pytest

from gpulse.clients.health_check import Health
from gpulse.common.sizes import GIB
from gpulse.protocol.report import GpuBeforeExit
from tests.diagnosis.samples import STATS, WRAPPER
from tests.support.rig import gpu, process

CUDA_OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
KERNEL_KILL = "Memory cgroup out of memory: Killed process 1001 (VLLM::EngineCore)"


@pytest.fixture
def scene(rig):
    node, server = rig.node(), rig.endpoint()
    node.gpus = [gpu()]
    scene = SimpleNamespace(node=node, server=server, engine=node.launch())

    def crash(**evidence):
        node.end(scene.engine, was_ready=True, **evidence), server.close_port()

    def come_back():
        scene.engine, server.health, server.tokens = node.launch(age=0), Health.OK, 0

    scene.crash, scene.come_back, server.tokens = crash, come_back, 1000
    rig.run(20)
    return scene


def test_a_cuda_oom_opens_at_once_with_the_log_and_who_held_the_card(rig, scene):
    holders = [process(70, scene.engine), process(8, name="python train.py", pid=7)]
    scene.crash(log_lines=[CUDA_OOM, "Shutting down"], cards=[GpuBeforeExit(uuid="GPU-0", processes=holders)])
    rig.run(5)
    [incident] = rig.open()
    assert (incident.rule, incident.cause, incident.endpoint, incident.gpu) == (
        "oom-restart",
        "oom-runtime",
        "chat",
        "GPU-0",
    )
    assert (incident.log_lines, incident.figures["tried_gib"]) == ([CUDA_OOM, "Shutting down"], 2)
    assert "python train.py (pid 7) with 8.0 GiB" in incident.evidence[-1]


@pytest.mark.parametrize(
    "evidence", [{"kernel_lines": [KERNEL_KILL]}, {"cgroup_oom_kills": 1, "cgroup_memory_limit_bytes": 16 * GIB}]
)
def test_a_kernel_kill_is_host_ram_and_not_the_card(rig, scene, evidence):
    scene.crash(**evidence)
    rig.run(5)
    assert rig.ever() == [("oom-restart", "host-oom-kill")]
    assert "host RAM" in rig.open()[0].summary


def test_it_resolves_after_ten_stable_minutes_and_is_counted_once_although_probes_saw_it_too(rig, scene):
    scene.crash(log_lines=[CUDA_OOM])
    rig.run(20)
    scene.come_back()
    assert 600 <= rig.seconds_until(lambda: not rig.open(), limit=700, step=10) <= 620
    assert rig.ever() == [("oom-restart", "oom-runtime")]


def test_another_crash_joins_the_incident_and_starts_the_ten_minutes_again(rig, scene):
    for _ in range(2):
        scene.crash(log_lines=[CUDA_OOM]), scene.come_back()
        rig.run(400, step=10)
    assert (len(rig.open()), rig.ever()) == (1, [("oom-restart", "oom-runtime")])


def test_an_engine_that_stays_down_is_not_stable(rig, scene):
    scene.crash(log_lines=[CUDA_OOM])
    rig.run(4000, step=100)
    assert (len(rig.open("oom-restart")), rig.open("engine-restart")) == (1, [])


@pytest.mark.parametrize("log_lines", [[], ["Shutting down"], [CUDA_OOM, STATS], [WRAPPER]])
def test_with_no_evidence_of_memory_it_is_an_engine_restart(rig, scene, log_lines):
    scene.crash(log_lines=log_lines), scene.come_back()
    rig.run(60)
    assert rig.ever() == [("engine-restart", "unknown")]
    assert rig.open()[0].figures == {"restarts": 1}


def test_any_other_crash_is_explained_from_its_log_and_a_restart_by_hand_keeps_that(rig, scene):
    (
        scene.crash(log_lines=["CUDA error: an illegal memory access was encountered", "EngineDeadError"]),
        scene.come_back(),
    )
    rig.run(30)
    scene.crash(), scene.come_back()
    rig.run(30)
    assert rig.ever() == [("engine-restart", "illegal-memory-access")]


def test_the_fix_is_computed_from_the_launch_and_written_in_the_endpoints_form(rig, scene):
    rig.endpoint(fixes_as="kubernetes")
    scene.crash(log_lines=[CUDA_OOM, STATS, "EngineDeadError"])
    rig.run(5)
    assert rig.open()[0].snippet == 'args: ["--gpu-memory-utilization=0.87"]'


def test_an_engine_that_vanished_with_no_event_is_an_engine_restart(rig, scene):
    scene.node.engines.clear(), scene.come_back()
    rig.run(60)
    assert rig.ever() == [("engine-restart", "unknown")]


def test_an_engine_that_nobody_watches_is_reported_too(rig):
    node = rig.node()
    engine = node.launch()
    rig.run(10)
    node.end(engine, log_lines=[CUDA_OOM])
    rig.run(10)
    assert [(incident.rule, incident.endpoint, incident.node) for incident in rig.open()] == [
        ("oom-restart", None, "gpu-1")
    ]
    rig.run(620, step=10)
    assert (rig.open(), len(rig.ever())) == ([], 1)


def test_an_old_exit_replayed_from_the_spool_opens_nothing(rig):
    node = rig.node()
    node.end(node.launch(), log_lines=[CUDA_OOM])
    spooled, node.events = node.report(), []
    rig.run(900, step=100)
    node.send(spooled)
    rig.run(10)
    assert rig.ever() == []


def test_with_no_agent_a_counter_reset_is_an_engine_restart(rig):
    server = rig.endpoint()
    server.tokens = 1000
    rig.run(20)
    server.tokens = 0
    rig.run(10)
    assert rig.ever() == [("engine-restart", "unknown")]


@pytest.mark.parametrize("other_start", [1000, 1999, 2001])
def test_a_balancer_that_alternates_between_two_processes_is_not_restarting(rig, other_start):
    server = rig.endpoint()
    for started_at, tokens in [(2000, 50), (other_start, 900)] * 4:
        server.metrics_fields, server.tokens = {"process_started_at": started_at}, tokens
        rig.run(10)
    assert rig.ever() == []


def test_an_engine_that_its_supervisor_stopped_has_not_crashed_however_often(rig):
    node = rig.node()
    rig.endpoint().close_port()
    for _ in range(4):
        engine = node.launch(age=0, listening=False)
        rig.run(20)
        node.end(engine, stopped_on_purpose=True)
    rig.run(90)
    assert (rig.state(), rig.ever()) == ("down", [("endpoint-down", "connection-refused")])
