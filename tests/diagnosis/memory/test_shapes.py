import json

import pytest

from gpulse.common.sizes import GIB, MIB
from gpulse.diagnosis.memory.config import parse_config, read_shape
from gpulse.diagnosis.memory.gpus import GpuSpecError, named_device, named_devices, parse_size
from gpulse.diagnosis.memory.shape import ShapeError
from gpulse.diagnosis.memory.weights import rank_weights
from tests.diagnosis.memory.models import (
    DEEPSEEK,
    GEMMA_3,
    GEMMA_4,
    GPT_OSS,
    LLAMA,
    LLAMA_70B,
    NEMOTRON,
    QWEN,
    QWEN_LINEAR,
    QWEN_MOE,
    fit,
    scenario,
    sizes,
)


def weights_gib(config, flags="", stage=0):
    found = scenario(config, flags)
    return rank_weights(found.shape, found.settings, stage).estimate.expected / GIB


def bytes_a_token(config, flags=""):
    layout = scenario(config, flags).layout
    return layout.block_bytes(0) / layout.groups[0].block_tokens


@pytest.mark.parametrize(
    ("config", "flags", "logged"),
    [
        (LLAMA, "", 14.99),
        (LLAMA, "--dtype float32", 29.98),
        (LLAMA, "-tp 4", 3.77),
        (LLAMA, "-pp 4", 4.26),
        (LLAMA | {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}, "", 5.38),
        (LLAMA_70B, "-q fp8 -tp 2", 33.88),
        (QWEN_MOE, "", 56.88),
        (GEMMA_3, "", 51.45),
        (GPT_OSS, "", 13.47),
    ],
)
def test_weights_are_those_that_vllm_logs(config, flags, logged):
    assert weights_gib(config, flags) == pytest.approx(logged, rel=0.005)


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (LLAMA, "", 131072),
        (LLAMA, "--kv-cache-dtype fp8", 65536),
        (LLAMA, "-tp 8", 16384),
        (LLAMA, "-tp 16", 16384),  # a KV head is repeated, never halved
        (LLAMA, "-pp 2", 65536),
        (QWEN | {"sliding_window": 4096}, "", 147456),
        (DEEPSEEK, "", 70272),
        (DEEPSEEK, "-tp 8", 70272),
        (DEEPSEEK, "-tp 8 -dcp 8", 8784),
        (DEEPSEEK, "--kv-cache-dtype fp8_ds_mla", 61 * 656),
        (LLAMA | {"quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}, "", 65536),
    ],
)
def test_bytes_a_token_on_one_rank(config, flags, expected):
    assert bytes_a_token(config, flags) == expected


def test_a_hybrids_attention_block_grows_to_hold_one_state():
    assert {group.block_tokens for group in scenario(QWEN_LINEAR).layout.groups} == {784}
    mamba = scenario(NEMOTRON, "--kv-cache-dtype fp8 --mamba-ssm-cache-dtype float32").layout
    assert mamba.groups[0].block_tokens == 4176


def test_sliding_windows_hold_the_batches_in_flight():
    flags = "--kv-cache-dtype fp8 --max-num-batched-tokens 8192"
    assert scenario(GEMMA_4, flags, "0.23.0").layout.blocks_for(193760) == 193760 // 32 + 5 * 577
    assert scenario(GEMMA_4, flags, "0.26.0").layout.blocks_for(193760) == 193760 // 32 + 5 * 1089
    assert not scenario(GEMMA_3, flags, "0.8.5").layout.is_hybrid


def test_gemma_keeps_its_embedding_and_tower_on_every_stage_and_llama_does_not():
    uneven = "VLLM_PP_LAYER_PARTITION=40,20 vllm serve -pp 2 -q auto-round"
    assert [weights_gib(GEMMA_4, uneven, stage) for stage in (0, 1)] == pytest.approx([13.46, 8.8], abs=0.15)
    assert sum(weights_gib(LLAMA, "-pp 2", stage) for stage in (0, 1)) == pytest.approx(15.02, abs=0.01)


def test_data_parallel_engines_share_the_experts_and_repeat_the_rest():
    assert weights_gib(QWEN_MOE, "-dp 2") == pytest.approx(2.88 + 54 / 2, abs=0.05)
    assert weights_gib(LLAMA, "-dp 2") == weights_gib(LLAMA)


def test_modules_left_out_of_quantization_stay_at_16_bits():
    scheme = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    unquantized = scheme | {"exclude_modules": [f"model.layers.{n}.self_attn*" for n in range(32)]}
    extra = weights_gib(LLAMA | {"quantization_config": unquantized}) - weights_gib(
        LLAMA | {"quantization_config": scheme}
    )
    assert extra == pytest.approx(2.5 * (1 - 4.5 / 16), abs=0.01)


def test_the_files_size_corrects_a_guess_but_a_second_copy_of_the_head_does_not():
    assert sizes(fit(LLAMA, "-q gguf", "0.11.0", file_bytes=8 * GIB).ranks[0])["weights"] == pytest.approx(8, abs=0.05)
    assert sizes(fit(LLAMA, file_bytes=30 * GIB).ranks[0])["weights"] == pytest.approx(14.99, abs=0.01)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_is_the_same_however_it_was_saved(encoding):
    text = f"```json\r\n{json.dumps(QWEN, indent=2)}\r\n```".replace("  ", "\u00a0 ")
    assert parse_config(text.encode(encoding)) == QWEN


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("<!doctype html>", "web page"),
        ('{\n"a": 1,,}', "line 2"),
        ("[1]", "one JSON object"),
        ('{"do_sample": true}', "not a model's config"),
        (json.dumps(LLAMA | {"hidden_size": -3}), "hidden_size is -3"),
        (json.dumps(LLAMA | {"num_hidden_layers": 10**9}), "no model has"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_not_a_config_is_named(text, problem):
    with pytest.raises(ShapeError, match=problem):
        read_shape(parse_config(text))


@pytest.mark.parametrize(
    ("name", "usable_mib"),
    [
        ("NVIDIA H100 80GB HBM3", 81080),
        ("h100", 81080),
        ("H100 NVL", 95320),
        ("NVIDIA A100-SXM4-40GB", 40355),
        ("a100 80g", 81151),
        ("A10G", 22593),
        ("Tesla T4", 14913),
        ("rtx5070ti", 15842),
        ("NVIDIA GeForce RTX 4090", 24084),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 97247),
        ("H100 MIG 3g.40gb", 40448),
        ("NVIDIA RTXA6000-24Q", 22442),
        ("GRID A100-40C", 37739),
        ("DGX Spark", 124610),
        ("23.5GiB", 24064),
    ],
)
def test_gpus_go_by_the_names_that_people_and_drivers_give_them(name, usable_mib):
    assert named_devices([name])[0].usable_bytes == usable_mib * MIB


def test_several_gpus_are_listed_or_counted():
    assert [d.name for d in named_devices(["2x RTX 4090 + L4", "H100 x2"])] == [
        *["RTX 4090"] * 2,
        "L4",
        *["H100 80GB"] * 2,
    ]


@pytest.mark.parametrize("name", ["RTX 3060 Ti", "A100 20GB", "H1000", "TPU"])
def test_a_gpu_is_never_taken_for_its_namesake(name):
    with pytest.raises(GpuSpecError, match="give its size"):
        named_device(name)


@pytest.mark.parametrize("text", ["24", "24GiB", "24 GB", "24g", "24576", "24,576 MiB", "24,0GiB", str(24 * GIB)])
def test_sizes_are_read_as_people_write_them(text):
    assert parse_size(text) == 24 * GIB
