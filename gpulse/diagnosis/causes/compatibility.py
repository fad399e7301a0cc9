"""The build, the number format or the model does not suit the card or the engine."""

from gpulse.diagnosis.causes.base import Cause, CauseContext, Certainty, Signature
from gpulse.diagnosis.changes import Advice
from gpulse.diagnosis.compatibility import GpuHardware, build_advice, release_advice
from gpulse.diagnosis.logs.patterns import Values


def _capabilities(values: Values) -> dict[str, float]:
    """sm_120, and vLLM's 120, are 12.0."""
    names = {"_sm": "compute_capability", "_least_sm": "_least_capability"}
    return {name: int(values[key]) / 10 for key, name in names.items() if key in values}


def _capability_detail(case: CauseContext) -> str | None:
    capability, least = case.number("compute_capability"), case.number("_least_capability")
    needs = f", and it needs {least}" if least else ""
    return f"The card has compute capability {capability}{needs}." if capability else None


def _build_advice(case: CauseContext) -> Advice:
    if case.engine in ("llama.cpp", "ollama"):
        return Advice(
            "Use a release that is built for this card, or build it with CMAKE_CUDA_ARCHITECTURES=native."
            " CUDA 13 builds leave out cards older than Turing, and an RTX 50 needs CUDA 12.8 or later."
        )
    capability = case.number("compute_capability")
    return build_advice(
        GpuHardware(None, str(capability) if capability else None, case.word("driver"), case.word("driver_cuda"))
    )


def _dtype_advice(case: CauseContext) -> Advice:
    if case.saw("does not support float16"):
        return Advice(
            "This model overflows in float16. Use a card of capability 8.0 or more, or twice the memory.",
            {"dtype": "float32"},
        )
    if case.saw("for quantization method"):
        return Advice("This quantization method works only in float16.", {"dtype": "float16"})
    return Advice("Run it in float16, or on a card of capability 8.0 or more.", {"dtype": "float16"})


def _quantization_advice(case: CauseContext) -> Advice:
    if case.saw("KV cache"):
        return Advice("Keep the KV cache in the model's own format.", {"kv-cache-dtype": "auto"})
    if case.saw("nknown quantization", "does not match", "not supported in vLLM"):
        return Advice(
            "Leave the method unset so that it is read from the checkpoint, upgrade the engine, or use another"
            " checkpoint.",
            levers=["quantization"],
        )
    least = case.number("_least_capability") or (8.9 if case.saw("fp8e4nv") else None)
    newer = f"a card of capability {least} or more" if least else "a newer card"
    formats = "plain 16-bit" if (case.number("compute_capability") or 8) < 7.5 else "GPTQ, AWQ or plain 16-bit"
    return Advice(f"Use {newer}, or a checkpoint in a format that this one runs, such as {formats}.")


def _architecture_advice(case: CauseContext) -> Advice:
    if case.engine in ("llama.cpp", "ollama", "tgi", "sglang"):
        return Advice("Upgrade the engine. If its newest release does not list the architecture, use another engine.")
    return release_advice(case.word("architecture"), case.word("version"))


def _kernel_limit_detail(case: CauseContext) -> str | None:
    needed, limit = case.number("_required"), case.number("_limit")
    return (
        f"It needs {needed / 1024:.0f} KiB a block, and the card has {limit / 1024:.0f}." if needed and limit else None
    )


