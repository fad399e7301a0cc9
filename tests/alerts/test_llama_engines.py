"""What the server makes of an agent's reports of llama.cpp and Ollama."""

import pytest

from endpoints.memory.restart_checks import check_restarts
from endpoints.snapshot_loader import load_snapshot
from gpulse.clients.health_check import ServerIdentity
from gpulse.protocol.report import EngineExitEvent, RunnerCrash
from tests.support.rig import gpu, process

KINDS = ["ollama", "llama.cpp"]
OOM_KILL = "Out of memory: Killed process 7 (ollama) total-vm:100kB, anon-rss:90kB"


def serve(rig, kind):
    node = rig.node()
    engine = node.launch(kind=kind, model=None, version="0.24.0")
    node.gpus = [gpu(processes=[process(78, engine, name="ollama")])]
    rig.endpoint().identity = ServerIdentity(engine=kind, models=["chat:latest"])
    rig.run(120)
    return node, engine


def crash(rig, node, engine, **evidence):
    at = rig.now.timestamp()
    node.events.append(EngineExitEvent(id=f"exit-{at}", at=at, engine=engine, runner=RunnerCrash(pid=7), **evidence))
    rig.run(10)


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_linked_to_its_gpu_and_gets_none_of_vllms_checks(rig, kind):
    node, _ = serve(rig, kind)
    snapshot = load_snapshot(rig.now)
    assert [held.uuid for held in snapshot.endpoints[0].gpus] == ["GPU-0"]
    [row] = check_restarts(snapshot, "")
    assert row.describe().reason == f"Cannot tell: it runs {kind}, whose memory gpulse does not model."
    node.gpus = [gpu()]  # the model is unloaded
    rig.run(120)
    assert rig.open() == []


@pytest.mark.parametrize(("kind", "severity"), [("ollama", "warning"), ("llama.cpp", "critical")])
@pytest.mark.parametrize("evidence", [{"log_lines": ["CUDA error: out of memory"]}, {"kernel_lines": [OOM_KILL]}])
def test_a_runners_crash_is_explained_without_vllms_advice_and_resolves(rig, kind, severity, evidence):
    crash(rig, *serve(rig, kind), was_ready=True, **evidence)
    [incident] = rig.open()
    assert (incident.rule, incident.severity, incident.endpoint) == ("oom-restart", severity, "chat")
    assert incident.summary.startswith("chat lost a model's runner. ")
    advice = incident.fix + incident.snippet
    assert not [word for word in ("vLLM", "gpu-memory-util", "max-num", "max-model", "offload-gb") if word in advice]
    rig.run(900, step=30)
    assert rig.open() == []


def test_runners_that_fail_to_load_are_no_crash_loop_and_do_not_explain_the_servers_exit(rig):
    node = rig.node()
    engine = node.launch(kind="ollama", model=None)
    for _ in range(4):
        crash(rig, node, engine, was_ready=False)
    [incident] = rig.open()
    assert (incident.rule, incident.summary) == ("engine-restart", "Ollama (port 8000) lost a model's runner")
    node.engines.clear()
    rig.run(40)
    assert rig.open()[0].summary == "Ollama (port 8000) exited or restarted"
