"""Reads launch settings from vLLM's `--config` file, a YAML map keyed by long flag names."""

from collections.abc import Mapping
from typing import Any

from gpulse.diagnosis.engine_flags import SHORTEST_PREFIX, canonical_flag, engine_of_flags
from gpulse.diagnosis.launch import Launch, read_flags
from gpulse.diagnosis.launch_files.documents import as_map, as_text
from gpulse.diagnosis.launch_files.parsed_launch import ParsedLaunch

_COMMON_FLAGS = {*SHORTEST_PREFIX["vllm"], "model", "host"}


def read_document(document: object) -> list[ParsedLaunch]:
    flags = [f"--{name}" for name in as_map(document)]
    engine = engine_of_flags(flags)
    if engine is None and not any(canonical_flag(flag) in _COMMON_FLAGS for flag in flags):
        return []
    return [ParsedLaunch(launch_of_settings(as_map(document), engine or "vllm"))]


def launch_of_settings(settings: Mapping[str, Any], engine: str = "vllm") -> Launch:
    given = {name: value for name, value in settings.items() if value is not None and value != []}
    return read_flags([f"--{str(name).lstrip('-')}={_value(value)}" for name, value in given.items()], engine)


def _value(value: object) -> str:
    return " ".join(map(as_text, value)) if isinstance(value, list) else as_text(value)