CAUSES = [
    Cause(
        "gpu-arch-unsupported",
        "This build has no code for this GPU.",
        [
            "is not compatible with the current PyTorch installation",
            "no kernel image is available for execution",
            "cudaErrorNoKernelImageForDevice",
            "device kernel image is invalid",
            "CUDA GPU is too old",
            "hipErrorNoBinaryForGpu",
            "CUDA_ERROR_NO_BINARY_FOR_GPU",
            "PyTorch no longer supports this GPU",
            "cuda capability supported by this version of PyTorch is",
            "does not include kernels for this GPU",
            "Unsupported gpu architecture 'compute_{_sm:int}",
            "Value 'sm_{_sm:int}<a|f|>' is not defined for option 'gpu-name'",
            "CUDA error: invalid device function",
            "has no device code compatible with CUDA arch",
            "FlashAttention only supports Ampere GPUs or newer",
            "FlashInfer requires GPUs with sm75 or higher",
            "is too old to be supported by the triton GPU compiler",
            "GPU with CUDA capability ... is not supported",
        ],
        _build_advice,
        _capability_detail,
        figures=[
            "with CUDA capability sm_{_sm:int}",
            "which is of <cuda|compute> capability <(CC)|> {compute_capability}",
        ],
        derive=_capabilities,
        explains=["nccl-failure", "illegal-memory-access", "broken-install"],
        hints=["unsupported <GPU|CUDA arch>", "GPUs or newer", "sm_{_:int} or higher"],
        applies_to_warnings=True,
    ),
    Cause(
        "dtype-unsupported",
        "Its number format cannot be used here.",
        [
            "Bfloat16 is only supported on GPUs with compute capability",
            "bfloat16 requires SM80",
            "FlashAttention only support fp16 and bf16",
            "Current CUDA Device does not support bfloat16",
            "Feature '<.bf16|cvt.bf16.f32|cvt with .bf16>' requires .target sm_80",
            "<bf16|bfloat16> is only supported on",
            "The model type ... does not support float16",
            "is not supported for quantization method",
            "not implemented for '<BFloat16|Half>'",
        ],
        _dtype_advice,
        _capability_detail,
        figures=["has compute capability {compute_capability}", "(compute capability {compute_capability})"],
        hints=["bfloat16", "bf16", "unsupported dtype"],
    ),
    Cause(
        "quantization-unsupported",
        "Its quantization is not supported on this card, or by this build.",
        [
            "is not supported for the current GPU",
            "Quantization scheme is not supported",
            "FP8 KV cache is not supported",
            "fp8e4nv <|data type is >not supported",
            "Unknown quantization <method|type>",
            "Quantization method specified in the model config ... does not match",
            "quantization is currently not supported in",
            "is only supported on CUDA devices with compute capability >= 9.0 or 8.9",
            "MXFP4 quantized models is only supported on GPUs",
            "FP8 quantized models is only supported on GPUs",
            "No compiled <cutlass_scaled_mm|nvfp4> ",
            "Failed to find a kernel that can implement the",
            "Current platform does not support NVFP4",
            "Cannot find the config file for <awq|gptq|bitsandbytes>",
            "has invalid ggml type",
            "Sinks are only supported in FlashAttention 3",
        ],
        _quantization_advice,
        _capability_detail,
        figures=[
            "<Minimum|Min> capability: {_least_sm:int}. Current capability: {_sm:int}",
            "(compute capability {compute_capability})",
        ],
        derive=_capabilities,
        explains=["dtype-unsupported"],
        hints=["quantiz", "fp8", "fp4", "marlin", "awq", "gptq"],
    ),
    Cause(
        "model-arch-unsupported",
        "This release of the engine does not know the model's architecture.",
        [
            "Model architectures [...] are not supported",
            "are not supported for now. Supported architectures",
            "but Transformers does not recognize this architecture",
            "unknown model architecture:",
            "has no <vLLM|SGlang> implementation and the Transformers implementation is not compatible",
            "Unsupported model type",
            "unsupported <|model >architecture<:|'|>",
            "was supported in vLLM until",
            "is not supported by your version of Ollama",
            "requires a newer version of Ollama",
            "Unrecognized configuration class",
            Signature("KeyError: '{architecture:word}'", Certainty.LIKELY, near=["configuration_auto.py"]),
        ],
        _architecture_advice,
        lambda case: f"It is {name}." if (name := case.word("architecture")) else None,
        figures=[
            "Model architectures ['{architecture:word}'",
            "has model type '{architecture:word}' but",
            "architecture<:|> <'|'>{architecture:word}'",
            "Error: {architecture:word} has no <vLLM|SGlang> implementation",
            "Model architecture {architecture:word} was supported",
        ],
        explains=["model-files-corrupt"],
        hints=["<unknown|unsupported|unrecognized> model", "model architecture", "model<_| >type"],
    ),
    Cause(
        "kernel-shared-memory-limit",
        "A Triton kernel needs more on-chip shared memory than this GPU has. This is not /dev/shm.",
        [
            "out of resource: shared memory",
            Signature("Required: {_required:int}<,|> Hardware limit", Certainty.LIKELY),
        ],
        Advice(
            "Use another attention or MoE backend, or a newer release with smaller blocks for this card."
            " Raising --shm-size will not help.",
            levers=["attention-backend", "dtype", "enforce-eager"],
        ),
        _kernel_limit_detail,
        figures=["Required: {_required:int}<,|> Hardware limit: {_limit:int}"],
    ),
]
