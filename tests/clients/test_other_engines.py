import json

import pytest

from gpulse.clients.engines.sglang_metrics import parse_metrics
from gpulse.clients.health_check import Health, ServerIdentity
from tests.clients.test_health_check import check
from tests.support.other_servers import LLAMA_CPP, MODELS, NIM, OLLAMA, SGLANG, TGI, TRITON, fixture
from tests.support.scripted_server import HANG, recorded, recorded_vllm

KNOWN_LLAMA = {"known": ServerIdentity(engine="llama.cpp"), "identify": False, "deadline_seconds": 0.3}


def test_of_sglangs_settings_only_its_fraction_and_pool_are_kept():
    result, _ = check(SGLANG)
    assert (result.metrics.memory_utilization, result.metrics.kv_tokens, result.metrics.kv_usage) == (0.84, 900, 0.5)
    assert "hunter2" not in result.model_dump_json()


def test_an_old_sglang_without_metrics_and_a_tgi_before_its_first_request_are_recognised():
    result, _ = check({"/v1/models": MODELS, "/get_server_info": SGLANG["/server_info"]})
    assert (result.identity.engine, result.metrics.loads, result.metrics.memory_utilization) == ("sglang", {}, 0.84)
    assert check(TGI | {"/metrics": ""})[0].identity.engine == "tgi"


@pytest.mark.parametrize("owner", ["sglang", "llamacpp", "vllm"])
def test_a_paid_service_that_names_an_engine_as_the_owner_is_not_taken_for_it(owner):
    assert check({"/v1/models": {"data": [{"id": "m", "owned_by": owner}]}})[0].identity.engine == "openai"


def test_a_frozen_scheduler_hides_its_settings_but_not_its_queue():
    result, _ = check(SGLANG | {"/server_info": HANG}, deadline_seconds=1)
    assert (result.health, result.metrics.total("waiting"), result.metrics.memory_utilization) == (Health.OK, 5, None)


def test_sglangs_tokens_move_before_a_long_request_ends():
    page = "sglang:generation_tokens_total 100\nsglang:time_to_first_token_seconds_count 2\n"
    assert parse_metrics(f"{page}sglang:inter_token_latency_seconds_count 500\n").loads["0"].generation_tokens == 502


def test_sglangs_ranks_are_judged_alone_where_each_counts_its_own_tokens():
    page = SGLANG["/metrics"]
    assert {rank: load.progress for rank, load in parse_metrics(page).loads.items()} == {"0": (180,), "1": (0,)}
    assert [load.waiting for load in parse_metrics(page.replace("realtime", "other")).loads.values()] == [5]


def test_a_request_that_tgi_has_only_accepted_is_no_progress():
    for page in (TGI["/metrics"], TGI["/metrics"].replace("batch_inference", "other")):
        pages = (page, page.replace("length_sum 50", "length_sum 90"))
        assert (
            len({check(TGI | {"/metrics": metrics_page})[0].metrics.loads["0"].progress for metrics_page in pages}) == 1
        )


def test_llama_cpps_progress_is_its_decode_steps_or_else_its_slots():
    assert check(LLAMA_CPP)[0].metrics.loads["0"].progress == (76,)
    slots = LLAMA_CPP["/slots"]
    before, after = (
        check(LLAMA_CPP | {"/metrics": (501, ""), "/slots": page})[0].metrics.loads["0"]
        for page in (slots, slots.replace('"n_decoded": 37', '"n_decoded": 39'))
    )
    assert (before.running, before.waiting, before.generation_tokens) == (2, None, None)
    assert before.progress != after.progress


def test_a_loading_llama_cpp_is_recognised_at_the_first_look():
    loading = (503, {"error": {"message": "Loading model", "type": "unavailable_error", "code": 503}})
    result, _ = check(dict.fromkeys(LLAMA_CPP, loading))
    assert (result.identity.engine, result.health) == ("llama.cpp", Health.LOADING)


def test_llama_cpps_silence_is_told_from_any_other_timeout():
    result, _ = check(LLAMA_CPP | {"/metrics": HANG}, **KNOWN_LLAMA)
    assert (result.health, result.is_silent) == (Health.OK, True)
    result, _ = check(dict.fromkeys(LLAMA_CPP, HANG), **KNOWN_LLAMA)
    assert (result.health, result.is_silent) == (Health.UNREACHABLE, True)
    result, _ = check(dict.fromkeys(LLAMA_CPP, HANG), **KNOWN_LLAMA | {"known": ServerIdentity(engine="vllm")})
    assert not result.is_silent


