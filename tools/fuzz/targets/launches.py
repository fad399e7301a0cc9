"""Fuzzes the readers of launch settings: a command line, and every kind of file that holds one."""

import contextlib
import json
import random
from functools import cache

from pydantic import ValidationError

from endpoints.spec import EndpointSpec
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import LaunchError, format_command, parse_arguments, parse_command
from gpulse.diagnosis.launch_files import read_settings
from gpulse.diagnosis.launch_redaction import safe_launch
from gpulse.diagnosis.memory.config import read_shape
from gpulse.diagnosis.memory.fit_request import predict_fit
from gpulse.diagnosis.memory.gpus import GpuSpecError, named_devices
from tests.diagnosis.memory.models import LLAMA
from tests.diagnosis.test_launch_files import SAMPLES
from tools.fuzz.mutations import mutate_text

COMMANDS = [
    "VLLM_USE_V1=0 vllm serve org/model -tp 2 --gpu-memory-utilization 0.9 --max-model-len 32k --swap-space 4"
    " --max-num-seqs 64 --max-num-batched-tokens 8192 --cpu-offload-gb 1 --block-size 16 --kv-cache-memory-bytes 20G",
    "vllm serve org/model --enable-lora --max-loras 2 --max-lora-rank 16 --cudagraph-capture-sizes 1 2 4"
    """ --speculative-config '{"num_speculative_tokens": 3}' --hf-overrides '{"max_position_embeddings": 4096}'""",
    "python -m sglang.launch_server --model-path org/model --mem-fraction-static 0.8 --context-length 4096"
    " --chunked-prefill-size 2048 --max-total-tokens 9000 --page-size 1 --cuda-graph-max-bs 8 --dp 1",
    "text-generation-launcher --model-id org/model --num-shard 2 --cuda-memory-fraction 0.9 --max-total-tokens 4096",
]


@cache
def seeds() -> list[bytes]:
    return [text.encode() for text in (*COMMANDS, *(text for text, _, _ in SAMPLES.values()))]


def mutate(data: bytes, choices: random.Random) -> bytes | None:
    return mutate_text(data, seeds(), choices)


def check(data: bytes) -> None:
    text = data.decode(errors="replace")
    format_command(safe_launch(parse_arguments(text.split())))  # as the agent reads a process, which never fails
    with contextlib.suppress(LaunchError):
        parse_command(text)
    try:
        written = read_settings(data)
    except LaunchError as refusal:
        assert str(refusal).isprintable() and len(str(refusal)) < 300, "a refusal is one short line"
        return
    launch = safe_launch(written.launch)
    _check_round_trip(text)
    with contextlib.suppress(LaunchError, GpuSpecError):
        answer = predict_fit(read_shape(LLAMA), launch, written.version, named_devices(["H100"]), ConfigFormat.FLAGS)
        json.dumps(answer.model_dump(), allow_nan=False)


def _check_round_trip(text: str) -> None:
    """Check that a launch survives formatting and parsing, as an endpoint's stored `launch` does at every edit."""
    try:
        stored = EndpointSpec(name="chat", url="gpu-1:8000", launch=text).launch or ""
    except ValidationError:
        return
    assert EndpointSpec(name="chat", url="gpu-1:8000", launch=stored).launch == stored
    assert parse_command(stored) == safe_launch(read_settings(text).launch), f"it is stored as {stored!r}"
