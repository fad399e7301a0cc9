"""Reads launch settings from a Docker Compose file."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from gpulse.diagnosis.launch import LaunchError
from gpulse.diagnosis.launch_files.documents import as_list, as_map, as_text, as_variables, maps_with
from gpulse.diagnosis.launch_files.parsed_launch import ParsedLaunch
from gpulse.diagnosis.launch_files.script import read_container
from gpulse.diagnosis.launch_files.shell import ShellParser

_REFERENCE = re.compile(r"\$(?:\$|\{[^{}\n]{0,500}+\}|[A-Za-z_]\w*+)")


def read_document(document: object) -> list[ParsedLaunch]:
    services = as_map(as_map(document).get("services")).values()
    return [engine for service in services for engine in _read(as_map(service))]


def read_fragment(document: object) -> list[ParsedLaunch]:
    """Read a Compose service that was pasted without the rest of its file.

    What distinguishes a service from a Kubernetes container is a key that only Compose has, or a command that is a
    single string.
    """
    return [
        engine
        for service in maps_with(document, "command", "image")
        if isinstance(service.get("command"), str) or {"entrypoint", "environment", "deploy"} & service.keys()
        for engine in _read(service)
    ]


def _read(service: Mapping[str, Any]) -> list[ParsedLaunch]:
    # Compose substitutes variables from the calling shell, not from the service's `environment`.
    calling_shell = ShellParser()

    def expand(value: object) -> str:
        return _REFERENCE.sub(lambda found: "$" if found[0] == "$$" else calling_shell.value(found[0]), as_text(value))

    def words(value: object) -> list[str]:
        return _split(expand(value)) if isinstance(value, str) else [expand(word) for word in as_list(value)]

    environment = {name: expand(value) for name, value in as_variables(service.get("environment")).items()}
    image, entrypoint, command = expand(service.get("image")), service.get("entrypoint"), service.get("command")
    engines = read_container(image, words(entrypoint), words(command), environment)
    notes = ["The variables of env_file are not in this file."] if service.get("env_file") else []
    return [engine.with_notes(*calling_shell.notes, *notes) for engine in engines]


def _split(command: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"\\\n|(?<=\s)\\(?=\s)", " ", command))
    except ValueError as error:
        raise LaunchError(f"a service's command cannot be split into words: {str(error).lower()}") from None
