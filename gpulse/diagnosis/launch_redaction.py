"""Removes secrets from launch settings, by keeping only the values that are known to be harmless."""

import json
import re

from gpulse.common.redaction import REMOVED, mask_text
from gpulse.diagnosis.engine_flags import ENGINE_FLAG_NAMES, TGI_VARIABLES
from gpulse.diagnosis.launch import CHECKED_FLAGS, Launch

_KEPT_FLAGS = frozenset(
    {
        # Flags that `validate_launch` checks must keep their values, because a stored launch is validated again on
        # reading.
        *CHECKED_FLAGS,
        *(ENGINE_FLAG_NAMES[engine].get(flag, flag) for engine in ("sglang", "tgi") for flag in CHECKED_FLAGS),
        "attention-backend",
        "attention-config",
        "compilation-config",
        "config",
        "convert",
        "cuda-graph-bs",
        "cuda-graphs",
        "cudagraph-capture-sizes",
        "data-parallel-backend",
        "device",
        "device-ids",
        "distributed-executor-backend",
        "host",
        "kv-cache-dtype-skip-layers",
        "kv-offloading-backend",
        "limit-mm-per-prompt",
        "load-format",
        "lora-dtype",
        "mamba-cache-dtype",
        "mamba-cache-mode",
        "mamba-ssm-cache-dtype",
        "mamba-ssm-dtype",
        "mm-encoder-tp-mode",
        "model-impl",
        "offload-backend",
        "performance-mode",
        "quantization",
        "quantize",
        "reasoning-parser",
        "revision",
        "root-path",
        "runner",
        "scheduling-policy",
        "served-model-name",
        "spec-method",
        "spec-model",
        "speculative-algorithm",
        "speculative-config",
        "speculative-draft-model-path",
        "speculative-model",
        "task",
        "tokenizer",
        "tokenizer-mode",
        "tokenizer-path",
        "tool-call-parser",
        "torchao-config",
        "uds",
        # llama.cpp
        *("alias", "cache-type-k", "cache-type-v", "flash-attn", "hf-repo", "models-dir", "n-gpu-layers"),
        *("split-mode", "tensor-split"),
    }
)
KEPT_VARIABLES = frozenset(
    {
        "CUDA_DEVICE_ORDER",
        "CUDA_VISIBLE_DEVICES",
        "HIP_VISIBLE_DEVICES",
        "NVIDIA_VISIBLE_DEVICES",
        "OLLAMA_CONTEXT_LENGTH",
        "OLLAMA_FLASH_ATTENTION",
        "OLLAMA_GPU_OVERHEAD",
        "OLLAMA_HOST",
        "OLLAMA_KEEP_ALIVE",
        "OLLAMA_KV_CACHE_TYPE",
        "OLLAMA_MAX_LOADED_MODELS",
        "OLLAMA_NUM_PARALLEL",
        "PYTORCH_ALLOC_CONF",
        "PYTORCH_CUDA_ALLOC_CONF",
        "ROCR_VISIBLE_DEVICES",
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN",
        "SGLANG_PP_LAYER_PARTITION",
        "TGI_WIGGLE_ROOM",
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
        "VLLM_ATTENTION_BACKEND",
        "VLLM_CPU_KVCACHE_SPACE",
        "VLLM_ENGINE_READY_TIMEOUT_S",
        "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS",
        "VLLM_MLA_DISABLE",
        "VLLM_PP_LAYER_PARTITION",
        "VLLM_TARGET_DEVICE",
        "VLLM_USE_V1",
        "VLLM_USE_V2_MODEL_RUNNER",
    }
)
_OVERRIDES = ("hf-overrides", "json-model-override-args")
_WORDS_IN_OVERRIDES = frozenset(
    {"architectures", "dtype", "layer_types", "model_type", "quant_method", "rope_type", "torch_dtype", "type"}
)
_SECRET_FLAG = re.compile(r"(?i)(?:keys?|token|secrets?|password|passwd|credentials?|auth|headers?)(?![a-z])")
_PLAIN_VALUE = re.compile(r"(?i)true|false|-?(?:\d{1,15}(?:\.\d{0,20})?|\.\d{1,20})(?:e-?\d{1,2}|[kmgt])?")


def safe_launch(launch: Launch) -> Launch:
    """Return the launch with only the values that are known to be harmless.

    Every flag keeps its name, so that callers can still tell whether it was set.
    """
    kept = KEPT_VARIABLES.union(TGI_VARIABLES if launch.engine == "tgi" else ())
    return Launch(
        model=mask_text(launch.model) if launch.model else launch.model,
        flags={mask_text(name): _safe_value(name, value) for name, value in launch.flags.items()},
        environment={name: mask_text(value) for name, value in launch.environment.items() if name in kept},
        engine=launch.engine,
        has_unknown_arguments=launch.has_unknown_arguments,
    )


def _safe_value(flag: str, value: str) -> str:
    if _SECRET_FLAG.search(flag):
        return REMOVED
    head = flag.partition(".")[0]
    if head in _KEPT_FLAGS or (head in _OVERRIDES and _is_model_shape(flag.rpartition(".")[2], value)):
        return mask_text(value)
    return value if _PLAIN_VALUE.fullmatch(value) else REMOVED


def _is_model_shape(key: str, text: str) -> bool:
    """Return whether overrides of a model's config are safe to keep.

    They are safe if no key looks like a secret, and every value is a number or a word under a key that takes words.
    """
    try:
        pending = [(key, json.loads(text))]
    except (ValueError, RecursionError):
        pending = [(key, text)]
    while pending:
        key, value = pending.pop()
        if mask_text(key) != key or (_SECRET_FLAG.search(key) and not key.endswith("_token_id")):
            return False
        if isinstance(value, str) and not (key in _WORDS_IN_OVERRIDES and re.fullmatch(r"[\w-]{1,80}", value)):
            return False
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += [("" if len(key) > 80 else key, entry) for entry in value]
    return True
