"""Latency advice names the flags of the release that the replicas run."""

import pytest

from endpoints.latency.explain import advice
from endpoints.latency.explain.inputs import Comparison
from gpulse.diagnosis import engine_settings
from gpulse.diagnosis.changes import Advice
from tests.support.busy_server import BusyServer


def test_a_renamed_flag_is_spelt_for_the_release():
    change = Advice("Change the backend.", {"attention-backend": "FLASHINFER"})
    assert advice.spell(change, Comparison((), version="0.10.0")).endswith("Set `VLLM_ATTENTION_BACKEND=FLASHINFER`.")
    assert advice.spell(change, Comparison((), version="0.32.0")).endswith("Set `--attention-backend FLASHINFER`.")


@pytest.mark.parametrize(("added_in", "is_advised"), [("0.32.0", True), ("0.33.0", False)])
def test_a_flag_that_the_replicas_release_lacks_is_not_advised(rig, monkeypatch, added_in, is_advised):
    monkeypatch.setitem(engine_settings.history("vllm"), "kv-cache-dtype", [added_in])
    server = BusyServer(rig, "http://chat:8000")  # it runs 0.32.0
    rig.endpoint("chat", "http://chat:8000")
    server.kv_usage, server.preemptions_per_second = 0.98, 0.2
    rig.run(600, 60)
    [incident] = rig.open("kv-pressure")
    assert ("--kv-cache-dtype" in incident.fix) == is_advised
