import json

from gpulse.simulator.runpod import EXITED, OLD_PYTORCH, OLD_VLLM, STARTED, TOKENIZER_ERROR, downloading
from tests.support.runpod import CANCEL, KEY, RUN, STATUS, FakeRunPod
from tests.support.services import wait_for

LOGS = {"download": downloading(31), "tokenizer": TOKENIZER_ERROR, "old-vllm": OLD_VLLM}


def test_a_job_that_queues_behind_healthy_looking_workers_gets_its_cause_and_its_cost(gpulse, cleanup):
    runpods = {name: cleanup(FakeRunPod()) for name in (*LOGS, "rtx-5090", "probed")}
    for name, log in LOGS.items():
        runpods[name].show(waiting=1, log=log, running=1, idle=2)
    runpods["rtx-5090"].show(waiting=1, log=OLD_PYTORCH, system=[STARTED, EXITED] * 3, running=1)
    endpoints = [{"name": name, "runpod": runpod.settings()} for name, runpod in runpods.items()]
    probed = runpods.pop("probed")
    probed.routes |= {RUN: {"id": "job-1", "status": "IN_QUEUE"}, STATUS: {"id": "job-1", "status": "COMPLETED"}}
    endpoints[-1]["runpod"]["daily_probe_budget"] = 1
    timing = {"interval": "1s", "stuck_after": "1s", "start_timeout": "2s"}
    gpulse.serve("up", "--no-agent", fleet=json.dumps({"defaults": timing, "endpoints": endpoints}))

    for name, cause, advice in (
        ("download", "slow-start", "HF_HOME=/runpod-volume"),
        ("tokenizer", "tokenizer-error", "TOKENIZER_MODE"),
        ("old-vllm", "model-arch-unsupported", "Upgrade vLLM from 0.7.3 to 0.8.0"),
    ):
        incident = gpulse.wait_for_item("incidents", rule="stuck-queue", endpoint=name, cause=cause)
        assert advice in incident["fix"]
        assert incident["figures"]["cost_so_far"] > 0
        assert "none taken or finished since" in incident["evidence"][0]
        assert any("queueing itself is not" in line for line in incident["evidence"])
    incident = gpulse.wait_for_item("incidents", rule="crash-loop", cause="gpu-arch-unsupported")
    assert "CUDA 12.8 or later. The driver is fine" in incident["fix"]
    assert len(gpulse.items("incidents")) == 4

    page = gpulse.request("GET", "/endpoints/tokenizer").text
    assert "Spent today" in page
    assert "load tokenizer for" in page
    assert not any(secret in page + gpulse.output for secret in (KEY, "simulated-hub-token"))
    assert {request.method for runpod in runpods.values() for request in runpod.requests} == {"GET"}
    wait_for(lambda: STATUS in probed.paths, "the probe job to be polled")
    assert (probed.paths.count(RUN), CANCEL in probed.paths) == (1, False)

    runpods["download"].finish(completed=1)
    runpods["download"].show(idle=3)
    gpulse.wait_for_item("incidents", endpoint="download", state="resolved")
    gpulse.wait_for_item("endpoints", name="download", state="scaled-to-zero")
