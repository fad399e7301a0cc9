"""Reads launch settings from a command, script, config file or manifest.

The text is untrusted: nothing in it is run, and no other file or variable is read.
"""

import re
import textwrap
from dataclasses import replace

from gpulse.common.text import decode_text
from gpulse.diagnosis.launch import ASSIGNMENT, LaunchError, find_program, normalize_typography, validate_launch
from gpulse.diagnosis.launch.values import UNKNOWN_ARGUMENTS
from gpulse.diagnosis.launch_files import (
    compose,
    dockerfile,
    kserve,
    kubernetes,
    model_endpoint,
    production_stack,
    ray,
    runpod,
    script,
    systemd,
    vllm_config,
)
from gpulse.diagnosis.launch_files.documents import load_documents
from gpulse.diagnosis.launch_files.parsed_launch import ParsedLaunch

__all__ = ["MAX_SETTINGS_CHARACTERS", "ParsedLaunch", "read_settings"]

MAX_SETTINGS_CHARACTERS = 200_000  # characters
_MAX_VARIABLES = 1000

# Readers are tried in order until one finds an engine, so those of whole formats come before fragments and plain maps.
_READERS = (
    model_endpoint.read_document,
    ray.read_document,
    production_stack.read_document,
    kubernetes.read_document,
    compose.read_document,
    compose.read_fragment,
    kubernetes.read_fragment,
    runpod.read_document,
    vllm_config.read_document,
)
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,40}[mK]")
_FENCE = re.compile(r"(?m)^[ \t]*+(?:```|~~~)[\w -]*+$")
_STRUCTURED = re.compile(r"""---|%YAML|[\[{]|-(?:\s|$)|["']?[\w.-]++["']?[ ]*+:(?:\s|$)""")
_UNIT_SECTION = re.compile(r"\[(?:Unit|Service|Container|Install)\]")
_COMMAND_LINE = re.compile(r"(?m)^(?:\$ )?(?:vllm serve|python3? -m|sglang serve|text-generation-launcher|docker run) ")


def read_settings(data: bytes | str) -> ParsedLaunch:
    """Parse the first launch in a text.

    Raise `LaunchError` if there is none, or if it has a value that the engine would reject.
    """
    text = _clean(data)
    # In a stored command, the mark of unknown arguments must not be read as the value of the last flag.
    is_marked = text.endswith(UNKNOWN_ARGUMENTS) and "\n" not in text
    engines = _engines(text.removesuffix(UNKNOWN_ARGUMENTS) if is_marked else text)
    if not engines:
        raise LaunchError(
            "no vLLM, SGLang or TGI launch was found: give a command, a systemd unit, a Dockerfile, a vLLM or Ray "
            "Serve config, a Kubernetes or compose manifest, production-stack's values, a ModelEndpoint or RunPod "
            "variables"
        )
    taken = next((engine for engine in engines if not engine.is_empty), engines[0])
    parsed = (taken.with_unknown_arguments() if is_marked else taken).without_unresolved()
    environment = {name: value for name, value in parsed.launch.environment.items() if _is_variable(name)}
    parsed = replace(parsed, launch=replace(parsed.launch, environment=environment))
    validate_launch(parsed.launch)
    if len(engines) > 1:
        which = "the first" if taken is engines[0] else "the first that has a model or a flag"
        parsed = parsed.with_notes(f"The file holds {len(engines)} engines, and {which} was taken.")
    if parsed.is_empty:
        parsed = parsed.with_notes("An engine was found, but with no model and no flags, so its defaults were assumed.")
    if "config" in parsed.launch.flags:
        parsed = parsed.with_notes("--config names a file that was not given, so the settings in it are missing.")
    return parsed


def _is_variable(name: str) -> bool:
    return "=" not in name and ASSIGNMENT.fullmatch(f"{name}=") is not None


def _clean(data: bytes | str) -> str:
    """Decode the text, enforce its size limits, and strip colour codes, Markdown fences and indentation."""
    if isinstance(data, bytes):
        data = decode_text(data[: 4 * MAX_SETTINGS_CHARACTERS + 4])
    if len(data) > MAX_SETTINGS_CHARACTERS:
        raise LaunchError(f"the settings must be at most {MAX_SETTINGS_CHARACTERS:,} characters")
    if data.count("$") > _MAX_VARIABLES:
        raise LaunchError(f"the settings use more than {_MAX_VARIABLES:,} variables")
    text = re.sub(r"\r\n?", "\n", normalize_typography(data.encode(errors="replace").decode())).rstrip("\x1a")
    blocks = _FENCE.split(_COLOUR.sub("", text))
    text = "".join(blocks[1::2]) if "".join(blocks[1::2]).strip() else "".join(blocks)
    if inline := re.fullmatch(r"(`{1,3})([^`]++)\1", text.strip()):
        text = inline[2]
    return textwrap.dedent(text)


def _engines(text: str, *, is_embedded: bool = False) -> list[ParsedLaunch]:
    lines = (line for line in map(str.strip, text.split("\n")) if line and not line.startswith(("#", ";")))
    first = next(lines, "")
    is_structured = _STRUCTURED.match(first) is not None and not _UNIT_SECTION.fullmatch(first)
    if dockerfile.is_dockerfile(text, first):
        return dockerfile.read_dockerfile(text)
    if systemd.is_unit(text) and (_UNIT_SECTION.fullmatch(first) or "<<" not in text):
        return _engines_of_unit(text)
    if not is_structured:
        return (not is_embedded and runpod.read_lines(text)) or _engines_of_script(text, is_embedded=is_embedded)
    try:
        documents = load_documents(text)
    except LaunchError:
        # The text is not valid YAML. It may be a command that only looked like YAML, under a heading such as
        # "Command:", or after a test in brackets.
        if _COMMAND_LINE.search(text) or (first.startswith(("[ ", "[[ ")) and find_program(text.split())):
            return _engines_of_script(text, is_embedded=is_embedded)
        raise
    documents = [*ray.embedded_documents(documents), *documents]
    return kserve.read_documents(documents) or [engine for document in documents for engine in _read_document(document)]


def _engines_of_unit(text: str) -> list[ParsedLaunch]:
    if engines := systemd.read_units(text):
        return engines
    raise LaunchError(
        "the unit has no ExecStart that starts vLLM, SGLang or TGI: if it runs a script, give that script"
    )


def _engines_of_script(text: str, *, is_embedded: bool) -> list[ParsedLaunch]:
    if is_embedded:
        return script.read_script(text)
    return script.read_script(
        text, lambda document: _engines(textwrap.dedent(document), is_embedded=True)
    ) or script.read_bare_flags(text)


def _read_document(document: object) -> list[ParsedLaunch]:
    return next((engines for read in _READERS if (engines := read(document))), [])
