import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulse.diagnosis.engine_flags import SHORTEST_PREFIX, canonical_flag
from gpulse.diagnosis.launch import (
    Launch,
    LaunchError,
    format_command,
    merge,
    parse_arguments,
    parse_command,
    parse_words,
)


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve org/model --gpu-memory-utilization 0.8",
        "vllm serve org/model --gpu_memory_utilization=0.8",
        "vllm serve org/model --gpu-memory-util .8",
        "vllm serve org/model --device-memory-utilization 0.80",
        "vllm serve --enforce-eager org/model --gpu-memory-utilization 0.95 --gpu-memory-utilization 0.8",
        "vllm serve org/model \\\r\n  --gpu-memory-utilization 0.8",
        "vllm serve org/model \\ --gpu-memory-utilization 0.8",
        "vllm serve \u201corg/model\u201d \u2013gpu-memory-utilization\u00a00.8",
        "python3 -m vllm.entrypoints.openai.api_server --model org/model --gpu-memory-utilization 0.8",
        "docker run --gpus all -p 8000:8000 vllm/vllm-openai:v0.32.0 --model org/model --gpu-memory-utilization 0.8",
        "--model=org/model --some-list a b --gpu-memory-utilization=0.8",
    ],
)
def test_a_command_is_read_as_people_write_it(command):
    launch = parse_command(command)
    assert (launch.model, launch.utilization) == ("org/model", 0.8)


def test_switches_short_flags_lists_and_variables_are_understood():
    launch = parse_command(
        "CUDA_VISIBLE_DEVICES=2,3 vllm serve m -tp 2 -pp=2 --no-enforce-eager --served a b --max-model-len -1"
    )
    assert launch.environment == {"CUDA_VISIBLE_DEVICES": "2,3"}
    assert (launch.gpu_count, launch.switch("enforce-eager"), launch.served_names) == (4, False, ["a", "b"])
    assert launch.flags["max-model-len"] == "-1"


@pytest.mark.parametrize("value", ["90", "0", "0,9", "nan"])
def test_an_impossible_utilization_is_named(value):
    with pytest.raises(LaunchError, match=f"is {value}, but must be a fraction"):
        parse_command(f"vllm serve m --gpu-memory-utilization {value}")


def test_an_unclosed_quote_is_named():
    with pytest.raises(LaunchError, match="no closing quotation"):
        parse_command("vllm serve 'm")


@pytest.mark.parametrize(
    ("engine", "command"),
    [
        ("sglang", "python3 -m sglang.launch_server --model-path o/m --tp 2 --mem-frac .8 --context-length 8192"),
        ("sglang", "sglang serve --model o/m --tensor-parallel-size 2 --mem-fraction-static .8 --context-len 8192"),
        ("sglang", "--model-path o/m --dp 2 --mem-fraction-static .8 --context-length 8192"),
        ("sglang", "--model o/m --tp 2 --dp 2 --enable-dp-attention --mem-fraction-static .8 --context-length 8192"),
        (
            "tgi",
            "NUM_SHARD=2 text-generation-launcher --model-id o/m --cuda-memory-fraction .8 --max-total-tokens 8192",
        ),
        ("tgi", "MODEL_ID=o/m NUM_SHARD=4 MAX_TOTAL_TOKENS=8192 --num-shard 2 --cuda-memory-fraction .8"),
        (
            "tgi",
            "docker run -e NUM_SHARD=2 --env=CUDA_MEMORY_FRACTION=.8 ghcr.io/huggingface/text-generation-inference:3"
            " --model-id o/m --max-total-tokens 8192",
        ),
        ("vllm", "vllm serve o/m -pcp 2 --gpu-mem .8 --max-model 8K"),
        ("vllm", "o/m --tp 2 --gpu-mem .8 --max-model 8K > serve.log 2>&1 &"),
        ("vllm", "docker run --rm -v /data/vllm:/cache -it mine/llm:1 o/m -tp 2 --gpu-mem .8 --max-model 8K"),
    ],
)
def test_every_engines_settings_are_read_by_vllms_names(engine, command):
    launch = parse_command(command)
    assert (launch.engine, launch.model, launch.gpu_count) == (engine, "o/m", 2)
    assert (launch.utilization, launch.count("max-model-len")) == (0.8, 8192)
    assert parse_command(format_command(launch)) == launch


