"""Formats a `Launch` as a shell command."""

import shlex

from gpulse.diagnosis.engine_flags import is_switch
from gpulse.diagnosis.launch.reading import ASSIGNMENT, LIST_FLAGS, LONG_DASH, OPERATOR
from gpulse.diagnosis.launch.values import UNKNOWN_ARGUMENTS, Launch

_PROGRAMS = {
    "vllm": "vllm serve",
    "sglang": "python -m sglang.launch_server",
    "tgi": "text-generation-launcher",
    "llama.cpp": "llama-server",
    "llama-cpp-python": "python -m llama_cpp.server",
    "ollama": "ollama serve",
}
_MODEL_FLAGS = {"sglang": "model-path", "tgi": "model-id"}


def format_command(launch: Launch) -> str:
    """Return the launch as a canonical command, which `parse_command` can read back for vLLM, SGLang and TGI."""
    words = [f"{name}={shlex.quote(value)}" for name, value in launch.environment.items()]
    words.append(_PROGRAMS.get(launch.engine, _PROGRAMS["vllm"]))
    if launch.model and launch.engine == "vllm" and _is_plain_value(launch.model):
        words.append(shlex.quote(launch.model))
    elif launch.model and launch.model != launch.flags.get("hf-repo"):
        words.append(_format_flag(_MODEL_FLAGS.get(launch.engine, "model"), launch.model, launch.engine))
    words += [_format_flag(name, value, launch.engine) for name, value in launch.flags.items()]
    return " ".join(words) + UNKNOWN_ARGUMENTS * launch.has_unknown_arguments


def _format_flag(name: str, value: str, engine: str) -> str:
    if engine == "llama-cpp-python":
        return shlex.join([f"--{name.replace('-', '_')}", value])
    if value == "true" and (engine == "llama.cpp" or not name.startswith("no-")) and name != "sharded":
        return shlex.quote(f"--{name}")
    if value == "false" and engine == "vllm":
        return shlex.quote(f"--no-{name}")
    parts = value.split(" ") if name in LIST_FLAGS else [value]
    if is_switch(name) or name.startswith("no-") or not all(map(_is_plain_value, parts)):
        return shlex.quote(f"--{name}={value}")
    return shlex.join([f"--{name}", *parts])


def _is_plain_value(word: str) -> bool:
    """Return whether a word would be parsed as a value, and not as a flag, an assignment or a shell operator."""
    return bool(word) and word[0] != "-" and not any(kind.match(word) for kind in (LONG_DASH, OPERATOR, ASSIGNMENT))
