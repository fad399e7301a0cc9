"""Lists the terms of several words that may stay anywhere in a log line, such as `max_model_len` and `site-packages`.

Joining known words is not enough, because people make passwords that way. The engines' settings come from the
tables of flags and variables, so a new setting needs no entry here.
"""

import re

from gpulse.diagnosis.engine_flags import ALIASES, ENGINE_FLAG_NAMES
from gpulse.diagnosis.launch import CHECKED_FLAGS
from gpulse.diagnosis.launch_redaction import KEPT_VARIABLES

_CODE = """
*args **kwargs __call__ __init__ async_llm attn_type available_size c10 collective_rpc destroy_process_group
determine_available_memory exit_code expandable_segments expandable_segments:True head_dim head_size hidden_size
init_device input_tokens intermediate_size load_model load_weights max_position_embeddings max_seq_len max_tokens
model_executor model_max_length model_type non_torch_memory num_attention_heads num_heads num_key_value_heads
num_kv_heads pipeline_parallel_size profile_run quantization_config rope_scaling runtime_error seq_len seq_length
server_error state_dict text_generation_launcher text_generation_router token_to_kv_pool_allocator torch.compile
value_error vocab_size
CompilationConfig EngineCore EngineCoreProc ModelConfig ProcessGroupNCCL SpeculativeConfig VllmConfig WorkerProc
CUDA_HOME CUDA_LAUNCH_BLOCKING FLASH_ATTN INT_MAX NCCL_DEBUG TORCH_LOGS TRITON_ATTN VLLM_LOGGING_LEVEL
cudaFree cudaGetDeviceCount cudaHostAlloc cudaMalloc cudaMemcpy cudaSetDevice nvidia-smi OUT_OF_MEMORY OutOfMemory
back-off CrashLoopBackOff DiskPressure ErrImagePull ImagePullBackOff MemoryPressure oom-kill oom-killer OOMKilled
"""
_PLACES = """
.cache .config .local .triton .venv _inductor dist-packages site-packages torch_compile_cache
docs.nvidia.com docs.pytorch.org errors.pydantic.dev huggingface.co nvidia.com nvidia.com/gpu pytorch.org
"""
_PROSE = """
and/or auto-detected device-side e.g ephemeral-storage i.e i/o key-value llama.cpp non-pytorch non-torch non-zero
read-only shard-manager tensorrt-llm tokens/s trt-llm
"""
_SETTINGS = {
    *CHECKED_FLAGS,
    *KEPT_VARIABLES,
    *(name for names in (*ENGINE_FLAG_NAMES.values(), *ALIASES.values()) for pair in names.items() for name in pair),
}
_NUMBERED = re.compile(
    r"(?i:(?:torch\.)?(?:b?float|u?int|bf|(?:mx|nv)?fp)\d{1,2}(?:_e\dm\d(?:fn)?)?|(?:utf|ipv)-?\d{1,2})"
    r"|(?:CUDA|GPU|FA|mat)\d{1,2}|python3(?:\.\d{1,2})?"
)


def _normalised(name: str) -> str:
    return name.lower().replace("-", "_")


_IDENTIFIERS = frozenset(map(_normalised, [*f"{_CODE} {_PLACES} {_PROSE}".split(), *_SETTINGS]))


def is_known_identifier(term: str) -> bool:
    return _normalised(term) in _IDENTIFIERS or bool(_NUMBERED.fullmatch(term))
