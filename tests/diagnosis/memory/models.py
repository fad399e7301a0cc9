"""Real models' shapes, and short ways to ask about them."""

from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import parse_command
from gpulse.diagnosis.memory.breakdown import build_breakdown
from gpulse.diagnosis.memory.config import read_shape
from gpulse.diagnosis.memory.evidence import AssignedGpu, LaunchEvidence
from gpulse.diagnosis.memory.fit_request import predict_fit
from gpulse.diagnosis.memory.gpus import named_devices
from gpulse.diagnosis.memory.results import memory_out
from gpulse.diagnosis.memory.sizing import LaunchScenario
from gpulse.diagnosis.memory.startup_log import read_log_file
from tools.perf.fit import SHAPES

LLAMA, LLAMA_70B = SHAPES["meta-llama/Llama-3.1-8B"], SHAPES["meta-llama/Llama-3.1-70B"]
QWEN, QWEN_MOE, QWEN_LINEAR = (SHAPES[f"Qwen/{name}"] for name in ("Qwen3-8B", "Qwen3-30B-A3B", "Qwen3.5-27B"))
GEMMA_3, GEMMA_4 = SHAPES["google/gemma-3-27b-it"], SHAPES["google/gemma-4-31B-it"]
DEEPSEEK, GPT_OSS = SHAPES["deepseek-ai/DeepSeek-V3"], SHAPES["openai/gpt-oss-20b"]
NEMOTRON = SHAPES["nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"]

PIPELINE_LOG = """\
(Worker_PP0 pid=71) INFO 03-02 08:00:01 [runner.py:10] Model loading took 13.46 GiB memory and 5.1 seconds
(Worker_PP0 pid=71) INFO 03-02 08:00:15 [worker.py:20] Available KV cache memory: 7.64 GiB
(EngineCore pid=70) INFO 03-02 08:00:15 [kv.py:30] Auto-fit max_model_len: reduced from 262144 to 193760 to fit in \
available GPU memory (7.64 GiB available for KV cache)
(EngineCore pid=70) INFO 03-02 08:00:15 [kv.py:40] GPU KV cache size: 193,760 tokens
"""
PIPELINE_FLAGS = (
    "VLLM_PP_LAYER_PARTITION=40,20 vllm serve -pp 2 --gpu-memory-utilization 0.94 --enforce-eager --max-num-seqs 2"
)
PIPELINE_CARDS = "RTX 4090, RTX 5070 Ti"
FULL_LOG = """\
INFO 03-02 08:00:00 [api_server.py:1] vLLM API server version 0.11.0
INFO 03-02 08:00:00 [utils.py:2] non-default args: {'model': 'org/llama', 'max_model_len': 16000}
(EngineCore_DP0 pid=9) INFO 03-02 08:00:09 [runner.py:3] Model loading took 14.9889 GiB and 4.2 seconds
(EngineCore_DP0 pid=9) INFO 03-02 08:00:30 [worker.py:4] Available KV cache memory: 51.38 GiB
(EngineCore_DP0 pid=9) INFO 03-02 08:00:30 [kv.py:5] GPU KV cache size: 420,896 tokens
(EngineCore_DP0 pid=9) INFO 03-02 08:00:41 [worker.py:6] Free memory on device (78.66/79.18 GiB) on startup. Desired \
GPU memory utilization is (0.9, 71.26 GiB). Actual usage is 14.99 GiB for weight, 4.76 GiB for peak activation, 0.13 \
GiB for non-torch memory, and 0.6 GiB for CUDAGraph memory.
"""


def _devices(gpus):
    return named_devices([gpus]) if isinstance(gpus, str) else list(gpus)


def scenario(config, flags="", version="0.32.0", gpus="H100"):
    launch, devices = parse_command(flags), _devices(gpus)
    return LaunchScenario(
        read_shape(config), launch, version, devices * launch.gpu_count if len(devices) == 1 else devices
    )


def fit(config, flags="", version="0.32.0", gpus="H100", file_bytes=None):
    return predict_fit(
        read_shape(config, file_bytes), parse_command(flags), version, _devices(gpus), ConfigFormat.FLAGS
    )


def breakdown(log, flags="", version=None, gpus="", config=None):
    assigned, shape = [AssignedGpu(device) for device in _devices(gpus)], config and read_shape(config)
    figures = read_log_file([log if isinstance(log, bytes) else log.encode()])
    return memory_out(
        build_breakdown(LaunchEvidence(parse_command(flags), version, shape, figures, assigned)), ConfigFormat.FLAGS
    )


def sizes(rank):
    return {line.name: line.gib for line in rank.lines}


def bases(rank):
    return {line.name: line.basis for line in rank.lines}


def advice_for(answer, name):
    return next(item for item in answer.advice if item.lever == name)
