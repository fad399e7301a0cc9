import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulse.common.redaction import mask_text
from gpulse.diagnosis.launch import parse_command
from gpulse.diagnosis.launch_redaction import safe_launch
from tests.support.shared import shared_files

SECRET = "Zq7hunter2Zq7hunter2"


@pytest.mark.parametrize(
    "template",
    [
        "non-default args: {'port': 8000, 'api_key': ['first', 'a]%s'], 'max_num_seqs': 4}",
        "args: Namespace(api_key='%s', hf_token=None)",
        r'{"log": "{\"api_key\": \"%s\"}"}',
        "export VLLM_API_KEY=%s",
        "AWS_SECRET_ACCESS_KEY = %s",
        'DB_PASSWORD="two words %s"',
        "+ vllm serve m --api-key first %s --port 8000",
        "['vllm', 'serve', '--hf-token', '%s']",
        "vllm serve m --api_key=%s",
        "Authorization: Basic %s",
        "sent Bearer %s upstream",
        "token: Bearer %s",
        "Invalid user token hf_%s.",
        "using sk-%s",
        "redis://:%s@cache:6379/0",
        "s3://key:a/b@%s@bucket/model",
        "http://one/a,http://user:%s@two/b",
        "GET https://bucket/model.safetensors?X-Amz-Signature=%s failed",
        "Received request cmpl-1: prompt: 'it\\'s %s', params: SamplingParams(n=1)",
        "Received request cmpl-1: params: SamplingParams(stop=['%s'])",
        'Request cmpl-1 details: prompt: "%s", prompt_token_ids: [1, 2]',
        "NewRequestData(req_id=1,prompt_token_ids=[%s])",
        "[dump_input.py:79] Dumping scheduler output for model execution: %s",
        "[dump_input.py:79] SchedulerOutput(scheduled_new_reqs=[%s])",
        'Request 1 JSON body: {"user": "%s"}',
        "Generated response chatcmpl-1 (streaming delta): output: '%s', finish_reason: None",
        "bad body {'messages': [{'role': 'user', 'content': '%s'}]}",
        "Input should be a valid list [type=list_type, input_value='%s', input_type=str]",
    ],
)
def test_a_secret_or_prompt_is_removed_and_the_next_line_is_not(template):
    masked = mask_text(template % SECRET + "\nnext line")
    assert SECRET not in masked
    assert masked.endswith("\nnext line")
    assert mask_text(masked) == masked


@pytest.mark.parametrize(
    "line",
    [
        "Chunked prefill is enabled with max_num_batched_tokens=512.",
        "GPU KV cache size: 36,480 tokens, Maximum concurrency for 1,024 tokens per request: 4.12x",
        "Avg prompt throughput: 20.3 tokens/s, Running: 4 reqs",
        "tokenizer='org/model', hf_token=None, api_key=None, hf_overrides={}, limit_mm_per_prompt={'image': 1}",
        "bytes per token: 131072",
        "Starting vLLM API server on http://0.0.0.0:8000",
        "see https://example.com:8443/@team/page",
        "you requested 8203 tokens (7691 in the messages, 512 in the completion)",
        "task-scheduler and disk-pressure-monitor",
    ],
)
def test_figures_and_ordinary_lines_survive(line):
    assert mask_text(line) == line


def test_settings_after_a_key_survive():
    masked = mask_text("{'api_key': ['12345'], 'gpu_memory_utilization': 0.9} HF_TOKEN=12345 --api-key 12345 --port 1")
    assert (
        masked
        == "{'api_key': [removed], 'gpu_memory_utilization': 0.9} HF_TOKEN=[removed] --api-key [removed] --port 1"
    )


@pytest.mark.parametrize("folder", shared_files(".", "incidents"))
def test_lines_about_memory_in_real_logs_survive(folder):
    for line in "\n".join(path.read_text() for path in folder.glob("*.log")).splitlines():
        if "GiB" in line or "out of memory" in line:
            assert mask_text(line) == line


@pytest.mark.parametrize(
    "unit", ["://", "://a:", "token=[", "token='", "--key ", "--", "eyJ", "a", " ", "prompt:", "\\"]
)
def test_a_huge_repetitive_line_is_masked_at_all(unit):
    # A quadratic pattern would need many minutes here, and meet the suite's time limit.
    assert mask_text(unit * 200_000 + "\nend").endswith("\nend")


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text())
def test_a_prompt_is_removed_whatever_it_holds(prompt):
    assert mask_text(f"details: prompt: {prompt + SECRET!r}, ids: None") == "details: prompt: [removed]"


def test_a_launch_keeps_settings_and_loses_everything_else():
    launch = safe_launch(
        parse_command(
            f"HF_TOKEN={SECRET} CUDA_VISIBLE_DEVICES=0,1 vllm serve https://u:{SECRET}@hub/m --api-key 123456 "
            f"--gpu-memory-utilization .9 --max-num-batched-tokens 8k --dtype half --enforce-eager --new-size 7 "
            f"""--kv-transfer-config '{{"x": "{SECRET}"}}' --chat-template {SECRET} --speculative-config.token 99"""
        )
    )
    assert launch.model == "https://[removed]@hub/m"
    assert launch.environment == {"CUDA_VISIBLE_DEVICES": "0,1"}
    assert launch.flags == {
        "api-key": "[removed]",
        "gpu-memory-utilization": ".9",
        "max-num-batched-tokens": "8k",
        "dtype": "half",
        "enforce-eager": "true",
        "new-size": "7",
        "kv-transfer-config": "[removed]",
        "chat-template": "[removed]",
        "speculative-config.token": "[removed]",
    }


@pytest.mark.parametrize(
    "command",
    [
        "TGI_WIGGLE_ROOM=0.95 text-generation-launcher --quantize awq --cuda-graphs 1,2,4 --max-total-tokens 4096",
        "sglang serve --model-path o/m --mem-fraction-static 0.8 --context-length 32_768 --kv-cache-dtype fp8_e5m2",
        "vllm serve m --mamba-cache-mode align --max-model-len auto --hf-overrides.rope_scaling.rope_type yarn",
        """--hf-overrides '{"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "eos_token_id": [1, 2]}'""",
    ],
)
def test_every_engines_memory_settings_are_kept(command):
    assert safe_launch(parse_command(command)) == parse_command(command)


@pytest.mark.parametrize("overrides", ['{"note": "%s"}', '{"a": [{"b": "%s"}]}', '{"api_key": 1234}', "%s"])
def test_overrides_that_may_hold_a_secret_are_dropped(overrides):
    launch = parse_command(f"--hf-overrides '{overrides.replace('%s', SECRET)}'")
    assert safe_launch(launch).flags == {"hf-overrides": "[removed]"}
