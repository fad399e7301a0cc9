"""Reads launch settings from the variables of RunPod's vLLM worker, where each flag is an upper-case variable."""

import re
from collections.abc import Mapping
from dataclasses import replace

from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.cuda import version_tuple
from gpulse.diagnosis.engine_flags import SHORTEST_PREFIX, is_switch
from gpulse.diagnosis.launch import UTILIZATION, Launch, find_program, merge, read_flags, with_environment
from gpulse.diagnosis.launch_files.documents import as_variables, maps_with
from gpulse.diagnosis.launch_files.parsed_launch import UNRESOLVED, ParsedLaunch
from gpulse.diagnosis.launch_files.shell import Shell

# Up to this release, the worker had a default utilization of its own.
_LAST_WITH_OWN_DEFAULT = (2, 23)
_OWN_DEFAULT_UTILIZATION = "0.95"
_EXTRA = "VLLM_EXTRA_ARGS"
_FLAGS = {
    **{
        flag.upper().replace("-", "_"): flag
        for flag in (*SHORTEST_PREFIX["vllm"], "tokenizer")
        if flag not in ("api-key", "hf-token", "port")
    },
    "MODEL_NAME": "model",
    "MODEL_REVISION": "revision",
    "TOKENIZER_NAME": "tokenizer",
    "OPENAI_SERVED_MODEL_NAME_OVERRIDE": "served-model-name",
    "VLLM_CONFIG_FILE": "config",
}
_SWITCH_VALUES = dict.fromkeys(("true", "1", "yes", "on"), "true") | dict.fromkeys(("false", "0", "no", "off"), "false")
_TGI_ONLY = ("MODEL_ID", "NUM_SHARD", "CUDA_MEMORY_FRACTION", "MAX_TOTAL_TOKENS", "MAX_BATCH_PREFILL_TOKENS")
_LINE = re.compile(r"(?:export[ ]++)?([A-Za-z_]\w*+)[ \t]*+=[ \t]*+(.*)")
_QUOTED = re.compile(r"""(?:"((?>(?:[^"\\]|\\.)*))"|'([^']*+)')[ \t]*+(?:#.*)?""")


def is_worker_image(image: str) -> bool:
    return re.search(r"(?:^|/)worker-(?:v1-)?vllm(?:[:@]|$)", image) is not None


def read_lines(text: str) -> list[ParsedLaunch]:
    """Read `NAME=value` lines, as in a .env file. Return an empty list if any line is something else."""
    variables = {}
    for line in map(str.strip, text.split("\n")):
        if not line or line.startswith("#"):
            continue
        match = _LINE.fullmatch(line)
        if match is None or find_program(line.split()) or line.endswith("\\"):
            return []
        name, value = match.groups()
        if quoted := _QUOTED.fullmatch(value):
            variables[name] = quoted[2] if quoted[1] is None else quoted[1].replace('\\"', '"')
        elif name != _EXTRA and re.search(r" [A-Z][A-Z0-9_]*+=", value):
            variables |= as_variables(Shell().words(line.removeprefix("export ")))
        elif name != _EXTRA and " --" in value:
            return []
        else:
            variables[name] = value.partition(" #")[0].strip()
    return _if_any_setting(variables)


def read_document(document: object) -> list[ParsedLaunch]:
    parent = next(maps_with(document, "env"), None)
    return _if_any_setting(as_variables(parent["env"] if parent else document))


def _if_any_setting(variables: Mapping[str, str]) -> list[ParsedLaunch]:
    resolved = {
        name: UNRESOLVED if re.search(r"\$[{A-Za-z_]|\{\{", value) else value for name, value in variables.items()
    }
    if any(name in resolved for name in _TGI_ONLY) and "MODEL_NAME" not in resolved:
        return [ParsedLaunch(with_environment(Launch(engine="tgi"), resolved), ConfigFormat.RUNPOD)]
    return [read_variables(resolved)] if any(name in _FLAGS or name == _EXTRA for name in resolved) else []


def read_variables(variables: Mapping[str, str], image: str = "") -> ParsedLaunch:
    arguments = [
        f"--{_FLAGS[name]}={_SWITCH_VALUES.get(value.lower(), value) if is_switch(_FLAGS[name]) else value}"
        for name, value in ((name, value.strip()) for name, value in variables.items())
        # RunPod's templates set MAX_NUM_BATCHED_TOKENS to 0, which the worker ignores.
        if name in _FLAGS and value not in ("", "None") and (name, value) != ("MAX_NUM_BATCHED_TOKENS", "0")
    ]
    extra = Shell().words(variables.get(_EXTRA, ""))
    rest = {name: value for name, value in variables.items() if name not in _FLAGS and name != _EXTRA}
    overrides = read_flags(extra, "vllm")
    overrides = replace(overrides, model=None) if overrides.model == UNRESOLVED else overrides
    launch = with_environment(merge(read_flags(arguments, "vllm"), overrides), rest)
    notes = [f"The value of {_EXTRA} is not in the file, so it was left out."] if UNRESOLVED in extra else []
    launch = replace(launch, has_unknown_arguments=UNRESOLVED in extra)
    release = version_tuple(image.rpartition(":")[2]) if is_worker_image(image) and "@" not in image else None
    if UTILIZATION not in launch.flags and release and release[:2] <= _LAST_WITH_OWN_DEFAULT:
        launch = launch.changed({UTILIZATION: _OWN_DEFAULT_UTILIZATION})
        notes.append(
            f"GPU_MEMORY_UTILIZATION is not set, so this worker's default of {_OWN_DEFAULT_UTILIZATION} was taken."
        )
    elif UTILIZATION not in launch.flags and not release:
        notes.append(
            "GPU_MEMORY_UTILIZATION is not set, so vLLM's default was taken. RunPod's worker had a default of"
            f" {_OWN_DEFAULT_UTILIZATION} up to v2.23."
        )
    return ParsedLaunch(launch, ConfigFormat.RUNPOD, notes=notes)
