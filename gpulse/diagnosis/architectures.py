"""Lists the vLLM releases and GPU compute capabilities that model architectures and quantization methods need."""

import re

_CAUSAL = "ForCausalLM"
_CONDITIONAL = "ForConditionalGeneration"
# The first vLLM release that supports each architecture. A given checkpoint may need a later release.
_FIRST_RELEASE = {
    f"DeepseekV3{_CAUSAL}": "0.6.6",
    f"Qwen2_5_VL{_CONDITIONAL}": "0.7.2",
    f"Gemma3{_CAUSAL}": "0.8.0",
    f"Gemma3{_CONDITIONAL}": "0.8.0",
    f"Llama4{_CONDITIONAL}": "0.8.3",
    f"Mistral3{_CONDITIONAL}": "0.8.3",
    f"Qwen3{_CAUSAL}": "0.8.4",
    f"Qwen3Moe{_CAUSAL}": "0.8.4",
    f"Glm4{_CAUSAL}": "0.8.4",
    f"NemotronH{_CAUSAL}": "0.9.1",
    f"Gemma3n{_CONDITIONAL}": "0.9.2",
    f"Glm4Moe{_CAUSAL}": "0.10.0",
    f"GptOss{_CAUSAL}": "0.10.1",
    f"Qwen3Next{_CAUSAL}": "0.10.2",
    f"Qwen3VL{_CONDITIONAL}": "0.11.0",
    f"DeepseekV32{_CAUSAL}": "0.11.0",
    f"MiniMaxM2{_CAUSAL}": "0.11.1",
    f"KimiLinear{_CAUSAL}": "0.11.1",
    f"MistralLarge3{_CAUSAL}": "0.12.0",
    f"KimiK25{_CONDITIONAL}": "0.15.0",
    f"GlmMoeDsa{_CAUSAL}": "0.16.0",
    f"Qwen3_5{_CONDITIONAL}": "0.17.0",
    f"Qwen3_5Moe{_CONDITIONAL}": "0.17.0",
    f"Gemma4{_CONDITIONAL}": "0.19.0",
    f"DeepseekV4{_CAUSAL}": "0.20.0",
}
_LAST_RELEASE = {f"Mllama{_CONDITIONAL}": "0.10.2"}
# For each quantization method, the lowest compute capability that any release accepts. A lower one is certain to fail.
_MIN_CAPABILITY_BY_QUANTIZATION = {
    "mxfp4": "8.0",
    "gpt_oss_mxfp4": "8.0",
    "awq": "7.5",
    "awq_marlin": "7.5",
    "gptq_marlin": "7.5",
    "marlin": "7.5",
    "fp8": "7.5",
    "modelopt_fp4": "7.5",
    "nvfp4": "7.5",
    "gptq": "6.0",
}
# These methods needed capability 8.0 before the given release, and 7.5 from that release on.
_NEEDED_AMPERE_UNTIL = {"awq_marlin": (0, 14), "gptq_marlin": (0, 14), "marlin": (0, 14), "fp8": (0, 14)}
BFLOAT16_MIN_CAPABILITY = "8.0"


def _family(architecture: str) -> str:
    """Return the key that an architecture's class name and its config's `model_type` have in common.

    For example, Qwen2_5_VLForConditionalGeneration and qwen2_5_vl both give `qwen25vl`.
    """
    return re.sub(r"[_.-]", "", re.sub(r"For[A-Z]\w+$|_text$", "", architecture)).lower()


_FIRST_BY_FAMILY = {_family(name): release for name, release in _FIRST_RELEASE.items()}
_LAST_BY_FAMILY = {_family(name): release for name, release in _LAST_RELEASE.items()}


def first_release(architecture: str) -> str | None:
    return _FIRST_BY_FAMILY.get(_family(architecture))


def last_release(architecture: str) -> str | None:
    return _LAST_BY_FAMILY.get(_family(architecture))


def min_capability_for_quantization(method: str, version: tuple[int, ...] | None) -> str | None:
    method = method.lower()
    if version and version < _NEEDED_AMPERE_UNTIL.get(method, ()):
        return "8.0"
    return _MIN_CAPABILITY_BY_QUANTIZATION.get(method)