def test_a_sleeping_llama_cpp_is_not_woken():
    result, server = check(LLAMA_CPP | {"/props": json.loads(LLAMA_CPP["/props"]) | {"is_sleeping": True}})
    assert (result.metrics.asleep, {"/metrics", "/slots"} & set(server.paths)) == (True, set())


def test_what_loads_its_models_on_demand_is_not_free_to_probe_whatever_it_is_said_to_be():
    router = LLAMA_CPP | {"/props": {"role": "router", "default_generation_settings": {}}}
    checks = [check(LLAMA_CPP), check(router), check(OLLAMA), check(OLLAMA, engine="vllm")]
    assert [result.identity.is_free_to_probe for result, _ in checks] == [True, False, False, False]


def test_ollamas_loaded_model_comes_first_and_having_none_is_no_fault():
    assert check(OLLAMA | {"/v1/models": {"data": [{"id": "big"}]}})[0].identity.models == ["smollm2:latest", "big"]
    result, _ = check(OLLAMA | {"/api/ps": fixture("ollama/ps-unloaded.json"), "/v1/models": {"data": None}})
    assert (result.health, "no model is loaded" in result.detail) == (Health.OK, True)


def test_a_vllm_too_old_for_the_sleep_metric_is_asked():
    page = recorded("metrics-loaded.txt").replace("engine_sleep_state", "other")
    assert check(recorded_vllm() | {"/metrics": page, "/is_sleeping": {"is_sleeping": True}})[0].metrics.asleep


def test_tritons_models_are_judged_alone_and_its_400_is_a_failure():
    result, _ = check(TRITON | {"/v2/health/ready": (400, "")}, metrics_url="/metrics")
    assert (result.health, list(result.metrics.loads)) == (Health.FAILING, ["smollm2", "ranker"])
    assert result.metrics.histograms["e2e"].sum == 2


def test_a_nim_that_is_alive_and_not_ready_is_loading_and_its_metrics_may_have_vllms_prefix():
    assert check(NIM | {"/v1/health/ready": (503, "")})[0].health == Health.LOADING
    result, _ = check(recorded_vllm() | NIM | {"/v1/metrics": recorded("metrics-loaded.txt")})
    assert (result.identity.engine, result.metrics.total("waiting")) == ("nim", 3)


def test_an_sglang_with_metrics_is_asked_for_its_settings_only_when_it_is_identified():
    first, _ = check(SGLANG)
    later, server = check(SGLANG, known=first.identity, identify=False)
    assert (later.metrics, sorted(server.paths)) == (first.metrics, ["/metrics", "/v1/models"])
    without_metrics, _ = check(SGLANG | {"/metrics": (404, "")})
    assert "/server_info" in check(SGLANG, known=without_metrics.identity, identify=False)[1].paths


@pytest.mark.parametrize(
    ("series", "was_asleep", "is_asleep"),
    [
        ('vllm:sleep_mode_operations_in_flight{operation="sleep"} 1.0', False, True),
        ('vllm:sleep_mode_operations_in_flight{operation="sleep"} 0.0', True, False),
        ('vllm:rl_weight_update_operations_in_flight{operation="update"} 1.0', True, True),
        ('vllm:rl_weight_update_operations_in_flight{operation="update"} 1.0', False, False),
    ],
)
def test_a_blocked_vllm_sleeps_only_while_it_offloads_or_updates_in_a_pause(series, was_asleep, is_asleep):
    routes = recorded_vllm() | {"/metrics": f"{recorded('metrics-loaded.txt')}\n{series}\n", "/is_paused": HANG}
    result, _ = check(routes, suspects_stall=True, was_asleep=was_asleep, deadline_seconds=1)
    assert result.metrics.asleep == is_asleep


def test_a_vllm_without_metrics_is_asked_whether_it_is_paused_only_in_a_stall():
    routes = recorded_vllm() | {"/metrics": "", "/is_paused": {"is_paused": True}}
    assert "/is_paused" not in check(routes)[1].paths
    assert check(routes, suspects_stall=True)[0].metrics.asleep