def test_arguments_alone_give_their_engine_away_unless_it_is_named():
    assert parse_arguments(["--mem-fraction-static", "0.8"]).engine == "sglang"
    assert parse_arguments(["python", "-m", "sglang.launch_server", "--tp", "2"]).flags == {"tp-size": "2"}
    assert parse_arguments(["--tp", "2"], "sglang").flags == {"tp-size": "2"}
    assert parse_command("vllm serve m --mem-fraction-static 0.8").engine == "vllm"


@pytest.mark.parametrize("engine", SHORTEST_PREFIX)
def test_every_abbreviation_means_one_flag(engine):
    for full, prefix in SHORTEST_PREFIX[engine].items():
        meanings = {canonical_flag(f"--{full[:end]}", engine) for end in range(len(prefix), len(full) + 1)}
        assert meanings == {canonical_flag(f"--{full}", engine)}


@pytest.mark.parametrize(
    "words",
    [
        ["VLLM_PP_LAYER_PARTITION=40,20", "vllm", "serve", "o/m", "-pp", "2"],
        ["o/m", "\u2013pipeline-parallel-size\u00a02", "VLLM_PP_LAYER_PARTITION=40,20"],
        ["--model", "\u201co/m\u201d", "VLLM_PP_LAYER_PARTITION=40,20", "\u2014pipeline_parallel_size=2"],
        ["VLLM_PP_LAYER_PARTITION=40,20 vllm serve o/m -pp 2"],
    ],
)
def test_words_that_a_shell_has_split_are_read_like_a_command(words):
    assert parse_words(words) == Launch("o/m", {"pipeline-parallel-size": "2"}, {"VLLM_PP_LAYER_PARTITION": "40,20"})


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--gpu-memory-utilization 85%", "--gpu-memory-utilization is 85%, but must be a fraction such as 0.85"),
        ("--mem-fraction-static 90", "--mem-fraction-static is 90, but must be a fraction such as 0.9"),
        ("-tp 0", "--tensor-parallel-size is 0, but must be a whole number"),
        ("-tp", "--tensor-parallel-size has no value"),
        ("--max-model-len 32kb", "--max-model-len is 32kb, but must be a whole number such as 8192 or 32k"),
        ("--max-model-len 1.5K", "--max-model-len is 1.5K, but must be 1.5k"),
        ("--max-num-seqs 1k", "--max-num-seqs is 1k"),
        ("--kv-cache-dtype int8", "--kv-cache-dtype is int8, but must be one of auto"),
        ("--dtype bf16", "--dtype is bf16, but must be one of"),
        ("--dtype hf_Zq7hunter2Zq7hunter2", "--dtype is something else"),
        ("VLLM_PP_LAYER_PARTITION=40,x vllm serve m", "VLLM_PP_LAYER_PARTITION is 40,x"),
    ],
)
def test_a_value_that_the_engine_would_refuse_is_named(command, message):
    with pytest.raises(LaunchError) as raised:
        parse_words(command.split())
    assert str(raised.value).startswith(message)


@pytest.mark.parametrize(
    "command",
    ["--max-model-len auto", "--max-model-len -1", "--max-model-len 25.6k", "--chunked-prefill-size -1", "--new 90%"],
)
def test_unusual_values_that_the_engine_takes_pass(command):
    assert len(parse_command(command).flags) == 1


def test_a_switch_does_not_take_the_model_for_its_value():
    launch = parse_command("vllm serve -O3 --enforce-eager False --trust o/m")
    assert (launch.model, launch.switch("enforce-eager"), launch.switch("trust-remote-code")) == ("o/m", False, True)


def test_the_command_line_wins_over_its_config_file():
    merged = merge(parse_command("A=1 vllm serve a -tp 2 --port 1"), parse_command("B=2 vllm serve -tp 4"))
    assert merged == Launch("a", {"tensor-parallel-size": "4", "port": "1"}, {"A": "1", "B": "2"})


def test_reading_a_command_does_not_load_yaml():
    code = "import sys, gpulse.diagnosis.launch_redaction; sys.exit('yaml' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


WORDS = [
    *("--port", "--served-model-name", "--enforce-eager", "--no-x", "--no-y=1", "--a.b={}", "--q=-x", "--model", "-O3"),
    *("1", "-1", "a b", "", "|", "> x", "VLLM_X=1", "false", "it's", "$HOME", "--sharded"),
]


@settings(derandomize=True)
@given(st.lists(st.sampled_from(WORDS)), st.sampled_from(["vllm", "sglang", "tgi"]))
def test_a_formatted_launch_reads_back_the_same(words, engine):
    launch = parse_arguments(words, engine)
    assert parse_command(format_command(launch)) == launch
