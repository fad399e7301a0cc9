"""A secret with no label is masked wherever a pasted log is shown, and the names and hashes around it are not."""

import random
import string

import pytest
from django.urls import reverse

from gpulse.common.redaction import mask_log_text
from gpulse.core.models import Role
from gpulse.diagnosis.logs.allow_list import filter_log
from gpulse.diagnosis.logs.analysis import diagnose

KEY = "q7ZxK2mVw9TfB4hJc8RnY3pLd6GsA1uE"
HEX = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"
UUID = "6f1c2a9e-3b7d-4c58-9e21-0a4d8b7f5c13"


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("rejected '%s'.", KEY),
        ("rejected %s", "u8Kq/Zx2Vw+9TfB4hJc8RnY/pLd6GsA1uEq7ZxK2mV=="),
        ("rejected %s", HEX),
        ("rejected %s", HEX[:32]),
        ("rejected %s", f"key-{HEX[:32]}"),
        ("rejected %s", f"dapi{HEX[:32]}"),
        ("rejected %s", "gsk_" + "a" * 24),
        ("the API key is %s", HEX[:40]),
        ("invalid token '%s'", UUID),
        ("POST https://chat.example/hooks/%s/messages failed", KEY),
    ],
)
def test_only_the_secret_is_masked(template, secret):
    assert mask_log_text(template % secret) == template % "[removed]"


@pytest.mark.parametrize("alphabet", [string.ascii_letters + string.digits + extra for extra in ("", "+/", "-_")])
def test_nearly_every_random_key_is_masked_whole(alphabet):
    keys = ["".join(random.Random(seed).choices(alphabet, k=40)) for seed in range(200)]
    assert sum(mask_log_text(key) == "[removed]" for key in keys) >= 190


@pytest.mark.parametrize(
    "evidence",
    [
        f"GPU-{UUID} and {UUID}",
        f"built from {HEX[:40]}",
        f"image@sha256:{HEX} in container {HEX}",
        f"request chatcmpl-{HEX[:32]}",
        f"/root/.ollama/models/blobs/sha256-{HEX}",
        f"/hub/models--Qwen--Qwen3-235B-A22B-Instruct-2507-FP8/snapshots/{HEX[:40]}/model-00001-of-00024.safetensors",
        "unsloth/Meta-Llama-3.1-8B-Instruct-GGUF/Meta-Llama-3.1-8B-Instruct-UD-IQ2_XXS.gguf",
        "Qwen2_5_VLForConditionalGeneration, GPTBigCodeForCausalLM and CompressedTensorsW8A8Fp8MoEMethod",
        "undefined symbol: _ZN3c104cuda9SetDeviceEab at 0x00007f3a9c2b4e10",
        "CUBLAS_STATUS_NOT_INITIALIZED in cudaOccupancyMaxActiveBlocksPerMultiprocessor",
        "pod/vllm-llama3-7d9f8b6c5d-x2k4p ran sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64",
    ],
)
def test_names_and_hashes_stay(evidence):
    assert mask_log_text(evidence) == evidence


@pytest.mark.parametrize(
    "line",
    [
        f"RuntimeError: the gateway turned down {KEY}",
        f"RuntimeError: {'and so on ' * 57}{KEY}",  # the quote would be cut within the key
        f"ModuleNotFoundError: No module named '{KEY}'",
        f"ValueError: Model architectures ['{KEY}'] are not supported for now.",
        f"vllm: error: unrecognized arguments: --{KEY}",
    ],
)
def test_no_part_of_a_diagnosis_or_a_filtered_log_repeats_it(line):
    diagnosis = diagnose([line.encode()])
    assert diagnosis.findings
    assert KEY[:8] not in diagnosis.model_dump_json() + "".join(filter_log([line], 10))


@pytest.mark.parametrize("page", ["diagnose", "memory-log"])
def test_a_page_does_not_put_it_back_into_the_box(as_role, page):
    response = as_role(Role.VIEWER).post(reverse(page), {"log": f"RuntimeError: turned down {KEY} HF_TOKEN=hunter2"})
    assert "turned down [removed] HF_TOKEN=[removed]</textarea>" in response.text
    assert KEY not in response.text
