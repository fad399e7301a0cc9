import pytest

from gpulse.clients.engines.vllm import parse_metrics
from tests.support.scripted_server import recorded


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_recorded_page_is_read(ending):
    metrics = parse_metrics(recorded("metrics-loaded.txt").replace("\n", ending))
    load = metrics.loads["0"]
    assert (load.running, load.waiting, load.kv_usage, load.asleep) == (4, 3, 0.125, False)
    assert (load.progress, load.itl_count) == ((222, 49, 2), 43)
    assert (metrics.memory_utilization, metrics.kv_size_is_explicit, metrics.kv_tokens) == (0.92, True, 4224)
    assert metrics.process_started_at == 1798189499.19


def test_a_frozen_engine_shows_no_progress_although_its_http_counters_move():
    early, late = (parse_metrics(recorded(f"metrics-engine-stopped-{when}.txt")) for when in ("1s", "30s"))
    assert early.loads["0"].progress == late.loads["0"].progress == (222, 69, 2)


def test_the_names_of_early_releases_are_read():
    metrics = parse_metrics("""
vllm:num_requests_waiting{model_name="m"} 2.0
vllm:num_requests_swapped{model_name="m"} 1.0
vllm:gpu_cache_usage_perc{model_name="m"} 0.5
vllm:time_per_output_token_seconds_count{model_name="m"} 7.0
vllm:cache_config_info{block_size="16",num_gpu_blocks="100",gpu_memory_utilization="0.9"} 1.0
""")
    load = metrics.loads["0"]
    assert (load.waiting, load.kv_usage, load.itl_count, load.running, metrics.kv_tokens) == (3, 0.5, 7, None, 1600)


def test_an_old_and_a_new_name_are_never_added_up():
    page = 'vllm:gpu_cache_usage_perc{engine="0"} 0.4\nvllm:kv_cache_usage_perc{engine="0"} 0.4'
    assert parse_metrics(page).kv_usage == 0.4


def test_data_parallel_engines_are_kept_apart():
    metrics = parse_metrics('vllm:num_requests_running{engine="0"} 2\nvllm:num_requests_running{engine="1"} 5')
    assert ([load.running for load in metrics.loads.values()], metrics.total("running")) == ([2, 5], 7)


def test_an_aborted_request_is_not_progress():
    page = 'vllm:request_success_total{finished_reason="abort"} 9\nvllm:request_success_total{finished_reason="stop"} 1'
    assert parse_metrics(page).total("completed") == 1


def test_sleep_and_an_unset_utilization_are_read():
    metrics = parse_metrics("""
vllm:engine_sleep_state{sleep_state="awake"} 0
vllm:engine_sleep_state{sleep_state="weights_offloaded"} 1
vllm:cache_config_info{gpu_memory_utilization="None",kv_cache_memory_bytes="None"} 1
""")
    assert (metrics.asleep, metrics.memory_utilization, metrics.kv_size_is_explicit) == (True, None, False)


def test_a_broken_line_costs_only_itself():
    page = 'vllm:num_requests_running{a=" 1\nvllm:prompt_tokens_total NaN\nvllm:num_requests_waiting 3'
    assert parse_metrics(page).loads["0"].model_dump(exclude_defaults=True) == {"waiting": 3}


def test_another_programs_page_is_not_vllms():
    assert parse_metrics("process_start_time_seconds 1\nlitellm_requests_total 4") is None
